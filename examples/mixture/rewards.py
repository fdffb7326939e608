def brevity(completion: str, row: dict) -> float:
    """1 for a single word, and less for each further one."""
    return 1 / max(1, len(completion.split()))
