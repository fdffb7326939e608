"""300 steps of a tiny model, with a random worker killed at 30 random moments, beside an undisturbed run."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from base import judged, print_machine, print_verdicts

from tests.support import models
from tests.support.runs import Runs
from tests.sync.support import until

STEPS, KILLS = 300, 30
WORKERS = ("trainer rank 0", "trainer rank 1", "generator 0", "generator 1")
SETTINGS = [f"run.steps={STEPS}", "trainer.ranks=2", "generator.replicas=2", "checkpoint.every=5", "optim.lr=2e-4"]


def holdings(driver: psutil.Process) -> dict[str, int]:
    processes = [driver, *driver.children(recursive=True)]
    segments = {
        line.split()[4]
        for each in processes
        for line in Path(f"/proc/{each.pid}/maps").read_text().splitlines()
        if "memfd:" in line or "/dev/shm" in line
    }
    return {
        "memory": sum(each.memory_full_info().pss for each in processes),
        "file descriptors": sum(each.num_fds() for each in processes),
        "shared memory segments": len(segments),
        "threads": sum(each.num_threads() for each in processes),
    }


def disturbed(runs: Runs) -> tuple[Counter, list[dict[str, int]]]:
    rng, victims, seen = random.Random(0), Counter(), []
    with runs.start(runs.arguments("disturbed", *SETTINGS, f"launch.restarts={KILLS}")) as driver:
        for step in sorted(rng.sample(range(5, STEPS - 5, 5), KILLS)):
            until(lambda step=step: len(runs.lines("disturbed")) >= step, 120)
            seen.append(holdings(psutil.Process(driver.pid)))
            time.sleep(rng.uniform(0, 0.15))
            os.kill(runs.pid_of(victim := rng.choice(WORKERS)), signal.SIGKILL)
            victims[victim] += 1
        outcome = driver.result()
    assert (outcome.code, outcome.err.count("was killed by SIGKILL;")) == (0, KILLS), outcome.err
    return victims, seen


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        models.save_tiny("llama", Path(folder, "model"))
        runs = Runs(Path(folder), Path(folder, "model"))
        runs.train("undisturbed", *SETTINGS)
        victims, seen = disturbed(runs)
        torch.testing.assert_close(runs.tensors("disturbed"), runs.tensors("undisturbed"), rtol=0, atol=0)
        assert runs.results("disturbed") == runs.results("undisturbed")
    print(f"weights, moments and metrics are bit-equal after these kills: {dict(victims)}")
    first, last = ({name: max(each[name] for each in part) for name in seen[0]} for part in (seen[:10], seen[-10:]))
    rows = [judged(f"{name}: last third, of the first", last[name] / first[name], "", at_most=1.05) for name in first]
    print_verdicts(rows)


if __name__ == "__main__":
    main()
