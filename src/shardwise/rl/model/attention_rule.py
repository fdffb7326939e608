"""What makes one layer's attention differ from another's, besides its queries, keys and values."""

from typing import NamedTuple

from torch import Tensor


class AttentionRule(NamedTuple):
    """How a layer scores its keys."""

    scale: float | None = None  # by default, one over the root of the keys' width
    window: int | None = None  # a token sees so many of its line, counting itself
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    sinks: Tensor | None = None  # for each head of queries, a score that takes part in the softmax and has no value

    @property
    def is_plain(self) -> bool:
        return self.window is None and self.cap is None and self.sinks is None

    def scale_for(self, width: int) -> float:
        return float(width**-0.5) if self.scale is None else self.scale

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else (scores / self.cap).tanh() * self.cap
