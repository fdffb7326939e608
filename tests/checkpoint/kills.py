"""Kill the ranks of a save at a random moment, and see what is left. Also run by `benchmarks/kills.py`."""

import itertools
import random
import shutil
import time
from collections import Counter

import torch
import torch.distributed as dist

from shardwise import restore, save
from shardwise.journal.checkpoints import on_disk
from tests.support import states
from tests.support.processes import on_all, ranks

SHAPES = {"large": (1500, 1000), "small": (7, 3)}


def path_of(folder, step, in_place):
    return folder / f"step-{0 if in_place else step}"


def save_step(folder, step, in_place):
    state = states.make("rows", dist.get_rank(), 2, shapes=SHAPES)
    for shards in state.values():
        shards[0].tensor.fill_(step)
    started = time.monotonic()
    save(path_of(folder, step, in_place), state=state, extra={"step": step})
    (folder / f"returned-{step}").touch()
    return time.monotonic() - started


def save_forever(folder, first, in_place):
    for step in itertools.count(first):
        save_step(folder, step, in_place)


def kill_once(folder, in_place, rng):
    """What the kill left of the save under way."""
    with ranks(2) as processes:
        seconds = max(on_all(processes, save_step, folder, 1, in_place))
        for process in processes:
            process.start(save_forever, folder, 2, in_place)
        time.sleep(rng.uniform(0.1, 3) * seconds)
        rng.shuffle(processes)

    returned = max(int(path.name.partition("-")[2]) for path in folder.glob("returned-*"))
    steps = []
    for path in on_disk(folder).values():
        state = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
        steps.append(restore(path, state=state)["step"])
        assert all((tensor == steps[-1]).all() for tensor in state.values()), f"{path} mixes steps"
    assert max(steps) >= returned, "a checkpoint was lost"
    return "part of a save" if any(folder.rglob("*.partial/*")) else "no part of a save"


def kill_many(root, count):
    rng, left = random.Random(0), Counter()
    for index in range(count):
        (folder := root / str(index)).mkdir()
        left[kill_once(folder, in_place=index % 2 == 1, rng=rng)] += 1
        shutil.rmtree(folder)
    return left
