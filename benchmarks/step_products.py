"""How long the matrix products of a quick-start step take alone, on random weights of the model's shapes."""

import time
from collections.abc import Callable

import torch
import transformers
from base import MODEL

from shardwise.weights import device
from shardwise.weights.device import products

PROMPT_TOKENS = 62  # four prompts, with what they start with in common once
PROMPTS, SAMPLES, DECODING_PASSES = 4, 24, 11


class Products:
    def __init__(self) -> None:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(MODEL))
        layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        *self._body, self._head = (torch.randn(layer.weight.shape, requires_grad=True) for layer in layers)
        has_onednn = products.available(device.HOST, torch.float32)
        self._linear = products.linear if has_onednn else torch.nn.functional.linear
        device.keep_freed_memory(device.HOST)

    def generating(self, metrics: dict) -> float:
        """Seconds for the step with these metrics. Every decoding pass is given their mean number of rows."""
        rows = round((metrics["tokens/generated"] - SAMPLES) / DECODING_PASSES)
        with torch.no_grad():
            return self._seconds(PROMPT_TOKENS, PROMPTS) + DECODING_PASSES * self._seconds(rows, rows)

    def training(self, metrics: dict) -> float:
        """Forward and backward. Only the groups that vary are run."""
        scored = round(metrics["tokens/trained"] * (1 - metrics["groups/flat"]))
        return self._seconds(metrics["tokens/computed"], max(scored, 1))

    def _seconds(self, body_rows: int, head_rows: int) -> float:
        rows = [*((weight, body_rows) for weight in self._body), (self._head, head_rows)]
        pairs = [(torch.randn(count, weight.shape[1], requires_grad=True), weight) for weight, count in rows]

        def multiply() -> None:
            outputs = [self._linear(inputs, weight, None) for inputs, weight in pairs]
            if torch.is_grad_enabled():
                torch.autograd.grad(outputs, [tensor for pair in pairs for tensor in pair], outputs)

        return min(_timed(multiply) for _ in range(3))


def _timed(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
