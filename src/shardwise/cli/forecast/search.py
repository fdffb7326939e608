"""Find settings under which a run fits, starting from those under which it does not.

It makes one change at a time, and takes the cheapest kind that helps: dividing the work otherwise, then offloading,
then more devices. At the end it takes back every change that later ones have made needless.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardwise.cli.forecast.devices import Occupancy, decoded_rows, device_count, occupancy_of
from shardwise.config import checks, schema
from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.run.footprint.layouts import Layouts, Outlines

_MOST_OF_A_DEVICE = 0.9  # the rest is for its runtime, the allocator and the error of the estimate
_HOST_BYTES_A_DEVICE_BYTE = 3  # as on a usual node, with 2 TB beside eight devices of 80 GB
_WORTHWHILE = 0.05  # of the excess: what a change must remove to be taken before those of a costlier kind
_MOST_CHANGES = 48
_MOST_TRAINER_TP = 8  # which should stay within a host
_FEWEST_ROWS = 8
_OFFLOADS = ("reference", "teacher", "reward_model", "optimizer", "activations", "params")

_Move = Callable[[Config], dict[str, Any]]
"""Gives the keys that it would change; none if it does not apply."""


class Remedy(NamedTuple):
    settings: dict[str, Any]  # that differ from the given ones
    devices: int
    peak_device_bytes: int


def find_remedy(outlines: Outlines, given: Config, longest: int, device_memory: int) -> Remedy | None:
    search = _Search(outlines, longest, device_memory)
    with _without_warnings():
        moves = search.moves_that_fit(given)
        if moves is None:
            return None
        config = reduce(_after, search.without_needless(given, moves), given)
    before = schema.flatten(given)
    changed = {key: value for key, value in schema.flatten(config).items() if value != before[key]}
    return Remedy(changed, device_count(config), max(search.occupancy(config).totals("device")))


class _Search:
    def __init__(self, outlines: Outlines, longest: int, device_memory: int) -> None:
        self._outlines, self._longest = outlines, longest
        self._limits = {"device": _MOST_OF_A_DEVICE * device_memory, "host": _HOST_BYTES_A_DEVICE_BYTE * device_memory}
        dividing: list[_Move] = [
            *(partial(_set, key, True) for key in ("launch.park", "trainer.gradient_checkpointing")),
            _fewer_trainer_replicas,
            *(partial(_doubled, f"trainer.{way}") for way in ("ep", "cp", "pp", "tp")),
            self._shorter_rows,
            partial(_wider_replicas, keep_devices=True),
            _fewer_decoded_rows,
        ]
        offloading: list[_Move] = [partial(_offloaded, f"trainer.offload.{what}") for what in _OFFLOADS]
        growing: list[_Move] = [partial(_doubled, "trainer.ranks"), partial(_wider_replicas, keep_devices=False)]
        self._kinds = dividing, offloading, growing

    def moves_that_fit(self, config: Config) -> list[_Move] | None:
        moves: list[_Move] = []
        while excess := self._excess(config):
            move = self._best_move(config, excess)
            if move is None or len(moves) == _MOST_CHANGES:
                return None
            config = _after(config, move)
            moves.append(move)
        return moves

    def without_needless(self, given: Config, moves: list[_Move]) -> list[_Move]:
        """The costliest kinds go first."""
        for kind in reversed(self._kinds):
            for at in reversed(range(len(moves))):
                fewer = moves[:at] + moves[at + 1 :]
                if moves[at] in kind and not self._excess(reduce(_after, fewer, given)):
                    moves = fewer
        return moves

    def occupancy(self, config: Config) -> Occupancy:
        return occupancy_of(Layouts(self._outlines, config), self._longest)

    def _best_move(self, config: Config, excess: float) -> _Move | None:
        best, least = None, excess
        for kind in self._kinds:
            for move in kind:
                if move(config) and (left := self._excess(_after(config, move))) < least:
                    best, least = move, left
            if least <= (1 - _WORTHWHILE) * excess:
                break
        return best

    def _excess(self, config: Config) -> float:
        """The bytes by which it misses, over all phases. Infinite if it could not run at all."""
        heads = getattr(self._outlines.policy.text, "num_attention_heads", None) or 1
        trainer, tp = config.trainer, config.generator.tp
        if heads % tp or tp > (config.launch.accelerators or tp) or trainer.cp * trainer.tp > heads:
            return float("inf")
        try:
            checks.check_settings(config)
            occupancy = self.occupancy(config)
        except InputError:
            return float("inf")
        return sum(max(0, total - limit) for place, limit in self._limits.items() for total in occupancy.totals(place))

    def _shorter_rows(self, config: Config) -> dict[str, Any]:
        tokens = max(self._longest, config.trainer.most_tokens // 2)
        return {"trainer.micro_batch_tokens": tokens} if tokens < config.trainer.most_tokens else {}


def _set(key: str, value: object, config: Config) -> dict[str, Any]:
    return {} if attrgetter(key)(config) in (value, None) else {key: value}


def _offloaded(key: str, config: Config) -> dict[str, Any]:
    return {key: "host"} if attrgetter(key)(config) == "none" else {}


def _doubled(key: str, config: Config) -> dict[str, Any]:
    value = 2 * attrgetter(key)(config)
    return {} if key == "trainer.tp" and value > _MOST_TRAINER_TP else {key: value}


def _fewer_trainer_replicas(config: Config) -> dict[str, Any]:
    replicas = config.trainer.replicas
    return {"trainer.replicas": 1 if replicas % 2 else replicas // 2} if replicas > 1 else {}


def _wider_replicas(config: Config, *, keep_devices: bool) -> dict[str, Any]:
    """Only vLLM splits a replica. With `keep_devices` there are fewer of them, unless shared devices are idle."""
    changes = {"generator.engine": "vllm", "generator.tp": 2 * config.generator.tp}
    if not keep_devices or device_count(_changed(config, changes)) == device_count(config):
        return changes
    return changes | {"generator.replicas": config.generator.replicas // 2} if config.generator.replicas > 1 else {}


def _fewer_decoded_rows(config: Config) -> dict[str, Any]:
    rows = decoded_rows(config) // 2
    return {"generator.batch": rows} if rows >= _FEWEST_ROWS else {}


def _after(config: Config, move: _Move) -> Config:
    return _changed(config, move(config))


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    for key, value in changes.items():
        config = _with(config, key.split("."), value)
    return config


def _with(section: Any, path: Sequence[str], value: object) -> Any:
    inner = _with(getattr(section, path[0]), path[1:], value) if len(path) > 1 else value
    return replace(section, **{path[0]: inner})


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Those about the config were given when it was read, and every trial would repeat them."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
