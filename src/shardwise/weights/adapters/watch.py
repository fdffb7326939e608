"""Keep a description true while FSDP2 or an offload moves the memory under it."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from operator import is_

import torch
from torch import nn

from shardwise.weights.adapters.describe import Description, Rename, describe
from shardwise.weights.adapters.places import Places
from shardwise.weights.adapters.shard import BlockScaled, Shard, State


class WatchedState:
    """A state with its description. `refresh` runs at every sync, so its usual path stays out of Python loops."""

    def __init__(self, state: State, rename: Rename | None = None, *, to_fill: bool = False) -> None:
        self._state, self._rename, self._to_fill = state, rename, to_fill
        self.description = self._describe()
        self._memory = _memory_of(self.description)
        self.generation = 0  # counts the changes of `description`
        self._remember()

    def refresh(self) -> None:
        if self._has_the_same_members() and self._places.unchanged():
            return
        description = self._describe()
        memory = _memory_of(description)
        if description.pieces != self.description.pieces or memory != self._memory:
            self.description, self._memory = description, memory
            self.generation += 1
        self._remember()

    def accept_move(self) -> None:
        """The caller moved the storages under the views, so the description still holds."""
        self._memory = _memory_of(self.description)
        self._remember()

    def _describe(self) -> Description:
        description = describe(self._state, self._rename, to_fill=self._to_fill)
        description.check_in_memory()
        return description

    def _remember(self) -> None:
        self._containers = list(_containers(self._state))
        self._members = list(chain.from_iterable(self._containers))
        tensors = {id(tensor): tensor for member in self._members for tensor in _tensors(member)}
        self._places = Places(list(tensors.values()))

    def _has_the_same_members(self) -> bool:
        if sum(map(len, self._containers)) != len(self._members):
            return False
        return all(map(is_, chain.from_iterable(self._containers), self._members))


def _containers(state: State) -> Iterator[Collection[object]]:
    """Live views of every collection through which a tensor could be added, removed or replaced."""
    if isinstance(state, nn.Module):
        for module in state.modules():
            yield from (module._parameters.values(), module._buffers.values(), module._modules.values())
    elif isinstance(state, Mapping):
        yield from (state.keys(), state.values())
        yield from (value for value in state.values() if isinstance(value, list))


def _tensors(member: object) -> Iterator[torch.Tensor]:
    if isinstance(member, torch.Tensor):
        if member.layout == torch.strided:
            yield member
    elif isinstance(member, Shard):
        yield member.tensor
    elif isinstance(member, BlockScaled):
        yield from (*_tensors(member.weight), member.scale)
    elif isinstance(member, tuple):
        yield from chain.from_iterable(map(_tensors, member))


def _memory_of(description: Description) -> list[object]:
    scales = [quantised.scale for quantised in description.quantised.values()]
    return [(view.untyped_storage()._cdata, view.data_ptr(), view.stride()) for view in (*description.views, *scales)]
