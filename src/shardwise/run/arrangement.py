"""Decide whether colocated workers must park their state, where staged slots rest, and if weights are shared."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.generator.settings import BUILTIN_BATCH_ON_AN_ACCELERATOR
from shardwise.rl.trainer.messages import DeviceFacts
from shardwise.rl.workers.placement import Placement, Seat
from shardwise.run.footprint.layouts import Layouts, Outlines
from shardwise.run.footprint.memory import Arrangement, forecast_memory, peak_bytes, samples_a_replica, staged_bytes
from shardwise.weights import device, disk

_SLACK = 1.15  # activations are an estimate, and an allocator fragments
_RUNTIME_BYTES = 2 << 30  # of each process: its context, kernels, graphs and workspaces
_MOST_FOR_SLOTS = 0.2  # of a device on which the two sides take turns; a sleeping vLLM comes back for 0.7


class _Needs(NamedTuple):
    """The bytes that one rank needs on its device."""

    trainer: int
    slots: int
    generator: int


def arrange_without_accelerators(config: Config, placement: Placement, *, lockstep: bool = False) -> Arrangement:
    """`lockstep` is the loop's promise that nothing is sampled between an update and the sync after it."""
    if config.sync.slots == "device":
        raise InputError("sync.slots=device needs an accelerator, and this run has none")
    dtype = device.dtype_name(device.compute_dtype(config.model.dtype, device.HOST))
    shares = lockstep and can_share_weights(config, placement, dtype)
    return Arrangement(parks=placement.colocated and config.launch.park is not False, shares=shares)


def arrange(
    config: Config,
    placement: Placement,
    facts: Sequence[DeviceFacts],
    model_folder: Path,
    longest: int,
    *,
    lockstep: bool = False,
) -> Arrangement:
    """`facts` are those of the trainer's ranks. Not parking saves more time than device slots, so it comes first."""
    dtype, free = facts[0].compute_dtype, min(each.free_bytes for each in facts)
    shares = lockstep and can_share_weights(config, placement, dtype)
    needs = _needs(config, model_folder, longest, dtype)
    trainers, generators = _ranks_by_device(placement.trainer), _ranks_by_device(placement.generator)

    def fits(trainer_bytes: int, generator_bytes: int) -> bool:
        return all(count * trainer_bytes + generators[at] * generator_bytes <= free for at, count in trainers.items())

    forced_slots = needs.slots if config.sync.slots == "device" else 0
    parks = config.launch.park
    if parks is None:
        parks = not fits(needs.trainer + forced_slots, needs.generator)
    parks = parks and placement.colocated

    on_device = config.sync.slots == "device"
    if config.sync.slots == "auto" and not shares and _can_share_slots(config, placement, facts):
        on_device = fits(needs.trainer + needs.slots, 0 if parks else needs.generator)
        if parks and max(trainers.values()) * needs.slots > _MOST_FOR_SLOTS * free:
            on_device = False

    held = needs.slots if on_device else 0  # by a trainer rank, while the generator works
    if not parks:
        held += needs.trainer
    crowded = [at for at, count in generators.items() if count > 1 or (trainers[at] and not parks)]
    portions = [(free - trainers[at] * held) // generators[at] - _RUNTIME_BYTES for at in crowded]
    # Where a key overrules the forecast, the engine gets what it needs and the device will show who was right.
    memory = max(min(portions), needs.generator - _RUNTIME_BYTES) if portions else None
    return Arrangement(parks, "device" if on_device else "host", memory, shares)


def can_share_weights(config: Config, placement: Placement, dtype: str) -> bool:
    """Whether the built-in engine, computing in `dtype`, could read the trainer's own weights.

    A key that says how a copy is to travel or where it is to rest asks for one.
    """
    sync, trainer = config.sync, config.trainer
    if (sync.slots, sync.transport) != ("auto", "auto") or sync.url or sync.delta or sync.relay:
        return False
    if config.generator.engine != "builtin" or config.generator.python or config.lora.rank:
        return False
    if trainer.backend != "fsdp":  # Megatron interleaves rows that the engine needs in one block
        return False
    if trainer.ranks > 1 or trainer.offload.params != "none" or dtype != "float32":  # that of the master weights
        return False
    if config.rollout.ahead or config.launch.colocate is False or not _can_move_storages():
        return False
    (home,) = placement.trainer
    return all(seat == home if placement.accelerated else seat.host == home.host for seat in placement.generator)


def describe(config: Config, placement: Placement, facts: Sequence[DeviceFacts], arrangement: Arrangement) -> str:
    """For the user: which devices the run took, and how it uses them."""
    if facts[0].kind == "cpu":
        return "the trainer and the generator run on the CPU"
    kind, names = facts[0].kind, " and ".join(sorted({each.name for each in facts}))
    parts = [
        f"the trainer runs on {_devices_of(placement.trainer, kind)} ({names})",
        f"the generator on {_devices_of(placement.generator, kind)}",
    ]
    if arrangement.parks:
        parts.append("they take turns, and each parks its state for the other (launch.park)")
    elif placement.colocated:
        parts.append("both stay in memory (launch.park)")
    if arrangement.shares:
        parts.append("the generator reads the trainer's own weights")
    elif config.sync.mode == "staged":
        parts.append(f"weights are staged on the {arrangement.slots} (sync.slots)")
    return "; ".join(parts)


def _can_move_storages() -> bool:
    try:
        disk.require_moving_storages("sharing weights")
    except InputError:
        return False
    return True


def _needs(config: Config, model_folder: Path, longest: int, dtype: str) -> _Needs:
    layouts = Layouts(Outlines.of(model_folder, config, device.dtype_named(dtype)), config)
    rows = min(samples_a_replica(config), config.generator.batch or BUILTIN_BATCH_ON_AN_ACCELERATOR)
    items = forecast_memory(layouts, Arrangement(parks=False), rows, longest)
    trainer, generator = (int(peak_bytes(items, side) * _SLACK) + _RUNTIME_BYTES for side in ("trainer", "generator"))
    return _Needs(trainer, staged_bytes(layouts), generator)


def _can_share_slots(config: Config, placement: Placement, facts: Sequence[DeviceFacts]) -> bool:
    """Whether weights would go from device to device, with no stop on the host."""
    if config.sync.mode != "staged" or config.sync.transport not in ("auto", "shm"):
        return False
    if config.trainer.offload.params != "none" or (config.lora.rank and config.generator.engine == "vllm"):
        return False
    readers = {index for seat in placement.generator for index in seat.devices}
    return len(placement.devices_by_host) == 1 and all(readers <= set(each.reachable) for each in facts)


def _ranks_by_device(seats: Sequence[Seat]) -> Counter[tuple[int, int]]:
    return Counter((seat.host, index) for seat in seats for index in seat.devices)


def _devices_of(seats: Sequence[Seat], kind: str) -> str:
    devices = sorted(_ranks_by_device(seats))
    hosts = {host for host, _ in devices}
    if hosts != {0}:
        return f"{len(devices)} {kind} devices of {len(hosts)} host{'s' if len(hosts) > 1 else ''}"
    return f"{kind}:" + ",".join(str(index) for _, index in devices)
