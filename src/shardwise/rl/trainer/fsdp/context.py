"""Context parallelism: run a model on this rank's part of a packed row."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.errors import InputError
from shardwise.rl.model import packed
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.build import language_model
from shardwise.rl.model.delta_net import DeltaInputs, Recur
from shardwise.rl.model.row_parts import HeadTrade, RowPart
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Line, Row, pack
from shardwise.weights.adapters.module import reshard

# A language model's arguments that have an entry for each token, and along which dimension.
_BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "per_layer_inputs": 1, "visual_pos_masks": 1, "position_ids": -1}
_TRIAL_TOKENS = 8  # on each rank


def check(model: Any) -> None:
    """Refuse a model whose rows cannot be shared, as far as its config and its modules show that."""
    if obstacle := packed.obstacle(model):
        raise _refusal(model, obstacle)


def rehearse(model: Any) -> None:
    """Refuse it also by what a pass without weights shows. It uses up a model on the meta device."""
    if obstacle := packed.rehearse(model):
        raise _refusal(model, obstacle)


@torch.no_grad()
def try_out(model: Any, obstacle: str | None, group: dist.ProcessGroup, on: torch.device, dtype: torch.dtype) -> None:
    """Refuse a loaded model that does not take packed rows after all, or whose tokens meet where none are traded."""
    if obstacle:
        raise _refusal(model, obstacle)
    row = pack([Line((), as_ids([8 + at * 7 % 19 for at in range(_TRIAL_TOKENS * group.size())]))])
    part = RowPart(len(row.tokens), group)
    inputs, _ = packed.inputs_for(model, row, on)
    whole = model(**inputs, **packed.attending(*packed.mixers_for(model, row, on))).logits[0]
    own = model(**own_inputs(inputs, part), **attending(model, row, part, on)).logits[0]
    reshard(model)
    differ = torch.tensor(int(not packed.same_logits(own, part.own(whole, 0), dtype)), device=on)
    dist.all_reduce(differ)
    if differ:
        raise _refusal(model, "a trial on a shared row gave other logits")


def attending(model: Any, row: Row, part: RowPart, on: torch.device) -> dict[str, Any]:
    """The model's arguments by which its layers reach the whole row."""
    attend, recur = packed.mixers_for(model, row, on)
    return packed.attending(partial(_attend_by_heads, attend, part), partial(_recur_by_heads, recur, part))


def own_inputs(inputs: Mapping[str, Any], part: RowPart) -> dict[str, Any]:
    """A language model's arguments for a part, from those for the whole row."""
    own = dict(inputs)
    for name, dim in _BY_TOKEN.items():
        if inputs.get(name) is not None:
            own[name] = part.own(inputs[name], dim)
    if features := inputs.get("deepstack_visual_embeds"):  # for some layers, an entry for each token of an image
        numbers = part.own(inputs["visual_pos_masks"][0].cumsum(0) - 1, 0)[own["visual_pos_masks"][0]]
        own["deepstack_visual_embeds"] = [each[numbers] for each in features]
    return own


@contextmanager
def cutting_after_the_images(model: Any, part: RowPart) -> Iterator[None]:
    """A model puts its images into the whole row, so such a row is cut only as it enters the language model."""

    def cut(_: object, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return positional, own_inputs(named, part)

    with language_model(model).register_forward_pre_hook(cut, with_kwargs=True):
        yield


def _attend_by_heads(
    attend: packed.Attend, part: RowPart, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
) -> Tensor:
    trade = HeadTrade(part, query.shape[1])
    query, key, value = (trade.to_heads(each[0].transpose(0, 1)).transpose(0, 1)[None] for each in (query, key, value))
    if rule.sinks is not None:
        rule = rule._replace(sinks=trade.own(rule.sinks))
    return trade.to_tokens(attend(query, key, value, rule)[0])[None]


def _recur_by_heads(recur: Recur, part: RowPart, inputs: DeltaInputs) -> Tensor:
    trade = HeadTrade(part, inputs.shape.value_heads)
    own = DeltaInputs(
        query=trade.to_heads(inputs.query[0])[None],
        key=trade.to_heads(inputs.key[0])[None],
        value=trade.to_heads(inputs.value[0])[None],
        decay=trade.to_heads(inputs.decay[0])[None],
        strength=trade.to_heads(inputs.strength[0])[None],
        filters=tuple(map(trade.own, inputs.filters)),
    )
    return trade.to_tokens(recur(own)[0])[None]


def _refusal(model: Any, reason: str) -> InputError:
    return InputError(f"trainer.cp: ranks cannot share the rows of this {model.config.model_type} model: {reason}")
