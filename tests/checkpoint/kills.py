"""Kill the ranks of a save at a random moment, and see what is left. Also run by `benchmarks/kills.py`."""

import itertools
import os
import random
import shutil
import time
from collections import Counter

import torch
import torch.distributed as dist

from shardwise import restore, save
from shardwise.journal.checkpoints import in_store, on_disk
from shardwise.weights.checkpoint.places import Url
from shardwise.weights.store import Store
from tests.support import states
from tests.support.processes import on_all, ranks

SHAPES = {"large": (1500, 1000), "small": (7, 3)}
IN_PARTS = {"large": (8500, 1000), "small": (7, 3)}  # each rank's half takes a multipart upload


def save_step(folder, home, shapes, step, in_place):
    state = states.make("rows", dist.get_rank(), 2, shapes=shapes)
    for shards in state.values():
        shards[0].tensor.fill_(step)
    started = time.monotonic()
    save(f"{home}/step-{0 if in_place else step}", state=state, extra={"step": step})
    (folder / f"returned-{step}").touch()
    return time.monotonic() - started


def save_forever(folder, home, shapes, in_place):
    for step in itertools.count(2):
        save_step(folder, home, shapes, step, in_place)


def set_environment(environment):
    os.environ.update(environment)


def kill_once(folder, url, shapes, in_place, rng):
    """What the kill left of the save under way. The checkpoints go to `url`, or without one to `folder`."""
    with ranks(2) as processes:
        on_all(processes, set_environment, {name: value for name, value in os.environ.items() if "AWS_" in name})
        seconds = max(on_all(processes, save_step, folder, url or folder, shapes, 1, in_place))
        for process in processes:
            process.start(save_forever, folder, url or folder, shapes, in_place)
        time.sleep(rng.uniform(0.1, 3) * seconds)
        rng.shuffle(processes)

    returned = max(int(path.name.partition("-")[2]) for path in folder.glob("returned-*"))
    if url:
        time.sleep(0.1)  # the server may still be carrying out the last request
    steps = []
    for path in (in_store(Url.open(url)) if url else on_disk(folder)).values():
        state = {name: torch.zeros(shape) for name, shape in shapes.items()}
        steps.append(restore(str(path), state=state)["step"])
        assert all((tensor == steps[-1]).all() for tensor in state.values()), f"{path} mixes steps"
    assert max(steps) >= returned, "a checkpoint was lost"
    has_rest = len(Url.open(url).objects()) > 3 * len(steps) if url else any(folder.rglob("*.partial/*"))
    return "part of a save" if has_rest else "no part of a save"


def kill_many(root, count, url=None):
    rng, left = random.Random(0), Counter()
    for index in range(count):
        (folder := root / str(index)).mkdir()
        shapes = IN_PARTS if url and index % 4 >= 2 else SHAPES
        left[kill_once(folder, url and f"{url}/{index}", shapes, in_place=index % 2 == 1, rng=rng)] += 1
        shutil.rmtree(folder)
        if url:
            Store(url).delete_folder(str(index))
        if (index + 1) % 20 == 0:
            print(f"{index + 1} kills so far", flush=True)
    return left
