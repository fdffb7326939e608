"""Find the routers of a mixture of experts, and make them choose the experts that the generator chose.

A router keeps its own arithmetic. Only the `topk` with which it chooses is given another answer, so the experts'
weights come from its scores by the model's own formula, and it still learns.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.errors import InputError
from shardwise.rl.model.build import blocks
from shardwise.rl.records.choices import RoutingShape

_TRIAL_TOKENS = 16


def routers_of(model: Any) -> dict[int, nn.Module]:
    """By the number of their layer. The last of a router's outputs is the experts that it chose, [tokens, chosen]."""
    return {
        number: module
        for number, block in enumerate(blocks(model))
        for module in block.modules()
        if type(module).__name__.endswith("Router")
    }


def examine(model: Any) -> RoutingShape:
    """How a model routes. It needs no weights. Raises an `InputError` if its routing cannot be replayed."""
    config, routers = model.config.get_text_config(), routers_of(model)
    if not routers:
        raise InputError(
            f"trainer.replay_routing needs a mixture of experts, and this {config.model_type} has no router"
        )
    first = next(iter(routers.values()))
    try:
        chosen = _try_replay(first, config.hidden_size)
    except (TypeError, ValueError, RuntimeError, IndexError, StopIteration):  # it takes or gives other things
        chosen = None
    if chosen is None or len({(type(router), _experts_of(router)) for router in routers.values()}) > 1:
        raise InputError(f"trainer.replay_routing cannot replay {type(first).__name__}, which routes in its own way")
    return RoutingShape(tuple(routers), _experts_of(first), chosen)


def overrule(own: Tensor, wanted: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Put the wanted experts in place of a router's own, both [tokens, chosen]. A token that wants -1 keeps its own.

    Returns:
        The experts; and, over the other tokens, how many go to each expert and then how many choices were overridden.
    """
    known = wanted[:, :1] >= 0
    dropped = known & (own[:, :, None] != wanted[:, None, :]).all(2)
    ids = torch.where(dropped.any(1, keepdim=True), wanted.to(own.dtype), own)  # its own order, where the sets agree
    load = own.new_zeros(experts).scatter_add_(0, ids.flatten().long(), known.expand_as(ids).flatten().to(own.dtype))
    return ids, torch.cat([load, dropped.sum()[None]]).float()


class Replay:
    """Steers a model's routers. It leaves them alone until it is first given experts."""

    def __init__(self, model: Any) -> None:
        self._model, self._installed = model, False
        self._wanted: Tensor | None = None
        self._counts: dict[int, Tensor] = {}

    def follow(self, experts: Tensor | None) -> None:
        """Set those of the next forward pass, [flattened inputs, routers, chosen], and of its recomputation."""
        if experts is not None and not self._installed:
            for place, router in enumerate(routers_of(self._model).values()):
                router.forward = partial(self._route, place, router.forward, _experts_of(router))
            self._installed = True
        self._wanted, self._counts = experts, {}

    def tally(self) -> Tensor | None:
        """The counts that `overrule` gave in the last forward pass, [routers, experts + 1], if it had experts."""
        return None if self._wanted is None else torch.stack(list(self._counts.values()))

    def _route(self, place: int, forward: Callable[..., Any], experts: int, *arguments: Any, **named: Any) -> Any:
        if self._wanted is None:
            return forward(*arguments, **named)
        with _Overruling(self._wanted[:, place], experts) as overruling:
            output = forward(*arguments, **named)
        (self._counts[place],) = overruling.counts
        return output


class _Overruling(TorchFunctionMode):
    """Answers a `topk` over all experts with the wanted ones. Those over groups of experts go through."""

    def __init__(self, wanted: Tensor, experts: int) -> None:
        super().__init__()
        self._wanted, self._experts = wanted, experts
        self.counts: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_topk = func is torch.topk or func is Tensor.topk
        if not is_topk or args[0].shape[1:] != (self._experts,):
            return func(*args, **(kwargs or {}))
        scores, *others = args
        own = func(scores.detach(), *others, **(kwargs or {})).indices
        ids, counts = overrule(own, self._wanted, self._experts)
        self.counts.append(counts)
        return torch.return_types.topk((scores.gather(1, ids), ids))


def _experts_of(router: nn.Module) -> int:
    return next(len(weight) for weight in router.parameters() if weight.ndim == 2)


@torch.no_grad()
def _try_replay(router: nn.Module, hidden_size: int) -> int | None:
    """How many experts a copy with random weights chooses; None unless it can be made to weigh any others."""
    router, random = copy.deepcopy(router).to_empty(device="cpu").float(), torch.Generator().manual_seed(0)
    for tensor in (*router.parameters(), *router.buffers()):
        tensor.uniform_(0.1, 1, generator=random)
    states = torch.randn(_TRIAL_TOKENS, hidden_size, generator=random) / hidden_size**0.5
    own, experts = router(states)[-1], _experts_of(router)
    if own.is_floating_point():
        return None
    wanted = (own + experts // 2) % experts
    with _Overruling(wanted, experts) as overruling:
        *_, weights, ids = router(states)
    obeyed = len(overruling.counts) == 1 and torch.equal(ids.sort().values, wanted.sort().values)
    return int(ids.shape[1]) if obeyed and weights.shape == ids.shape and bool((weights > 0).all()) else None
