"""Make a stage's routers choose the experts that the generator chose, through Megatron's `router_replay` hook."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from shardwise.rl.model.routing import overrule
from shardwise.rl.trainer.megatron.layout import RankLayout


class _Steering:
    """Stands in for one router's `RouterReplay`, which cannot leave some tokens their own choice, or count."""

    def __init__(self, recomputes: bool) -> None:
        self._recomputes = recomputes
        self._waiting: deque[Tensor | None] = deque()  # a pipeline's backward passes come later, in the same order
        self._is_first_pass = False
        self._wanted: Tensor | None = None
        self._counts: Tensor | None = None

    def forget(self) -> None:
        self._waiting.clear()

    def begin(self, wanted: Tensor | None, counts: Tensor | None) -> None:
        """Before a forward pass, whose counts go into `counts`."""
        self._is_first_pass, self._wanted, self._counts = True, wanted, counts
        if self._recomputes and torch.is_grad_enabled():
            self._waiting.append(wanted)

    def end(self) -> None:
        self._is_first_pass, self._wanted, self._counts = False, None, None

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: int | None, group_topk: int | None, own_topk: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        """What Megatron calls in place of `topk`."""
        wanted = self._wanted if self._is_first_pass else self._waiting.popleft()
        _, ids = own_topk(scores.detach(), topk, groups, group_topk)
        if wanted is not None:
            ids, counts = overrule(ids, wanted, scores.shape[1])
            if self._counts is not None:
                self._counts.copy_(counts)
        return scores.gather(1, ids), ids


class StageRouting:
    def __init__(self, model: Any, layout: RankLayout) -> None:
        experts = layout.architecture.experts
        self._experts = experts.number if experts else 0
        self._steerings: dict[int, _Steering] = {}  # by a router's place among the whole model's
        self._tallies: list[Tensor | None] = []
        for number, layer in zip(layout.layers_of(layout.stage), model.decoder.layers, strict=True):
            if experts and number in experts.layers:
                layer.mlp.router.router_replay = _Steering(layout.trainer.gradient_checkpointing)
                self._steerings[experts.layers.index(number)] = layer.mlp.router.router_replay

    def begin_schedule(self) -> None:
        """The one before may have ended with an error."""
        self._tallies = []
        for steering in self._steerings.values():
            steering.forget()

    @contextmanager
    def following(self, wanted: Tensor | None) -> Iterator[None]:
        """Goes around each micro-batch's forward pass. `wanted` is [tokens, routers, chosen], or None."""
        tally = None if wanted is None else wanted.new_zeros((wanted.shape[1], self._experts + 1), dtype=torch.float32)
        self._tallies.append(tally)
        for place, steering in self._steerings.items():
            steering.begin(None if wanted is None else wanted[:, place], None if tally is None else tally[place])
        yield
        for steering in self._steerings.values():
            steering.end()

    def end_schedule(self) -> list[Tensor | None]:
        """For each of its micro-batches, what `Replay.tally` would give. All ranks of a share call this."""
        for tally in self._tallies:
            if tally is not None:
                dist.all_reduce(tally, group=parallel_state.get_model_parallel_group())
        return self._tallies
