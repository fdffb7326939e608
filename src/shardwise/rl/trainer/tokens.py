"""A micro-batch's tokens as any back end needs them: padded rows, and what a loss gets of each trained token."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.packing import Indices, Line
from shardwise.rl.trainer.messages import MicroBatch
from shardwise.weights import device


class TrainedTokens(NamedTuple):
    """On the device, with an entry for each trained token of a micro-batch."""

    targets: Tensor
    sample: Tensor  # the datum that it belongs to
    columns: dict[str, Tensor]


def padded_rows(lines: Sequence[Line], multiple: int = 1) -> tuple[Indices, list[Indices]]:
    """A row for each line, padded on the right, where a causal model never looks.

    Returns:
        The rows, whose length is a multiple of `multiple`; and where each one's tokens are when they are flattened.
    """
    longest = max(len(line.tokens) for line in lines)
    rows = np.zeros((len(lines), -(-longest // multiple) * multiple), np.int64)
    for row, line in zip(rows, lines, strict=True):
        row[: len(line.tokens)] = line.tokens
    return rows, list(np.arange(rows.size).reshape(rows.shape))


def predicting(paths: Sequence[Indices], trained: Sequence[Indices]) -> Indices:
    """For each trained token, where among the flattened inputs the one before it is."""
    return np.concatenate([np.arange(0), *(path[indices - 1] for path, indices in zip(paths, trained, strict=False))])


def trained_tokens(batch: MicroBatch, trained: Sequence[Indices], on: torch.device) -> TrainedTokens:
    """`trained` has the indices of each entry's trained tokens."""

    def of_trained(name: str, dtype: type[np.number]) -> NDArray[Any]:
        """A column that a datum lacks is NaN there."""
        parts = [
            entry.datum.read(name)[indices] if name in entry.datum else np.full(len(indices), np.nan)
            for entry, indices in zip(batch.entries, trained, strict=True)
        ]
        return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)

    return TrainedTokens(
        targets=upload(of_trained("tokens", np.int64), on),
        sample=upload(np.arange(len(trained)).repeat([len(indices) for indices in trained]), on),
        columns=_upload_columns({name: of_trained(name, np.float32) for name in batch.columns}, on),
    )


def upload(array: NDArray[Any], on: torch.device) -> Tensor:
    return device.upload(torch.tensor(array), on)


def _upload_columns(columns: Mapping[str, Reals], on: torch.device) -> dict[str, Tensor]:
    """All in one copy."""
    if not columns:
        return {}
    # A CPU rounds a dot product by its alignment, and the released losses come from weights in the second row.
    names = [name for name in columns if name != "weights"]
    names.insert(1, "weights")
    return dict(zip(names, upload(np.stack([columns[name] for name in names]), on), strict=True))
