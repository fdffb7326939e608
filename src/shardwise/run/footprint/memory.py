"""What the fullest rank would hold in each phase. State is counted exactly; activations are an estimate."""

from typing import Any, NamedTuple

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.model.build import blocks, cache_bytes_a_token
from shardwise.rl.trainer.activations import LOGITS_AT_ONCE
from shardwise.rl.trainer.settings import DEFAULT_MICRO_BATCH_TOKENS
from shardwise.run.footprint.layouts import Layouts
from shardwise.weights.sync.messages import SLOTS
from shardwise.weights.sync.staging import Slots

PHASES = ("generate", "train", "sync")
_FP32 = 4


class Need(NamedTuple):
    side: str  # trainer or generator
    what: str
    nbytes: int
    place: str  # device, host or disk
    phases: tuple[str, ...]


class Arrangement(NamedTuple):
    """How a run uses its devices' memory."""

    parks: bool  # trainer and generator take turns, and each frees the device for the other
    slots: Slots = "host"
    generator_memory: int | None = None  # the most that an engine may hold, where others stay on its device
    shares: bool = False  # the engine reads the trainer's own weights; a forecast still counts a copy


def forecast_memory(
    layouts: Layouts, config: Config, arrangement: Arrangement, synced_bytes: int, rows: int, longest: int
) -> list[Need]:
    """`synced_bytes` is what a generator rank holds of the weights that are trained. It decodes `rows` at once."""
    items = [
        *_of_trainer(layouts, config, arrangement, longest),
        *_of_generator(layouts, config, arrangement, synced_bytes, rows, longest),
    ]
    return [item for item in items if item.nbytes]


def total_bytes(items: list[Need], side: str, phase: str, place: str) -> int:
    return sum(item.nbytes for item in items if (item.side, item.place) == (side, place) and phase in item.phases)


def peak_bytes(items: list[Need], side: str) -> int:
    """The most that a rank of that side holds on its device."""
    return max(total_bytes(items, side, phase, "device") for phase in PHASES)


def samples_a_replica(config: Config) -> int:
    """In one step."""
    return -(-config.rollout.prompts // config.generator.replicas) * config.rollout.n


def staged_bytes(layouts: Layouts, config: Config) -> int:
    """Both slots of the fullest trainer rank."""
    if config.sync.mode != "staged":
        return 0
    trained = [(name, each) for name, each in layouts.model.named_parameters() if each.requires_grad]
    elements = sum(layouts.trainer_box(name, tuple(each.shape), 0, 0).numel for name, each in trained)
    return SLOTS["staged"] * elements * layouts.dtype.itemsize


def _of_trainer(layouts: Layouts, config: Config, arrangement: Arrangement, longest: int) -> list[Need]:
    model, offload, itemsize, tp = layouts.model, config.trainer.offload, layouts.dtype.itemsize, config.trainer.tp
    named = dict(model.named_parameters())
    own = {name: layouts.trainer_box(name, tuple(each.shape), 0, 0).numel for name, each in named.items()}
    trained = sum(count for name, count in own.items() if named[name].requires_grad)
    reference = sum(own.values()) * itemsize if config.algorithm.kl_coef and not layouts.adapters else 0
    away = int(2 * _FP32 * trained * offload.optimizer_fraction) * (offload.optimizer != "none")

    def gathered(module: Any) -> int:
        ours = set(map(id, module.parameters()))
        return sum(p.numel() // (tp if name in layouts.split_dims else 1) for name, p in named.items() if id(p) in ours)

    layers = [gathered(block) for block in blocks(model)]
    root = gathered(model) - sum(layers)
    text, samples = model.config.get_text_config(), config.rollout.prompts * config.rollout.n
    tokens = max(longest, min(samples * longest, config.trainer.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS))
    inner = (
        getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    )
    a_layer = (
        6 * text.hidden_size
        + (4 * text.hidden_size + 4 * inner * (getattr(text, "num_experts_per_tok", None) or 1)) // tp
    )
    a_token = (
        len(layers) * text.hidden_size + a_layer if config.trainer.gradient_checkpointing else len(layers) * a_layer
    )

    def resting(what: str, nbytes: int, tier: str, awake: tuple[str, ...]) -> list[Need]:
        if tier != "none" or not arrangement.parks:
            return [Need("trainer", what, nbytes, "device" if tier == "none" else tier, PHASES)]
        asleep = tuple(phase for phase in PHASES if phase not in awake)
        return [
            Need("trainer", what, nbytes, "device", awake),
            Need("trainer", what, nbytes, offload.parked or "host", asleep),
        ]

    def training(what: str, nbytes: int, place: str = "device") -> Need:
        return Need("trainer", what, nbytes, place, ("train",))

    return [
        *resting(
            "weights", _FP32 * trained + itemsize * (sum(own.values()) - trained), offload.params, ("train", "sync")
        ),
        *resting("reference", reference, offload.reference, ("train", "sync")),
        *resting("moments", 2 * _FP32 * trained - away, "none", ("train",)),
        *resting("offloaded moments", away, offload.optimizer, ("train",)),
        training("gradients", _FP32 * trained, "device" if offload.params == "none" else "host"),
        # The root and two layers, and one's gradient before and after it is cast for the reduction.
        training(
            "gathered layers",
            (root + 2 * max(layers)) * itemsize + max(root, *layers) * (itemsize + _FP32) * (not layouts.adapters),
        ),
        training(
            f"activations of {tokens} tokens",
            tokens * a_token * itemsize,
            "host" if offload.activations == "host" else "device",
        ),
        training("logits", min(tokens, LOGITS_AT_ONCE) * text.vocab_size * 3 * _FP32),
        Need("trainer", "staged weights", staged_bytes(layouts, config), arrangement.slots, PHASES),
    ]


def _of_generator(
    layouts: Layouts, config: Config, arrangement: Arrangement, synced_bytes: int, rows: int, longest: int
) -> list[Need]:
    settings, text, sleeps = config.generator, layouts.model.config.get_text_config(), arrangement.parks
    base = sum(each.nbytes for each in layouts.model.parameters() if not each.requires_grad) // settings.tp
    ways = (
        1
        if getattr(text, "kv_lora_rank", None)
        else min(settings.tp, getattr(text, "num_key_value_heads", None) or settings.tp)
    )
    cache = rows * longest * cache_bytes_a_token(layouts.model.config, layouts.dtype.itemsize) // ways
    kept = settings.engine == "vllm" and not sleeps
    return [
        Need("generator", "weights", synced_bytes + base, "device", ("generate", "sync") if sleeps else PHASES),
        Need("generator", f"KV cache of {rows} x {longest} tokens", cache, "device", PHASES if kept else ("generate",)),
        Need("generator", "sync buffers, at most", parse_budget(config.sync.budget), "host", ("sync",)),
    ]
