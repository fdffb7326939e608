"""The whole loss of a pass: a token loss, the terms that the settings add to it, and the weighted sum."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple, cast

import torch
from torch import Tensor

from shardwise.base import memory, plugins
from shardwise.errors import InputError, RunError, listed
from shardwise.rl.algorithms.losses import POLICY_LOSSES, Tokens, importance_weights, kl_to_reference, value_loss
from shardwise.rl.algorithms.settings import LOSSES, SFT, VALUE, AlgorithmSettings


class Terms(NamedTuple):
    """Sums over a micro-batch."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor
    entropy: Tensor
    logprob_gap: Tensor


def is_built_in(loss: str) -> bool:
    """Whether it is one of ours, and not a function of the user's own. Raises if it is neither."""
    built_in = (*LOSSES, SFT, VALUE)
    if loss in built_in:
        return True
    if isinstance(loss, str) and (":" in loss or loss in plugins.passed_from_python):
        return False
    nearest = get_close_matches(str(loss), built_in, n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    raise InputError(f"loss must be {', '.join(built_in)} or file.py:function, not {loss!r}{hint}")


def needed_columns(loss: str, settings: AlgorithmSettings) -> dict[str, str]:
    """The columns that every datum must have, each with the reason."""
    needed: dict[str, str] = {}
    if loss == SFT:
        return needed
    if loss == VALUE:
        return {"returns": f"the loss {VALUE} needs them"}
    if loss in LOSSES:
        needed["advantages"] = f"the loss {loss} needs them"
    if settings.kl_coef:
        needed["reference_logprobs"] = 'algorithm.kl_coef needs them; forward(data, model="reference") gives them'
    if _corrects_for_importance(settings):
        needed["rollout_logprobs"] = f"algorithm.importance={settings.importance} needs them"
    return needed


class Objective:
    """A loss by its name. The KL, entropy and importance terms apply to all but `sft` and `value`."""

    def __init__(self, name: str, settings: AlgorithmSettings) -> None:
        self.name, self._settings = name, settings
        self._users_own = None if is_built_in(name) else plugins.load("algorithm.loss", name)
        self.trains_entropy = name not in (SFT, VALUE) and bool(settings.entropy_coef or self._users_own)

    def __call__(
        self, logprobs: Tensor, entropy: Tensor, ids: Tensor, sample: Tensor, columns: Mapping[str, Tensor]
    ) -> Terms:
        """All arguments have an entry for each trained token. `sample` numbers the datums.

        A critic's values take the place of `logprobs`.
        """
        settings, weights, zero = self._settings, columns["weights"], logprobs.new_zeros(())
        if self.name == SFT:
            return Terms(weights @ -logprobs, zero, zero, entropy.sum(), zero)
        if self.name == VALUE:
            old = _old(logprobs, columns.get("old_values"))
            losses, clipped = value_loss(logprobs, columns["returns"], old, settings.value_clip)
            return Terms(weights @ losses, zero, clipped.sum(), zero, zero)

        old = _old(logprobs, columns.get("old_logprobs"))
        rollout, advantages = (cast(Tensor, columns.get(name)) for name in ("rollout_logprobs", "advantages"))
        tokens = Tokens(logprobs, old, rollout, advantages, sample, ids, entropy, columns)
        result = self._of_the_user(tokens) if self._users_own else POLICY_LOSSES[self.name](tokens, settings)
        losses, clipped = result if isinstance(result, tuple) else (result, zero)
        if getattr(losses, "shape", None) != logprobs.shape:
            raise RunError(f"algorithm.loss: {self.name} must return a tensor with a loss for each token")

        if _corrects_for_importance(settings):
            losses = losses * importance_weights(tokens, settings)
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropy
        loss, kl = weights @ losses.float(), zero
        if settings.kl_coef:
            kl = weights @ kl_to_reference(logprobs, columns["reference_logprobs"], settings.kl)
            loss = loss + settings.kl_coef * kl
        if logprobs.requires_grad and not loss.requires_grad:
            raise RunError(f"algorithm.loss: what {self.name} returns has no gradient")
        gap = zero if rollout is None else (old - rollout).abs().sum()
        return Terms(loss, kl, clipped.sum(), entropy.sum(), gap)

    def _of_the_user(self, tokens: Tokens) -> Tensor | tuple[Tensor, Tensor]:
        assert self._users_own
        try:
            return cast(Tensor, self._users_own(tokens, self._settings))
        except Exception as error:
            if memory.is_exhausted(error):
                raise
            lacks_column = isinstance(error, AttributeError) and error.obj is tokens
            raise (InputError if lacks_column else RunError)(
                f"algorithm.loss: {self.name} raised {plugins.describe_failure(error)}. "
                f"The columns that every datum has are {listed(list(tokens.columns))}"
            ) from None


def _old(current: Tensor, column: Tensor | None) -> Tensor:
    """The column's numbers where a datum has them, and elsewhere, which NaN stands for, those of this pass."""
    return current.detach() if column is None else torch.where(column.isnan(), current.detach(), column)


def _corrects_for_importance(settings: AlgorithmSettings) -> bool:
    return settings.importance in ("token", "sequence")
