"""Which part of each logical tensor a rank of the Megatron back end has, as pure data."""

import re
from typing import NamedTuple

from shardwise.rl.trainer.megatron.architecture import Architecture
from shardwise.rl.trainer.settings import TrainerSettings
from shardwise.weights.layout import Box

_VOCABULARY_ALIGNMENT = 8  # rows on each rank, for tensor cores
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(?:mlp\.experts\.(\d+)\.)?")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class RankLayout(NamedTuple):
    """Ranks are numbered as Megatron does: tensor-parallel ones lie next to each other, and stages furthest apart.

    Experts are laid out over the same ranks of a stage on their own: whole if `ep` deals them out, else split by `tp`.
    """

    architecture: Architecture
    trainer: TrainerSettings
    rank: int

    @property
    def stage(self) -> int:
        return self.rank // self._stage_ranks

    @property
    def shares(self) -> int:
        """The data-parallel size: how many sets of ranks each have a copy of the model, and data of their own."""
        return self._stage_ranks // self.trainer.tp

    @property
    def share(self) -> int:
        return self.rank % self._stage_ranks // self.trainer.tp

    @property
    def expert_tp(self) -> int:
        return 1 if self.trainer.ep > 1 else self.trainer.tp

    @property
    def padded_vocabulary(self) -> int:
        multiple = _VOCABULARY_ALIGNMENT * self.trainer.tp
        return -(-self.architecture.vocabulary // multiple) * multiple

    def layers_of(self, stage: int) -> range:
        """Spare layers go to the first stages, as the last has the head to compute."""
        each, spare = divmod(self.architecture.layers, self.trainer.pp)
        start = stage * each + min(stage, spare)
        return range(start, start + each + (stage < spare))

    def held_experts(self) -> range:
        experts = self.architecture.experts
        return _part(range(experts.number if experts else 0), self.rank % self.trainer.ep, self.trainer.ep)

    def published_experts(self) -> range:
        """This rank's part of those that it holds. Other ranks with copies of them publish the rest."""
        ways = self.expert_tp * self.trainer.ep
        return _part(self.held_experts(), self.rank % self._stage_ranks // ways, self._stage_ranks // ways)

    def held(self, name: str, shape: tuple[int, ...]) -> Box | None:
        """What this rank has of a tensor, by its name in transformers. Each expert's matrices are tensors."""
        if not self._is_here(name):
            return None
        whole, module = Box.whole(shape), name.split(".")[-2]
        ways = self.expert_tp if _expert_in(name) is not None else self.trainer.tp
        if module in ("o_proj", "down_proj"):
            return _restricted(whole, 1, _part(range(shape[1]), self.rank % ways, ways))
        if module in ("gate_proj", "up_proj"):
            return _restricted(whole, 0, _part(range(shape[0]), self.rank % ways, ways))
        if module in ("q_proj", "k_proj", "v_proj"):
            return _restricted(whole, 0, self._attention_rows(module))
        if name in (_EMBEDDING, _HEAD):
            return _restricted(whole, 0, _part(range(self.padded_vocabulary), self.rank % ways, ways))
        return whole

    def published(self, name: str, shape: tuple[int, ...]) -> Box | None:
        """What this rank offers of a tensor, for a forecast.

        The shares' copies are equal, so each offers a part. That is really a range of Megatron's flat buffer, as large
        as these rows of each tensor are together.
        """
        if (box := self.held(name, shape)) is None:
            return None
        if name in (_EMBEDDING, _HEAD) and self.architecture.tied and self.stage > 0:
            return None
        if (expert := _expert_in(name)) is not None:
            return box if expert in self.published_experts() else None
        return _restricted(box, 0, _part(range(box.offset[0], box.end[0]), self.share, self.shares))

    @property
    def _stage_ranks(self) -> int:
        return self.trainer.ranks // self.trainer.pp

    def _is_here(self, name: str) -> bool:
        if match := _IN_A_LAYER.match(name):
            layer, expert = match.groups()
            return int(layer) in self.layers_of(self.stage) and (expert is None or int(expert) in self.held_experts())
        is_first, is_last = self.stage == 0, self.stage == self.trainer.pp - 1
        if name in (_EMBEDDING, _HEAD) and self.architecture.tied:
            return is_first or is_last
        return is_first if name == _EMBEDDING else is_last

    def _attention_rows(self, module: str) -> range:
        """Megatron cuts one matrix evenly, in which each key-value head has its queries, its key and its value."""
        model, tp = self.architecture, self.trainer.tp
        head, queries = model.head_width, model.heads // model.kv_heads * model.head_width
        start, size = {"q_proj": (0, queries), "k_proj": (queries, head), "v_proj": (queries + head, head)}[module]

        def rows_before(fused_row: int) -> int:
            groups, inside = divmod(fused_row, queries + 2 * head)
            return groups * size + min(max(inside - start, 0), size)

        fused = _part(range(model.kv_heads * (queries + 2 * head)), self.rank % tp, tp)
        return range(rows_before(fused.start), rows_before(fused.stop))


def _expert_in(name: str) -> int | None:
    match = _IN_A_LAYER.match(name)
    return int(match[2]) if match and match[2] else None


def _part(whole: range, position: int, count: int) -> range:
    return whole[position * len(whole) // count : (position + 1) * len(whole) // count]


def _restricted(box: Box, dim: int, indices: range) -> Box | None:
    return box.intersect(box.with_range(dim, indices.start, indices.stop))
