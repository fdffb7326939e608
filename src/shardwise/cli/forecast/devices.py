"""What each device would hold, where trainer and generator may share them."""

from typing import NamedTuple

from shardwise.config.sections import Config
from shardwise.rl.generator.settings import BUILTIN_BATCH
from shardwise.run.footprint.layouts import Layouts
from shardwise.run.footprint.memory import PHASES, Arrangement, Need, forecast_memory, samples_a_replica, total_bytes

SIDES = ("trainer", "generator")


class Occupancy(NamedTuple):
    items: list[Need]
    colocated: bool

    def totals(self, place: str) -> list[int]:
        """For each phase, and for each side if they have devices of their own."""
        by_phase = [[total_bytes(self.items, side, phase, place) for side in SIDES] for phase in PHASES]
        return list(map(sum, by_phase)) if self.colocated else [each for sides in by_phase for each in sides]


def occupancy_of(layouts: Layouts, longest: int) -> Occupancy:
    """The least that the run needs: where a key leaves the choice to it, it takes more only if there is room."""
    config = layouts.config
    parks = bool(config.launch.colocate) and config.launch.park is not False
    arrangement = Arrangement(parks, "device" if config.sync.slots == "device" else "host")
    return Occupancy(forecast_memory(layouts, arrangement, decoded_rows(config), longest), bool(config.launch.colocate))


def decoded_rows(config: Config) -> int:
    return min(config.generator.batch or BUILTIN_BATCH, samples_a_replica(config))


def device_count(config: Config) -> int:
    counts = config.trainer.ranks, config.generator.replicas * config.generator.tp
    return max(counts) if config.launch.colocate else sum(counts)
