"""Attention that is joined from parts, each over some of the keys, as flash attention joins its blocks.

A part gives its output and its normaliser, the log-sum-exp of its scores. A sink is a part with no output. From the
joined output and normaliser each part can compute its share of the gradients, so nothing else is kept for them.
All tensors are [tokens, heads, width], and normalisers are [tokens, heads] in fp32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise.rl.model.attention_rule import AttentionRule


class Attended(NamedTuple):
    output: Tensor
    normaliser: Tensor

    def joined(self, other: "Attended") -> "Attended":
        """Attention over the keys of both, in fp32."""
        share = torch.sigmoid(other.normaliser - self.normaliser)[..., None]
        output = torch.lerp(self.output.float(), other.output.float(), share)
        return Attended(output, torch.logaddexp(self.normaliser, other.normaliser))


class Parts(Protocol):
    """One way to attend over a row. It leaves the rule's sinks to `attend_in_parts`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Attended: ...

    def gradients(
        self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule, whole: Attended, of_output: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the queries, keys and values."""


def attend_in_parts(parts: Parts, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
    apply: Callable[..., Tensor] = _InParts.apply
    return apply(query, key, value, rule.sinks, parts, rule._replace(sinks=None))


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, parts: Parts, rule: AttentionRule
    ) -> Tensor:
        output, normaliser = parts.attend(query, key, value, rule)
        if sinks is not None:
            output = output * torch.sigmoid(normaliser - sinks)[..., None]
            normaliser = torch.logaddexp(normaliser, sinks.float())
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, sinks, output, normaliser)
        context.parts, context.rule = parts, rule
        return output

    @staticmethod
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, normaliser = context.saved_tensors
        gradients = context.parts.gradients(query, key, value, context.rule, Attended(output, normaliser), of_output)
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks - normaliser).exp() * (of_output.float() * output).sum(-1)).sum(0)
        return *gradients, of_sinks, None, None
