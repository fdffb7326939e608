"""Restore a checkpoint on any layout. Every rank checks first; only then does any of them write."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import LayoutError
from shardwise.weights.adapters.megatron import MegatronModel
from shardwise.weights.adapters.optimizer import PREFIX
from shardwise.weights.adapters.shard import State
from shardwise.weights.checkpoint import background, contents, manifest, rng, values, verify
from shardwise.weights.checkpoint.peers import Peers
from shardwise.weights.checkpoint.places import Place, Url, place_of
from shardwise.weights.checkpoint.reading import lanes_for, read_copies
from shardwise.weights.checkpoint.stored import StoredFile, StoredPiece
from shardwise.weights.layout import plan


def restore(
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    scheduler: contents.Stateful | None = None,
    state: State | None = None,
    budget: int | str = DEFAULT_BUDGET,
    group: dist.ProcessGroup | None = None,
    timeout: float = 1800.0,
    check_first: bool = True,
) -> dict[str, Any]:
    """Fill what is passed from a checkpoint of `save`, in place, and return its `extra`. Every rank calls this.

    A damaged file raises `CheckpointError` on every rank, and a missing tensor `LayoutError`, before
    anything changes. The random generators are restored with the optimizer, on the same number of ranks.

    From a URL, checking first takes a download of its own. Without `check_first` the bytes are checked only as they
    fill the state, so damage is raised just the same, but may leave the state part old and part new.
    """
    folder, budget = place_of(path, "path"), parse_budget(budget)
    background.settle()
    peers = Peers(group, timeout)
    check_first = check_first or not isinstance(folder, Url)
    fill = peers.agree(lambda: _check(folder, model, optimizer, scheduler, state, budget, peers, check_first))
    return peers.agree(fill)


def _check(
    folder: Place,
    model: nn.Module | None,
    optimizer: Optimizer | None,
    scheduler: contents.Stateful | None,
    state: State | None,
    budget: int,
    peers: Peers,
    checksums: bool,
) -> Callable[[], dict[str, Any]]:
    """Plan and verify, changing nothing. Returns the function that does the changing."""
    saved = manifest.read(folder)
    files = verify.open_files(folder, saved)
    plain = values.decode(saved.values)
    files = _with_state_for_tied_names(files, plain)
    if scheduler is not None and contents.SCHEDULER not in plain:
        raise LayoutError(f"{folder} was saved without a scheduler")
    adapter = contents.optimizer_state(optimizer, model) if optimizer is not None else None
    of_optimizer, state_dict = adapter.targets(plain) if adapter else ({}, {})
    generators = {}
    if adapter and saved.ranks == peers.size and adapter.has_layout_of(plain):
        names = {piece.name for piece in files[peers.rank].pieces}
        generators = {name: tensor for name, tensor in rng.capture(peers.rank).items() if name in names}
    target = contents.describe_all(model, optimizer, state, of_optimizer, generators, to_fill=True)
    target.check_writable()
    copies = plan([file.pieces for file in files], target.pieces, peers.rank)
    if checksums:
        with lanes_for(budget, source=folder) as lanes:
            verify.check_segments(verify.share_of_segments(files, peers.rank, peers.size), lanes)

    def fill() -> dict[str, Any]:
        if isinstance(model, MegatronModel):
            model.prepare_to_fill(optimizer)
        with lanes_for(budget, target.views, folder) as lanes:
            read_copies(files, copies, target, lanes)
        if adapter:
            adapter.adopt(state_dict)
        if scheduler is not None:
            scheduler.load_state_dict(plain[contents.SCHEDULER])
        rng.reinstate(generators)
        return dict(plain[contents.EXTRA])

    return fill


def _with_state_for_tied_names(files: list[StoredFile], plain: dict[str, Any]) -> list[StoredFile]:
    """A tied weight has one optimizer state. Offer it under all its names, for a model that keeps them apart."""
    other_names: dict[str, list[str]] = {}
    for names in {piece.names for file in files for piece in file.pieces if len(piece.names) > 1}:
        with_state = [name for name in names if f"{PREFIX}parameter/{name}" in plain]
        if len(with_state) == 1:
            other_names[with_state[0]] = [name for name in names if name not in with_state]
    for name, others in other_names.items():
        plain |= {f"{PREFIX}parameter/{other}": plain[f"{PREFIX}parameter/{name}"] for other in others}

    def with_other_names(stored: StoredPiece) -> StoredPiece:
        entry, _, parameter = stored.piece.name.rpartition("/")
        if not (entry.startswith(PREFIX) and parameter in other_names):
            return stored
        names = (*stored.piece.names, *(f"{entry}/{other}" for other in other_names[parameter]))
        return stored._replace(piece=replace(stored.piece, names=names))

    return [file._replace(stored=list(map(with_other_names, file.stored))) for file in files]
