"""AdamW whose moments, and whose parameters, may rest on the host or on disk.

Every tier runs the same fused kernel on the same device, so the result does not depend on the tier.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardwise.base import threads
from shardwise.base.sizes import parse_budget
from shardwise.rl.trainer.settings import OffloadSettings, OptimSettings
from shardwise.weights import device, disk

_VECTOR = 64  # slices start at multiples of this, so each element meets the same code in the kernel
_PARAMETER, _GRADIENT, _FIRST, _SECOND = range(4)


class _Slice(NamedTuple):
    tensors: list[torch.Tensor]  # flat: parameter, gradient and the two moments
    offloaded: tuple[int, ...]  # which of the four are not on the device
    step: torch.Tensor


class StreamedAdamW(torch.optim.Optimizer):
    def __init__(self, parameters: Sequence[Any], optim: OptimSettings, offload: OffloadSettings, folder: Path) -> None:
        super().__init__(parameters, {"lr": optim.lr})
        self._settings, self._device = optim, device.current()
        self._accelerators = {self._device} - {device.HOST}
        self._offloaded: dict[Any, tuple[int, ...]] = {}
        room = offload.optimizer_fraction * sum(p.numel() for p in parameters) if offload.optimizer != "none" else 0
        for parameter in parameters:
            away = room >= parameter.numel() / 2 > 0
            room -= parameter.numel() * away
            self._offloaded[parameter] = (_PARAMETER, _GRADIENT) * (offload.params != "none") + (_FIRST, _SECOND) * away
            tier = offload.optimizer if away else "none"
            self.state[parameter] = {
                "step": torch.zeros((), device=self._device),
                "exp_avg": self._moment_for(parameter, tier),
                "exp_avg_sq": self._moment_for(parameter, tier),
            }
        if offload.optimizer == "disk":
            disk.adopt(self.moments(offloaded=True), folder)

        # Two sets of four buffers take half the budget; the pages of a file in transit take the rest.
        self._capacity = max(1, parse_budget(offload.budget) // (2 * 2 * 4 * 4 * _VECTOR)) * _VECTOR
        self._capacity = min(
            self._capacity, -(-sum(_local(p).numel() for p in parameters) // _VECTOR) * _VECTOR + _VECTOR
        )
        streamed = {kind for kinds in self._offloaded.values() for kind in kinds}
        self.buffers = [{kind: torch.empty(self._capacity, device=self._device) for kind in streamed} for _ in range(2)]

    def moments(self, *, offloaded: bool) -> list[torch.Tensor]:
        chosen = [self.state[each] for each, kinds in self._offloaded.items() if (_FIRST in kinds) == offloaded]
        return [_local(state[name]) for state in chosen for name in ("exp_avg", "exp_avg_sq")]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        whole = []
        for parameter, offloaded in self._offloaded.items():
            if parameter.grad is not None:
                state = self.state[parameter]
                tensors = (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
                whole.append(_Slice([_local(each).view(-1) for each in tensors], offloaded, state["step"]))
        torch._foreach_add_([each.step for each in whole], 1)
        self._update([each for each in whole if not each.offloaded and len(each.tensors[0])])
        if batches := list(self._batches([each for each in whole if each.offloaded])):
            self._stream(batches)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """In place: torch's own would bring every moment to its parameter's device."""
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            for name, value in state_dict["state"][index].items():
                if value is not self.state[parameter][name]:
                    self.state[parameter][name].copy_(value)

    def _moment_for(self, parameter: Any, tier: str) -> DTensor:
        shape = _local(parameter).shape
        if tier == "disk":
            local = torch.empty(shape, device=device.HOST)  # never touched: a file takes its place
        elif tier == "host":
            memory = device.host_buffer(shape.numel() * torch.float32.itemsize, self._accelerators)
            local = memory.view(torch.float32).view(shape).zero_()
        else:
            local = torch.zeros(shape, device=self._device)
        return DTensor(local, parameter._spec, requires_grad=False)  # `from_local` would move it to the mesh's device

    def _batches(self, whole: list[_Slice]) -> Iterator[list[_Slice]]:
        batch: list[_Slice] = []
        used = 0
        for each in whole:
            for start in range(0, len(each.tensors[0]), self._capacity):
                part = each._replace(tensors=[tensor[start : start + self._capacity] for tensor in each.tensors])
                if used + len(part.tensors[0]) > self._capacity:
                    yield batch
                    batch, used = [], 0
                batch.append(part)
                used += len(part.tensors[0])
        if batch:
            yield batch

    def _stream(self, batches: list[list[_Slice]]) -> None:
        """While one batch is updated and written back, the next is read into the other set of buffers."""
        device.finish_copies(self._accelerators)  # the other stream must not overtake what fills the gradients
        with threads.Pool("prefetch", 1, errors_to=threads.RESULT) as reader:
            upcoming = reader.submit(self._fetch, batches[0], self.buffers[0])
            for index, batch in enumerate(batches):
                fetched = upcoming.result()
                if index + 1 < len(batches):
                    upcoming = reader.submit(self._fetch, batches[index + 1], self.buffers[(index + 1) % 2])
                self._update(fetched)
                for resting, working in zip(batch, fetched, strict=True):
                    for kind in set(resting.offloaded) - {_GRADIENT}:
                        resting.tensors[kind].copy_(working.tensors[kind], non_blocking=True)
                        disk.release(resting.tensors[kind])
                device.finish_copies(self._accelerators)

    def _fetch(self, batch: list[_Slice], buffers: dict[int, torch.Tensor]) -> list[_Slice]:
        fetched, used = [], 0
        with device.beside_compute(self._accelerators):
            for resting in batch:
                tensors, count = list(resting.tensors), len(resting.tensors[0])
                for kind in resting.offloaded:
                    tensors[kind] = buffers[kind][used : used + count].copy_(tensors[kind], non_blocking=True)
                    disk.release(resting.tensors[kind])
                fetched.append(resting._replace(tensors=tensors))
                used += count
            device.finish_copies(self._accelerators)
        return fetched

    def _update(self, slices: list[_Slice]) -> None:
        if slices:
            parameters, gradients, firsts, seconds = ([each.tensors[kind] for each in slices] for kind in range(4))
            torch._fused_adamw_(
                parameters,
                gradients,
                firsts,
                seconds,
                [],
                [each.step for each in slices],
                lr=self.param_groups[0]["lr"],
                beta1=self._settings.betas[0],
                beta2=self._settings.betas[1],
                weight_decay=self._settings.weight_decay,
                eps=self._settings.eps,
                amsgrad=False,
                maximize=False,
            )


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor.detach()
    return local
