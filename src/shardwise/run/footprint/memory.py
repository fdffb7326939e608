"""What the fullest rank would hold in each phase. State is counted exactly; activations are an estimate."""

from typing import NamedTuple

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.trainer.activations import LOGITS_AT_ONCE
from shardwise.rl.trainer.roles import CRITIC, POLICY, REWARD, TEACHER
from shardwise.rl.trainer.settings import TrainerSettings
from shardwise.run.footprint.layouts import Layouts
from shardwise.run.footprint.outline import Outline
from shardwise.run.footprint.trainer_layouts import FP32, RankLoad
from shardwise.weights.sync.messages import SLOTS
from shardwise.weights.sync.staging import Slots

PHASES = ("generate", "train", "sync")
_TRAINING, _UNTIL_SYNCED = ("train",), ("train", "sync")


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


def forecast_memory(layouts: Layouts, arrangement: Arrangement, rows: int, longest: int) -> list[Need]:
    """A generator replica decodes `rows` samples at once, and none has more tokens than `longest`."""
    trainer = _TrainerNeeds(layouts, arrangement, longest)
    by_rank = [trainer.of_rank(load) for load in layouts.trainer.loads(layouts.dtype.itemsize)]
    fullest = max(by_rank, key=lambda items: peak_bytes(items, "trainer"))
    return [item for item in (*fullest, *_of_generator(layouts, arrangement, rows, longest)) if item.nbytes]


def total_bytes(items: list[Need], side: str, phase: str, place: str) -> int:
    return sum(item.nbytes for item in items if (item.side, item.place) == (side, place) and phase in item.phases)


def peak_bytes(items: list[Need], side: str) -> int:
    """The most that a rank of that side holds on its device."""
    return max(total_bytes(items, side, phase, "device") for phase in PHASES)


def samples_a_replica(config: Config) -> int:
    """In one step."""
    return -(-config.rollout.prompts // config.generator.replicas) * config.rollout.n


def staged_bytes(layouts: Layouts) -> int:
    """Both slots of the fullest trainer rank."""
    if layouts.config.sync.mode != "staged":
        return 0
    itemsize = layouts.dtype.itemsize
    return SLOTS["staged"] * max(load.updated for load in layouts.trainer.loads(itemsize)) * itemsize


class _TrainerNeeds:
    def __init__(self, layouts: Layouts, arrangement: Arrangement, longest: int) -> None:
        self._layouts, self._arrangement, self._longest = layouts, arrangement, longest
        self._config, self._offload = layouts.config, layouts.config.trainer.offload
        self._itemsize = layouts.dtype.itemsize

    def of_rank(self, policy: RankLoad) -> list[Need]:
        """Every model's state, and the pass of the one that takes most, as they run one after another."""
        layouts, offload = self._layouts, self._offload
        items = self._trained_state("", policy, layouts.trainer.settings)
        passes = [self._of_a_pass(POLICY, layouts.policy, policy, layouts.trainer.settings)]
        if self._config.algorithm.needs_reference and not layouts.policy.adapters:
            items += self._resting("reference", policy.gradients * self._itemsize, offload.reference, _UNTIL_SYNCED)
        for role, outline, layout in layouts.others:
            (load,) = layout.loads(self._itemsize)
            passes.append(self._of_a_pass(role, outline, load, layout.settings))
            if role == CRITIC:
                items += self._trained_state("critic's ", load, layout.settings)
            else:
                what, tier = (TEACHER, offload.teacher) if role == TEACHER else ("reward model", offload.reward_model)
                items += self._resting(what, load.rounded * self._itemsize, tier, _UNTIL_SYNCED)
        items += max(passes, key=lambda needs: peak_bytes(needs, "trainer"))
        return [*items, Need("trainer", "staged weights", staged_bytes(layouts), self._arrangement.slots, PHASES)]

    def _trained_state(self, whose: str, load: RankLoad, settings: TrainerSettings) -> list[Need]:
        offload, moments = self._offload, 2 * FP32 * load.updated
        weights = FP32 * load.masters + self._itemsize * load.rounded
        away = int(moments * offload.optimizer_fraction) if offload.optimizer != "none" else 0
        items = [
            *self._resting(f"{whose}weights", weights, offload.params, _UNTIL_SYNCED),
            *self._resting(f"{whose}moments", moments - away, "none", _TRAINING),
            *self._resting(f"{whose}offloaded moments", away, offload.optimizer, _TRAINING),
        ]
        if settings.backend == "megatron":  # which updates those weights on the host
            items.append(Need("trainer", "copies of masters and gradients", away, "host", PHASES))
        return items

    def _of_a_pass(self, role: str, outline: Outline, load: RankLoad, settings: TrainerSettings) -> list[Need]:
        config, offload = self._config, self._offload
        samples = config.rollout.prompts * config.rollout.n
        row = max(self._longest, min(samples * self._longest, settings.most_tokens))
        tokens = -(-row // settings.cp)
        kept, working = (tokens * each * self._itemsize for each in _activations_a_token(outline, load, settings))
        activations = {"device": working, "host": 0}
        activations["host" if offload.activations == "host" else "device"] += kept if load.gradients else 0
        has_logits = load.has_head and role not in (CRITIC, REWARD)
        logits = min(tokens, LOGITS_AT_ONCE) * outline.text.vocab_size * 3 * FP32 if has_logits else 0
        needs = [
            ("gradients", FP32 * load.gradients, "device" if offload.params == "none" else "host"),
            ("gathered layers", load.gathered_bytes, "device"),
            *((f"activations of {tokens} tokens", nbytes, place) for place, nbytes in activations.items()),
            ("logits", logits, "device"),
        ]
        whose = "" if role == POLICY else f"{role}'s "
        return [Need("trainer", whose + what, nbytes, place, _TRAINING) for what, nbytes, place in needs]

    def _resting(self, what: str, nbytes: int, tier: str, awake: tuple[str, ...]) -> list[Need]:
        if tier != "none" or not self._arrangement.parks:
            return [Need("trainer", what, nbytes, "device" if tier == "none" else tier, PHASES)]
        asleep = tuple(phase for phase in PHASES if phase not in awake)
        return [
            Need("trainer", what, nbytes, "device", awake),
            Need("trainer", what, nbytes, self._offload.parked or "host", asleep),
        ]


def _activations_a_token(outline: Outline, load: RankLoad, settings: TrainerSettings) -> tuple[int, int]:
    """In elements: those that wait for the backward pass, and those of the layer that is being computed."""
    text, tp = outline.text, settings.tp
    width, choices = text.hidden_size, getattr(text, "num_experts_per_tok", None) or 0
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    # A token is copied for each expert that it chooses, before and after it; and again where it travels.
    routed = choices * width * (6 if settings.ep > 1 else 3)
    between = width // tp if settings.backend == "megatron" else width  # which splits the tokens there
    a_layer = 6 * between + (4 * width + 4 * inner * max(choices, 1) + routed) // tp
    waiting = load.layers * load.passes
    return (waiting * between if settings.gradient_checkpointing else (waiting - 1) * a_layer), a_layer


def _of_generator(layouts: Layouts, arrangement: Arrangement, rows: int, longest: int) -> list[Need]:
    config, sleeps = layouts.config, arrangement.parks
    cache = rows * layouts.generator.cache_bytes(longest, layouts.dtype.itemsize)
    kept = config.generator.engine == "vllm" and not sleeps
    arriving, quantised = (0, 0) if layouts.policy.adapters else layouts.generator.quantising_bytes()
    awake = ("generate", "sync") if sleeps else PHASES
    return [
        Need("generator", "weights", layouts.generator.weight_bytes(), "device", awake),
        Need("generator", f"KV cache of {rows} x {longest} tokens", cache, "device", PHASES if kept else ("generate",)),
        Need("generator", "a layer to be quantised", arriving, "device", PHASES),
        Need("generator", "that layer, quantised", quantised, "device", ("sync",)),
        Need("generator", "sync buffers, at most", parse_budget(config.sync.budget), "host", ("sync",)),
    ]
