"""Note which experts the built-in engine's routers choose, without reading from the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.rl.model.routing import routers_of
from shardwise.rl.records.choices import RoutingShape


class RouteRecorder:
    """A decoding step writes its experts to fixed addresses, so a graph that replays the step records them too."""

    def __init__(self, model: Any, shape: RoutingShape, most_rows: int) -> None:
        self.shape = shape
        self._of_step = torch.zeros(most_rows, *shape.of_a_token, dtype=torch.int16, device=model.device)
        self._of_prompts: list[list[Tensor]] | None = None  # for each router, from each forward pass
        for place, router in enumerate(routers_of(model).values()):
            router.register_forward_hook(partial(self._note, place))

    def of_step(self, rows: int) -> Tensor:
        """Those of the step that was queued last, [rows, routers, chosen]."""
        return self._of_step[:rows].clone()

    def of_prompts(self, read: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """What `read` returns, and the experts of all tokens that it put through the model, in their order."""
        noted: list[list[Tensor]] = [[] for _ in self.shape.layers]
        self._of_prompts = noted
        try:
            return read(), torch.stack([torch.cat(passes) for passes in noted], 1)
        finally:
            self._of_prompts = None

    def _note(self, place: int, router: object, inputs: object, output: tuple[Tensor, ...]) -> None:
        ids = output[-1]
        if self._of_prompts is None:
            self._of_step[: len(ids), place] = ids
        else:
            self._of_prompts[place].append(ids.to(torch.int16))
