"""What a response's length does to its reward, and to its share of the loss."""

from collections.abc import Sequence

from shardwise.rl.algorithms.settings import Aggregation


def token_weights(aggregation: Aggregation, lengths: Sequence[int], longest: int) -> list[float]:
    """For each sample of an update, the weight of each of its tokens. Fixed before the update is divided."""
    samples = max(1, sum(map(bool, lengths)))
    if aggregation == "seq-mean-token-mean":
        return [1 / (samples * max(1, length)) for length in lengths]
    divisor = {
        "token-mean": max(1, sum(lengths)),
        "token-sum": 1,
        "seq-mean-token-sum": samples,
        "seq-mean-token-sum-norm": samples * longest,
    }[aggregation]
    return [1 / divisor] * len(lengths)


def overlong_shaping(length: int, longest: int, buffer: int, penalty: float) -> float:
    """DAPO's: 0 up to the buffer, then falling in a line to minus the penalty."""
    return min(0.0, (longest - buffer - length) / buffer * penalty)
