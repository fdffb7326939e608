"""Which accelerator, and how many threads, each worker gets."""

import logging
import os
from typing import NamedTuple

import psutil

from shardwise.errors import InputError

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    trainer: list[int]
    generator: list[int]


def place(ranks: int, replicas: int, accelerators: int, colocate: bool | None) -> Placement:
    if not accelerators:
        return Placement([0] * ranks, [0] * replicas)
    if colocate is None and (colocate := ranks + replicas > accelerators):
        log.info("trainer and generator share accelerators, as there are only %d", accelerators)
    needed = max(ranks, replicas) if colocate else ranks + replicas
    if needed > accelerators:
        raise InputError(
            f"trainer.ranks and generator.replicas need {needed} accelerators, but there are {accelerators}"
        )
    first = 0 if colocate else ranks
    return Placement(list(range(ranks)), list(range(first, first + replicas)))


def threads_for(processes: int) -> dict[str, str]:
    """Trainer and generator take turns, so each side may use every core."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    return {"OMP_NUM_THREADS": str(max(1, cores // processes))}
