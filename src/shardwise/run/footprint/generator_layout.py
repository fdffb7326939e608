"""What a generator rank would hold. vLLM cannot be asked without a device, so these are its usual rules."""

from collections.abc import Iterable

from msgspec.structs import replace

from shardwise.rl.generator.settings import GeneratorSettings
from shardwise.rl.model.build import cache_bytes_a_token
from shardwise.run.footprint.outline import ModelTensor, Outline
from shardwise.run.footprint.trainer_layouts import FP32, apart, chunk
from shardwise.weights.layout import Box, Piece

_BY_ROWS = {"q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj", "qkv_proj", "qkv", "fc1"}
_BY_KV_HEADS = {"k_proj", "v_proj"}
_BY_COLUMNS = {"o_proj", "down_proj", "proj", "fc2"}
_BY_TOKENS = {"embed_tokens", "lm_head"}
_VOCABULARY_PADDING = 64


class GeneratorLayout:
    def __init__(self, outline: Outline, settings: GeneratorSettings) -> None:
        self._outline, self._tp = outline, settings.tp
        self._whole_experts = bool(settings.engine_args.get("enable_expert_parallel"))
        self._quantisation = str(settings.engine_args.get("quantization") or "")

    @property
    def readers(self) -> int:
        """In one replica. vLLM takes its adapters through one."""
        return 1 if self._outline.adapters else self._tp

    def pulled(self, rank: int, entries: Iterable[ModelTensor]) -> list[Piece]:
        """What a reader asks for of these tensors, with experts apart."""
        if self.readers == 1:
            return [piece for entry in entries for piece in apart(entry.whole)]
        return [piece for entry in entries for piece in self._pieces(entry, rank, self._experts_of(entry, rank))]

    def weight_bytes(self) -> int:
        """Of rank 0, which no other exceeds."""
        return sum(self._stored_bytes(entry) for entry in self._outline.entries)

    def cache_bytes(self, tokens: int, itemsize: int) -> int:
        """For one sample. A layer with a window keeps only that, and a recurrent one only its state."""
        text = self._outline.text
        ways = min(self._tp, getattr(text, "num_key_value_heads", None) or self._tp)
        if getattr(text, "kv_lora_rank", None):  # latent attention has one head
            ways = 1
        a_token = cache_bytes_a_token(self._outline.model.config, itemsize) // text.num_hidden_layers // ways
        window = getattr(text, "sliding_window", None) or tokens
        sizes = {"sliding_attention": a_token * min(tokens, window)}
        if heads := getattr(text, "linear_num_value_heads", None):
            sizes["linear_attention"] = heads * text.linear_key_head_dim * text.linear_value_head_dim * FP32 // self._tp
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        return int(sum(sizes.get(kind, a_token * tokens) for kind in kinds))

    def quantising_bytes(self) -> tuple[int, int]:
        """vLLM quantises a layer whole, so the rank's part of the largest lands beside the weights.

        Returns its size as it arrives, for which the room is kept, and as it has been quantised.
        """
        layers: dict[object, list[ModelTensor]] = {}
        for entry in filter(self._is_quantised, self._outline.entries):
            *parent, module, _ = entry.whole.name.split(".")
            # It joins those that read the same input, and has all of a layer's experts in one module.
            layers.setdefault((*parent, module if entry.is_stacked else module in _BY_COLUMNS), []).append(entry)
        sizes = [(sum(map(self._plain_bytes, each)), sum(map(self._stored_bytes, each))) for each in layers.values()]
        return max(sizes, default=(0, 0))

    def _stored_bytes(self, entry: ModelTensor) -> int:
        if not self._is_quantised(entry):
            return self._plain_bytes(entry)
        return self._plain_bytes(entry) // entry.whole.itemsize // (2 if "4" in self._quantisation else 1)

    def _plain_bytes(self, entry: ModelTensor) -> int:
        if self._outline.adapters and entry.is_synced:
            return entry.whole.nbytes
        numbers = self._experts_of(entry, 0)
        return len(numbers) * sum(piece.nbytes for piece in self._pieces(entry, 0, numbers[:1]))

    def _is_quantised(self, entry: ModelTensor) -> bool:
        """The projections of the blocks are. Embeddings, routers and adapters are not."""
        is_projection = entry.is_stacked or (len(entry.whole.shape) == 2 and "proj" in entry.whole.name)
        is_adapter = self._outline.adapters and entry.is_synced
        return bool(self._quantisation) and entry.layer is not None and is_projection and not is_adapter

    def _experts_of(self, entry: ModelTensor, rank: int) -> range:
        """The numbers of those that the rank has any of. A tensor that is no stack counts as one."""
        if not entry.is_stacked:
            return range(1)
        if not self._whole_experts:
            return range(entry.whole.shape[0])
        each, spare = divmod(entry.whole.shape[0], self._tp)
        return range(start := rank * each + min(rank, spare), start + each + (rank < spare))

    def _pieces(self, entry: ModelTensor, rank: int, numbers: range) -> list[Piece]:
        pieces = [entry.whole]
        if entry.is_stacked:
            pieces = apart(replace(entry.whole, box=entry.whole.box.with_range(0, numbers.start, numbers.stop)))
        if entry.is_stacked and self._whole_experts:
            return pieces
        return [replace(piece, box=self._box_of(piece, rank)) for piece in pieces]

    def _box_of(self, whole: Piece, rank: int) -> Box:
        box, tp, module = whole.box, self._tp, ["", *whole.name.split(".")][-2]
        if module in _BY_KV_HEADS:
            parts = min(tp, getattr(self._outline.text, "num_key_value_heads", None) or tp)
            return chunk(box, 0, rank * parts // tp, parts)
        if module in _BY_TOKENS:
            rows = -(-box.size[0] // _VOCABULARY_PADDING) * _VOCABULARY_PADDING // tp
            return box.with_range(0, min(rank * rows, box.size[0]), min((rank + 1) * rows, box.size[0]))
        if module in _BY_ROWS or (module in _BY_COLUMNS and len(box.size) == 2):
            return chunk(box, int(module in _BY_COLUMNS), rank, tp)
        return box
