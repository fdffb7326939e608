"""Run a transformers model on a packed row, and find out whether it can be."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from shardwise.rl.model import delta_net
from shardwise.rl.model.attention import RowAttention
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.build import language_model
from shardwise.rl.model.delta_net import Recur
from shardwise.rl.model.recurrence import RowRecurrence
from shardwise.rl.model.vision import Vision, images_attending_both_ways
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Line, Row, pack
from shardwise.weights import device
from shardwise.weights.adapters.module import reshard

Attend = Callable[[Tensor, Tensor, Tensor, AttentionRule], Tensor]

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
    window, cap = options.get("sliding_window") or None, options.get("softcap") or None
    return options[_KEYWORD](
        query, key, value, AttentionRule(options.get("scaling"), window, cap, options.get("s_aux"))
    ), None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)


def switch_on(model: Any, on: torch.device, dtype: torch.dtype) -> str | None:
    """From here on the model takes packed rows; or else, why it cannot. It needs its weights, and all its ranks."""
    if known := obstacle(model):
        return known
    config = language_model(model).config
    row = pack([Line((), as_ids(tokens[: getattr(config, "max_position_embeddings", None)])) for tokens in _PROBE])
    usual, (attention, recurrence) = config._attn_implementation, mixers_for(model, row, on)
    rules: list[AttentionRule] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        rules.append(rule)
        return attention(query, key, value, rule)

    with torch.no_grad():
        if getattr(config, "attn_logit_softcapping", None):  # with torch's attention, some versions leave it out
            config._attn_implementation_internal = "eager"
        plain = model(input_ids=torch.tensor([line[:_COMPARED] for line in _PROBE], device=on), use_cache=False).logits
        config._attn_implementation_internal = _IMPLEMENTATION
        delta_net.take_over(model)
        inputs, _ = inputs_for(model, row, on)
        places = torch.from_numpy(np.stack([path[:_COMPARED] for path in row.paths])).to(on)
        packed = model(**inputs, **attending(attend, recurrence)).logits[0, places]
    reshard(model)
    failure = _left_out_of(rules, language_model(model))
    if not all(same_logits(found, wanted, dtype) for found, wanted in zip(packed, plain, strict=True)):
        failure = failure or "a trial on packed sequences gave other logits"
    if failure:
        config._attn_implementation_internal = usual
    return failure


def rehearse(model: Any) -> str | None:
    """What `switch_on` would find amiss, as far as a pass without weights shows it. It uses up a model on meta."""
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "it cannot be told its tokens' positions"
    inner, rules = language_model(model), []

    def attend(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        rules.append(rule)
        return query.new_empty((1, query.shape[2], query.shape[1], value.shape[3]))

    inner.config._attn_implementation_internal = _IMPLEMENTATION
    delta_net.take_over(model)
    ids = torch.zeros(1, _COMPARED, dtype=torch.int64, device="meta")
    try:
        with torch.no_grad():
            model(input_ids=ids, position_ids=ids, **attending(attend, lambda inputs: inputs.value))
    except (NotImplementedError, RuntimeError):  # its code looks at values, so only the trial can tell
        return None
    if not rules and not delta_net.layers_of(inner):
        return "its attention cannot be replaced"
    return _left_out_of(rules, inner)


def _left_out_of(rules: Sequence[AttentionRule], inner: Any) -> str | None:
    """What a model's layers do not tell their attention of. The trial's lines are too short to show a window."""
    config = inner.config
    longest = getattr(config, "max_position_embeddings", None) or sys.maxsize
    window = min(getattr(config, "sliding_window", None) or longest, longest)
    told = [min(rule.window or longest, longest) for rule in rules]
    wanted = [window] * len(told)
    if kinds := getattr(config, "layer_types", None):
        wanted = [window if kind == "sliding_attention" else longest for kind in kinds if kind != "linear_attention"]
    if told != wanted and {*told, *wanted} != {longest}:
        return "its layers do not hand their attention the sliding windows of its config"
    if _has_sinks(inner) and all(rule.sinks is None for rule in rules):
        return "it applies attention sinks in a way of its own"
    return None


def _has_sinks(inner: Any) -> bool:
    return any(getattr(module, "sinks", None) is not None for module in inner.modules())


def same_logits(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether those of some tokens, [tokens, ids], differ by no more than computing in `dtype` explains."""
    spread = wanted.float().std(-1).mean()
    error = (found.float() - wanted.float()).std(-1).mean() / spread  # a common shift changes no probability
    return bool(error <= (1e-4 if dtype == torch.float32 else 0.15))  # bf16's own rounding gives about 0.03


def first_place_that_counts(model: Any) -> int:
    """Llama 4 scales a query by its place in the row, not its position, from so far on that no trial would show it."""
    config = model.config.get_text_config()
    return int(config.floor_scale) if getattr(config, "attn_temperature_tuning", False) else sys.maxsize


def mixers_for(model: Any, row: Row, on: torch.device) -> tuple[Attend, Recur]:
    """What carries one token to another in a row: in layers of attention, and in recurrent ones."""
    return RowAttention(row, on, images_attending_both_ways(model.config, row)), RowRecurrence(row, on)


def attending(attend: Attend, recur: Recur | None = None) -> dict[str, Any]:
    """The model's arguments that make its layers use these. Only a model with recurrent layers needs `recur`."""
    return {_KEYWORD: attend, delta_net.KEYWORD: recur, "use_cache": False}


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
    nets = delta_net.layers_of(inner)
    convolutions = sum(isinstance(module, nn.Conv1d) for module in inner.modules())
    if convolutions > len(nets) or (getattr(model, "_is_stateful", False) and not nets):
        return "it has recurrent layers of a kind that cannot be packed"
    if other := kinds - {"full_attention", "sliding_attention", *(["linear_attention"] if nets else [])}:
        return f"it has {min(other).replace('_', ' ')} layers"
    if any(getattr(config, name, None) for name in ("attention_chunk_size", "index_topk", "sliding_windows")):
        return "it has chunked or sparse attention"
    if first_place_that_counts(model) < sys.maxsize:
        return "its attention depends on a token's place in the row"
    if not (model._supports_attention_backend or model._supports_flash_attn):
        return "its attention cannot be replaced"
    return None
