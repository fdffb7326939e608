"""What a trainer rank would hold and publish of one model, on either back end."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from shardwise.rl.trainer.fsdp.division import Cut, Division
from shardwise.rl.trainer.megatron.architecture import read_architecture
from shardwise.rl.trainer.megatron.layout import RankLayout
from shardwise.rl.trainer.settings import TrainerSettings
from shardwise.run.footprint.outline import ModelTensor, Outline
from shardwise.weights.adapters import experts
from shardwise.weights.layout import Box, Piece

FP32 = 4


class RankLoad(NamedTuple):
    """What one rank has of a model. The first four count elements."""

    rounded: int  # in the dtype that it computes in, between passes too
    masters: int
    gradients: int
    updated: int  # for which it has the moments, and which it publishes
    gathered_bytes: int  # during a pass
    layers: int  # whose activations it keeps
    passes: int = 1  # micro-batches that are under way at once
    has_head: bool = True


class TrainerLayout(Protocol):
    """Making one raises an `InputError` if the model cannot be laid out so."""

    settings: TrainerSettings

    def loads(self, itemsize: int) -> list[RankLoad]:
        """Of the ranks that may be the fullest. `itemsize` is that of the dtype that the model computes in."""

    def stage_of(self, layer: int) -> int:
        """Layers of one kind are laid out alike if they have the same stage."""

    def published(self, rank: int, entries: Sequence[ModelTensor], *, direct: bool) -> list[Piece]:
        """The rank's pieces of these tensors, with experts apart."""


class FsdpLayout:
    def __init__(self, outline: Outline, settings: TrainerSettings) -> None:
        self._outline, self.settings = outline, settings
        division = Division(outline.model, settings)
        self.splits_experts = bool(division.experts)
        self._cuts = {entry.key: division.cuts(entry.key, entry.whole.shape) for entry in outline.parameters}

    def loads(self, itemsize: int) -> list[RankLoad]:
        """Rank 0 has the first chunk of everything, and none is larger."""
        own: Counter[bool] = Counter()
        gathered: Counter[int | None] = Counter()
        reduced: Counter[int | None] = Counter()
        for entry in self._outline.parameters:
            cuts = self._cuts[entry.key]
            own[entry.is_trained] += _box_of(entry.whole.box, cuts, 0).numel
            elements = _box_of(entry.whole.box, cuts[:-1], 0).numel
            gathered[entry.layer] += elements
            reduced[entry.layer] += elements if entry.is_trained else 0
        root = gathered.pop(None, 0)
        # The root and two layers, and one's gradient before and after it is cast for the reduction.
        nbytes = (root + 2 * max(gathered.values(), default=0)) * itemsize + max(reduced.values()) * (itemsize + FP32)
        trained = own[True]
        return [RankLoad(own[False], trained, trained, trained, nbytes, self._outline.layers)]

    def stage_of(self, layer: int) -> int:
        return 0

    def published(self, rank: int, entries: Sequence[ModelTensor], *, direct: bool) -> list[Piece]:
        pieces = []
        for entry in entries:
            piece = entry.whole
            if entry.is_parameter:
                box = _box_of(piece.box, self._cuts[entry.key], rank)
                if not box.numel:
                    continue
                piece = replace(piece, box=box, dtype="float32" if direct else piece.dtype)
            pieces += apart(piece)
        return pieces


class MegatronLayout:
    def __init__(self, outline: Outline, settings: TrainerSettings, context: int | None) -> None:
        self._outline, self.settings = outline, settings
        self._architecture = read_architecture(outline.model, context)
        self._architecture.check_divides(settings)
        layers_of = RankLayout(self._architecture, settings, 0).layers_of
        self._stages = [stage for stage in range(settings.pp) for _ in layers_of(stage)]

    def loads(self, itemsize: int) -> list[RankLoad]:
        """The first stage has the most layers and passes, and the last has the logits."""
        stages = self.settings.pp
        return [self._load_of(stage * self.settings.ranks // stages, itemsize) for stage in sorted({0, stages - 1})]

    def stage_of(self, layer: int) -> int:
        return self._stages[layer]

    def published(self, rank: int, entries: Sequence[ModelTensor], *, direct: bool) -> list[Piece]:
        """Always in the dtype that it computes in."""
        layout = RankLayout(self._architecture, self.settings, rank)
        wholes = self._wholes(layout, entries, layout.published_experts())
        return [replace(piece, box=box) for piece in wholes if (box := layout.published(piece.name, piece.shape))]

    def _load_of(self, rank: int, itemsize: int) -> RankLoad:
        layout = RankLayout(self._architecture, self.settings, rank)

        def elements(entries: list[ModelTensor]) -> int:
            """With one expert of each stack."""
            pieces = self._wholes(layout, entries, layout.held_experts()[:1])
            return sum(box.numel for piece in pieces if (box := layout.held(piece.name, piece.shape)))

        dense = elements([entry for entry in self._outline.parameters if not entry.is_stacked])
        of_experts = len(layout.held_experts()) * elements(
            [each for each in self._outline.parameters if each.is_stacked]
        )
        copies_of_experts = layout.shares * self.settings.tp // (layout.expert_tp * self.settings.ep)
        held, updated = dense + of_experts, -(-dense // layout.shares) - (-of_experts // copies_of_experts)
        layers, passes = len(layout.layers_of(layout.stage)), self.settings.pp - layout.stage
        masters = updated if itemsize < FP32 else 0
        return RankLoad(held, masters, held, updated, 0, layers, passes, has_head=passes == 1)

    def _wholes(self, layout: RankLayout, entries: Sequence[ModelTensor], numbers: range) -> Iterator[Piece]:
        """The tensors that may be on the rank's stage, with these experts of each stack."""
        stage = layout.stage
        for entry in entries:
            if entry.layer is not None and self._stages[entry.layer] != stage:
                continue
            if not entry.is_stacked:
                yield entry.whole
            elif numbers:
                yield from apart(replace(entry.whole, box=entry.whole.box.with_range(0, numbers.start, numbers.stop)))


def apart(piece: Piece) -> list[Piece]:
    """With each expert's matrices as tensors, as in a sync."""
    return [part.piece for part in experts.unstack(piece)] if experts.is_stacked(piece.name, piece.shape) else [piece]


@cache
def chunk(box: Box, dim: int, position: int, count: int) -> Box:
    """As `torch.chunk` cuts."""
    size = -(-box.size[dim] // count)
    start, stop = (box.offset[dim] + min(at * size, box.size[dim]) for at in (position, position + 1))
    return box.with_range(dim, start, stop)


def _box_of(whole: Box, cuts: Sequence[Cut], rank: int) -> Box:
    for cut in cuts:
        whole = chunk(whole, cut.dim, cut.part_of(rank), cut.parts)
    return whole
