"""The parts of a model that only some samples pass through, such as a vision tower.

FSDP2 needs every rank to have a gradient for the same parameters, so a rank with no images contributes zeros. But
zeros are not the same as no gradient: AdamW would decay the weights. So we also note what was really reached.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from shardwise.rl.model.build import language_model
from shardwise.weights.adapters.module import ParameterPlace, slots_of


class Towers:
    def __init__(self, model: Any, on: torch.device) -> None:
        """`model` is a sharded vision-language model, whose towers are in its root group."""
        self._on = on
        always_used = {*language_model(model).modules(), *model.get_output_embeddings().modules()}
        slots = slots_of(model).values()
        self._slots: list[ParameterPlace] = [
            s for s in slots if s.module not in always_used and s.parameter.requires_grad
        ]
        self._parameters = [slot.parameter for slot in self._slots]
        self._reached: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        model.register_forward_pre_hook(self._before_forward)

    def take_unreached(self, *, has_images: bool) -> list[Any]:
        """The parameters that no sample of any rank has reached since the last call. Every rank calls this."""
        if not self._slots:
            return []
        reached, self._reached = self._reached, set()
        ranks = torch.tensor([at in reached for at in range(len(self._slots))], dtype=torch.int32, device=self._on)
        dist.all_reduce(ranks)
        counts = ranks.tolist()
        if has_images and not any(counts):  # those samples were not run, as their gradient is known to be 0
            return []
        return [parameter for parameter, count in zip(self._parameters, counts, strict=True) if not count]

    def forget(self) -> None:
        """The gradient has been dropped, so nothing counts as reached."""
        self._reached.clear()

    def _before_forward(self, *_: object) -> None:
        """Runs after FSDP2's own hook, so each slot holds its gathered parameter."""
        if not torch.is_grad_enabled():
            return
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        for position, slot in enumerate(self._slots):
            gathered = slot.parameter
            if gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
            self._hooks.append(gathered.register_post_accumulate_grad_hook(partial(self._note_reached, position)))

    def _note_reached(self, position: int, _: object) -> None:
        self._reached.add(position)
