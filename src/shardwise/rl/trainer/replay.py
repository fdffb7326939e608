"""A datum's choices on their way to a back end: checked in the driver, and laid out beside a micro-batch on a rank."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.errors import InputError
from shardwise.rl.records.choices import MOST_LISTED, Choices, Experts, Nuclei, RoutingShape
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.packing import Indices, Routes
from shardwise.rl.trainer.messages import Entry


def kept_choices(datum: Datum, *, nuclei: bool, routing: RoutingShape | None, ids: int) -> list[Choices]:
    """Those that a pass follows: the nuclei if it samples as the generator did, and the experts if it has `routing`."""
    kept = []
    for given in datum.choices:
        if not isinstance(given, Choices):
            raise InputError(f"its choices must be those of a trajectory's datum, not a {type(given).__name__}")
        each = Choices(given.start, given.nuclei if nuclei else None, given.experts if routing else None)
        if each.nuclei is not None:
            _check_fits(each.start, len(each.nuclei.sizes), len(datum))
            _check_nuclei(each.nuclei, ids)
        if each.experts is not None and routing:
            _check_fits(each.start, len(each.experts), len(datum))
            _check_experts(each.experts, routing)
        if each.nuclei is not None or each.experts is not None:
            kept.append(each)
    return kept


def routes_of(choices: Sequence[Choices], read: int) -> Routes | None:
    """For each of a datum's first `read` tokens, a digest of the experts that read it; None if none are known."""
    routes = None
    for place, experts in _by_reader(choices, read):
        routes = np.zeros(read, np.uint64) if routes is None else routes
        factors = _factors(experts.shape[1:])
        routes[place] = np.einsum("tlk,lk->t", experts, factors, dtype=np.uint64, casting="unsafe") + np.uint64(1)
    return routes


def nucleus_table(entries: Sequence[Entry]) -> Tensor:
    """The table that `nucleus.restrict` takes, with a row for each trained token of the entries. It is on the host."""
    trained = [entry.trained() for entry in entries]
    is_restricted = any(each.nuclei for entry in entries for each in entry.datum.choices)
    table = np.full((sum(map(len, trained)), MOST_LISTED if is_restricted else 0), -1, np.int32)
    table[:, :1] = 0
    first_row = 0
    for entry, indices in zip(entries, trained, strict=True):
        for start, nuclei, _ in entry.datum.choices:
            if nuclei:
                begin, end = np.searchsorted(indices, [start, start + len(nuclei.sizes)])
                table[first_row + begin : first_row + end] = _rows(nuclei)[indices[begin:end] - start]
        first_row += len(indices)
    return torch.from_numpy(table)


def experts_along(entries: Sequence[Entry], paths: Sequence[Indices], inputs: int) -> NDArray[np.int16] | None:
    """The experts that read each of a micro-batch's flattened inputs, or -1; None if no entry has any.

    Args:
        paths: for each entry, where among the inputs its tokens are.
    """
    laid_out = None
    for entry, path in zip(entries, paths, strict=False):
        for place, experts in _by_reader(entry.datum.choices, entry.read):
            laid_out = np.full((inputs, *experts.shape[1:]), -1, np.int16) if laid_out is None else laid_out
            laid_out[path[place]] = experts
    return laid_out


def routing_metrics(tally: NDArray[np.float64]) -> dict[str, float]:
    """From the sum of a pass's counts, as `Replay.tally` gives them."""
    load, overridden = tally[:, :-1], tally[:, -1]
    return {
        "routing/changed": float(overridden.sum() / load.sum()),
        "routing/load_max": float((load.max(1) / load.mean(1)).mean()),
        "routing/idle": float((load == 0).mean()),
    }


def _by_reader(choices: Sequence[Choices], read: int) -> Iterator[tuple[slice, Experts]]:
    """Runs among the first `read` tokens, and the experts that read them: those that predicted the next tokens."""
    for start, _, experts in choices:
        if experts is not None:
            first, stop = max(start - 1, 0), min(start - 1 + len(experts), read)
            if first < stop:
                yield slice(first, stop), experts[first + 1 - start : stop + 1 - start]


def _rows(nuclei: Nuclei) -> NDArray[np.int32]:
    rows = np.full((len(nuclei.sizes), MOST_LISTED), -1, np.int32)
    rows[:, 0] = nuclei.sizes
    rows[:, 1:][np.arange(MOST_LISTED - 1) < nuclei.counts()[:, None]] = nuclei.others
    return rows


@cache
def _factors(shape: tuple[int, ...]) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(1 << 64, size=shape, dtype=np.uint64) | np.uint64(1)


def _check_fits(start: int, count: int, length: int) -> None:
    if start < 0 or start + count > length:
        raise InputError(f"it has {length} tokens, but its choices reach from {start} to {start + count}")


def _check_nuclei(nuclei: Nuclei, ids: int) -> None:
    sizes, others = nuclei
    if sizes.min(initial=1) < 1 or nuclei.counts().sum() != len(others):
        raise InputError("its nuclei do not have the sizes that they state")
    if others.min(initial=0) < 0 or others.max(initial=0) >= ids:
        raise InputError(f"its nuclei have ids beyond the model's vocabulary of {ids}")


def _check_experts(experts: Experts, routing: RoutingShape) -> None:
    if experts.shape[1:] != routing.of_a_token or experts.dtype.kind not in "iu":
        layers, chosen = routing.of_a_token
        raise InputError(
            f"its experts are {experts.dtype} of {experts.shape}, and this model chooses {chosen} in each of "
            f"{layers} layers"
        )
    if experts.min(initial=0) < 0 or experts.max(initial=0) >= routing.experts:
        raise InputError(f"its experts reach from {experts.min()} to {experts.max()}; this model has {routing.experts}")
