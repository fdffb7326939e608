"""Run a transformers model on a packed row, and find out whether it can be."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from shardwise.rl.model.attention import RowAttention
from shardwise.rl.model.build import language_model
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Line, Row, pack
from shardwise.weights import device
from shardwise.weights.adapters.module import reshard

Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]

_IMPLEMENTATION, _KEYWORD = "shardwise", "shardwise_attend"
# The long first line lies between the second and the start that they share, so a wrong position is far out.
_PROBE = (
    (25, 26, 27, *(8 + at * 7 % 19 for at in range(61))),
    (25, 26, 27, 12, 13, 14, 15),
    (29, 17, 18, 19, 20, 21, 22),
)
_COMPARED = 7  # tokens of each line


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    if _KEYWORD not in options or attention_mask is not None:  # the trial then fails on its values
        return query.new_full((len(query), query.shape[2], query.shape[1], value.shape[3]), torch.nan), None
    return options[_KEYWORD](query, key, value, options.get("scaling")), None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)


def switch_on(model: Any, on: torch.device, dtype: torch.dtype) -> str | None:
    """From here on the model takes packed rows; or else, why it cannot. It needs its weights, and all its ranks."""
    if known := obstacle(model):
        return known
    config = language_model(model).config
    row = pack([Line((), as_ids(tokens[: getattr(config, "max_position_embeddings", None)])) for tokens in _PROBE])
    usual = config._attn_implementation
    with torch.no_grad():
        plain = model(input_ids=torch.tensor([line[:_COMPARED] for line in _PROBE], device=on), use_cache=False).logits
        config._attn_implementation_internal = _IMPLEMENTATION
        inputs, _ = inputs_for(model, row, on)
        places = torch.from_numpy(np.stack([path[:_COMPARED] for path in row.paths])).to(on)
        packed = model(**inputs, **attending(RowAttention(row, on))).logits[0, places]
    reshard(model)
    if all(same_logits(found, wanted, dtype) for found, wanted in zip(packed, plain, strict=True)):
        return None
    config._attn_implementation_internal = usual
    return "a trial on packed sequences gave other logits"


def same_logits(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether those of some tokens, [tokens, ids], differ by no more than computing in `dtype` explains."""
    spread = wanted.float().std(-1).mean()
    error = (found.float() - wanted.float()).std(-1).mean() / spread  # a common shift changes no probability
    return bool(error <= (1e-4 if dtype == torch.float32 else 0.15))  # bf16's own rounding gives about 0.03


def first_place_that_counts(model: Any) -> int:
    """Llama 4 scales a query by its place in the row, not its position, from so far on that no trial would show it."""
    config = model.config.get_text_config()
    return int(config.floor_scale) if getattr(config, "attn_temperature_tuning", False) else sys.maxsize


def attending(attend: Attend) -> dict[str, Any]:
    return {_KEYWORD: attend, "use_cache": False}


def inputs_for(
    model: Any, row: Row, on: torch.device, vision: Vision | None = None, images: Mapping[str, bytes] | None = None
) -> tuple[dict[str, Tensor], list[int]]:
    """The model's arguments, and for each line the position of the token that would follow it."""
    inputs: dict[str, Tensor] = {}
    positions: Sequence[Tensor] = [torch.arange(len(line.tokens)) for line in row.lines]
    following = [len(line.tokens) for line in row.lines]
    if any(line.images for line in row.lines):
        assert vision and images
        inputs, positions = vision.inputs_for(model, row, images)
        following = [int(each.max()) + 1 for each in positions]
    own = [positions[run.line][..., run.shared :] for run in row.runs]
    inputs |= {"input_ids": torch.from_numpy(row.tokens)[None], "position_ids": torch.cat(own, -1).unsqueeze(-2)}
    return {name: device.upload(tensor, on) for name, tensor in inputs.items()}, following


@contextmanager
def logits_only_at(model: Any, positions: Tensor) -> Iterator[None]:
    """Cutting the head's input, and not calling the head ourselves, keeps whatever the model does to its logits."""
    with model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: inputs[0].flatten(0, 1)[positions][None]
    ):
        yield


def obstacle(model: Any) -> str | None:
    """Why the model cannot take packed rows, as far as that is known without its weights."""
    inner = language_model(model)
    config, kinds = inner.config, set(getattr(inner.config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in inner.modules()):
        return "it has recurrent layers"
    if other := kinds - {"full_attention"}:
        return f"it has {min(other).replace('_', ' ')} layers"
    window = getattr(config, "sliding_window", None)
    if (window and not kinds and window < getattr(config, "max_position_embeddings", np.inf)) or any(
        getattr(config, name, None) for name in ("attention_chunk_size", "index_topk", "sliding_windows")
    ):
        return "it has sliding or sparse attention"
    if getattr(config, "attn_logit_softcapping", None) or any(hasattr(module, "sinks") for module in inner.modules()):
        return "its attention is capped or has sinks"
    if first_place_that_counts(model) < sys.maxsize:
        return "its attention depends on a token's place in the row"
    if not (model._supports_attention_backend or model._supports_flash_attn):
        return "its attention cannot be replaced"
    return None
