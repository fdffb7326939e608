"""How long a user's code rests before it is tried again."""

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.25, 30.0


def retry_delay(failures: int) -> float:
    """Seconds, which double with each failure."""
    return min(_LONGEST_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 10))
