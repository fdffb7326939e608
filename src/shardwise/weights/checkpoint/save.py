"""Save a checkpoint: each rank writes its own boxes, and rank 0 the manifest."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.optim import Optimizer

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import CheckpointError
from shardwise.weights.adapters.shard import State
from shardwise.weights.checkpoint import background as in_background
from shardwise.weights.checkpoint import commit, contents
from shardwise.weights.checkpoint.background import PendingSave
from shardwise.weights.checkpoint.manifest import FileRecord, Manifest
from shardwise.weights.checkpoint.peers import Peers
from shardwise.weights.checkpoint.places import Place, Url, place_of
from shardwise.weights.checkpoint.reading import lanes_for
from shardwise.weights.checkpoint.uploading import upload_file
from shardwise.weights.checkpoint.writing import write_file
from shardwise.weights.layout import Holding

_Committer = commit.DiskCommit | commit.StoreCommit


class ToSave(NamedTuple):
    """One checkpoint, by the arguments of `save`."""

    path: str | os.PathLike[str]
    model: nn.Module | None = None
    optimizer: Optimizer | None = None
    scheduler: contents.Stateful | None = None
    state: State | None = None
    extra: Mapping[str, Any] | None = None


class _Planned(NamedTuple):
    """This rank's part in one checkpoint."""

    write: Callable[[Sequence[torch.Tensor]], None]  # takes the views, or a copy of them
    views: list[torch.Tensor]


class _Proposal(NamedTuple):
    claims: list[tuple[int, int]]
    master_digests: dict[str, int]
    value_keys: int  # a digest of them. Of ranks with the same keys, only the first has its values kept


class _Task(NamedTuple):
    """What rank 0 answers a rank."""

    positions: list[int]  # of the pieces that it writes
    sends_values: bool
    aside: str
    token: str


class _Written(NamedTuple):
    file: FileRecord
    values: dict[str, Any]


def save(
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    scheduler: contents.Stateful | None = None,
    state: State | None = None,
    extra: Mapping[str, Any] | None = None,
    budget: int | str = DEFAULT_BUDGET,
    background: bool = False,
    group: dist.ProcessGroup | None = None,
    timeout: float = 1800.0,
) -> PendingSave | None:
    """Write a checkpoint to a folder that every rank sees, and return once it is durable. Every rank calls this.

    Args:
        path: the folder, or its URL. A checkpoint that is there already stays whole until the new one is.
        model, optimizer, scheduler: any of them. With an optimizer, the random generators are saved too.
        state: further tensors by name, in any layout.
        extra: plain data, such as the step or the data position. `restore` returns rank 0's.
        budget: a hard limit on the buffers used.
        background: copy the state to host memory and return at once; `.wait()` on the result
            raises if the save failed. The copy's memory is kept for the next background save.
        group: the ranks that take part. By default all.
        timeout: how long to wait for another rank.
    """
    what = ToSave(path, model, optimizer, scheduler, state, extra)
    return save_in_order([what], budget=budget, background=background, group=group, timeout=timeout)


def save_in_order(
    checkpoints: Sequence[ToSave],
    *,
    budget: int | str,
    background: bool,
    group: dist.ProcessGroup | None = None,
    timeout: float,
) -> PendingSave | None:
    """As `save`, for several checkpoints of one moment. Each is written only once those before it are durable."""
    folders, budget = [place_of(each.path, "path") for each in checkpoints], parse_budget(budget)
    in_background.settle()
    peers = Peers(group, timeout)
    planned = [_plan(folder, each, budget, peers) for folder, each in zip(folders, checkpoints, strict=True)]

    def write_all(views: Sequence[torch.Tensor]) -> None:
        start = 0
        for each in planned:
            each.write(views[start : start + len(each.views)])
            start += len(each.views)

    views = [view for each in planned for view in each.views]
    if background:
        return in_background.start(write_all, views, peers, timeout)
    in_background.free()
    write_all(views)
    return None


def _plan(folder: Place, what: ToSave, budget: int, peers: Peers) -> _Planned:
    """Agree with the other ranks on who writes which piece, and where."""
    if isinstance(folder, Path):
        folder = folder.resolve()
    _, model, optimizer, scheduler, state, extra = what
    collected: list[contents.Contents] = []
    committer: _Committer | None = None

    def propose() -> _Proposal:
        nonlocal committer
        collected.append(ours := contents.collect(model, optimizer, scheduler, state, extra, peers.rank))
        committer = commit.begin(folder) if peers.rank == 0 else None
        claims = list(map(contents.claim, ours.tensors.pieces))
        return _Proposal(claims, ours.master_digests, xxhash.xxh3_64_intdigest(repr(sorted(ours.values)).encode()))

    def assign(proposals: list[_Proposal]) -> list[_Task]:
        assert committer
        contents.check_masters([proposal.master_digests for proposal in proposals])
        first_with = {proposal.value_keys: rank for rank, proposal in reversed(list(enumerate(proposals)))}
        token, written = secrets.token_hex(4), contents.writers([proposal.claims for proposal in proposals])
        return [
            _Task(written[rank], first_with[proposal.value_keys] == rank, str(committer.aside), token)
            for rank, proposal in enumerate(proposals)
        ]

    task = peers.consult(propose, _Proposal, assign, _Task)
    tensors, values, _ = collected[0]
    aside = folder if isinstance(folder, Url) else Path(task.aside)
    file = aside / f"rank-{peers.rank:05}-{task.token}.safetensors"
    pieces = [tensors.pieces[position] for position in task.positions]
    write = partial(_write, peers, committer, file, values if task.sends_values else {}, budget, pieces)
    return _Planned(write, [tensors.views[position] for position in task.positions])


def _write(
    peers: Peers,
    committer: _Committer | None,
    file: Place,
    values: dict[str, Any],
    budget: int,
    pieces: Holding,
    views: Sequence[torch.Tensor],
) -> None:
    def write_ours() -> _Written:
        try:
            with lanes_for(budget, views) as lanes:
                if isinstance(file, Url):
                    return _Written(upload_file(file, pieces, views, lanes), values)
                return _Written(write_file(file, pieces, views, lanes), values)
        except OSError as error:
            raise CheckpointError(f"rank {peers.rank} cannot write {file}: {error.strerror}") from None

    def publish(written: list[_Written]) -> list[None]:
        assert committer
        merged = {key: value for each in reversed(written) for key, value in each.values.items()}
        committer.finish(Manifest(peers.size, [each.file for each in written], merged))
        return [None] * peers.size

    try:
        peers.consult(write_ours, _Written, publish, NoneType)
    finally:
        if committer:
            committer.close()
