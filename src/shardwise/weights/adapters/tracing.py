"""Learn which boxes a model takes from its files by watching its own loading code, run on tensors with no memory."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.weights import device
from shardwise.weights.adapters.shard import Shard
from shardwise.weights.layout import Holding

_aten = torch.ops.aten
_SAME_VALUES = (_aten._to_copy.default, _aten.clone.default)
_FILLS = (_aten.fill_.Scalar, _aten.fill_.Tensor, _aten.zero_.default)


class UntraceableError(Exception):
    """The loading code does more than copy boxes."""


class Landing(NamedTuple):
    """A box of a tensor in the files, and where it goes in a tensor of the model."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    def shard_of(self, tensor: torch.Tensor) -> Shard:
        """`tensor` is the one that was traced, or one of the same shape and strides."""
        view = tensor.data.as_strided(self.size, self.strides, tensor.storage_offset() + self.start)
        return Shard(view, self.shape, self.offset)


def trace(
    load: Callable[[Iterable[tuple[str, torch.Tensor]]], object], files: Holding, targets: Mapping[Any, torch.Tensor]
) -> dict[Any, list[Landing]]:
    """What `load` would put into each of `targets`. Tensors that share their memory are listed under the first."""
    placeholders = {
        piece.name: torch.empty(piece.shape, dtype=device.dtype_named(piece.dtype), device="meta") for piece in files
    }
    with torch.no_grad(), _Tracer(placeholders, targets) as tracer:
        try:
            load(placeholders.items())
        except UntraceableError:
            raise
        except Exception as error:  # code that looks at the values can raise anything
            raise UntraceableError(f"{type(error).__name__}: {error}") from None
    return {key: list(landings) for key, landings in tracer.found.items()}


class _Tracer(TorchDispatchMode):
    def __init__(self, placeholders: Mapping[str, torch.Tensor], targets: Mapping[Any, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sources = {_memory(tensor): (name, tensor) for name, tensor in placeholders.items()}
        self._targets = {_memory(tensor): (key, tensor) for key, tensor in reversed(list(targets.items()))}
        self.found: dict[Any, dict[Landing, None]] = {key: {} for key, _ in self._targets.values()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = _memory(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        if func in _SAME_VALUES and first in self._sources:
            return args[0].detach()
        if func is _aten.copy_.default and _memory(args[1]) in self._sources:
            self._record(args[0], args[1])
            return args[0]
        if func._schema.is_mutable and (first in self._sources or (first in self._targets and not _zeroes(func, args))):
            raise UntraceableError("it computes a weight from the files' values")
        return func(*args, **(kwargs or {}))

    def _record(self, target: torch.Tensor, source: torch.Tensor) -> None:
        name, whole = self._sources[_memory(source)]
        if _memory(target) not in self._targets or target.squeeze().shape != source.squeeze().shape:
            raise UntraceableError(f"{name} does not go straight into a weight")
        if not source.numel():
            return
        dims = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}
        size, strides = [1] * whole.ndim, [1] * whole.ndim
        for length, step, into in zip(
            source.squeeze().shape, source.squeeze().stride(), target.squeeze().stride(), strict=True
        ):
            if (dim := dims.pop(step, None)) is None:
                raise UntraceableError(f"{name} is reshaped")
            size[dim], strides[dim] = length, into
        start = int(source.storage_offset())
        offset = tuple(start // step % length for step, length in zip(whole.stride(), whole.shape, strict=True))
        if any(at + count > length for at, count, length in zip(offset, size, whole.shape, strict=True)):
            raise UntraceableError(f"{name} is reshaped")
        key, tensor = self._targets[_memory(target)]
        start = int(target.storage_offset() - tensor.storage_offset())
        self.found[key][Landing(name, tuple(whole.shape), offset, tuple(size), tuple(strides), start)] = None


def _zeroes(func: Any, args: Any) -> bool:
    return func in _FILLS and not any(args[1:])


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
