"""The quick start on many seeds: its held-out reward before and after. Each run has one core."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from base import judged, print_machine, print_table, print_verdicts
from signals import OURS, run

SEEDS = (8191, 0, 1, 2, 3, 4, 5, 6, 7, 8)


def held_out_rewards(settings: list[str], seed: int) -> tuple[float, float]:
    """Before the first step, and after the last."""
    first, *_, last = run(OURS, "quickstart", *settings, f"run.seed={seed}").validation
    return first["val/reward/mean"], last["val/reward/mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="such as model.dtype=bfloat16")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args()
    print_machine()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the runs
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        rewards = list(pool.map(partial(held_out_rewards, options.settings), options.seeds))
    rows = [[str(seed), *(f"{each:.2f}" for each in pair)] for seed, pair in zip(options.seeds, rewards, strict=True)]
    print_table(["Seed", "Before", "After"], rows)
    print_verdicts([judged("lowest held-out reward", min(after for _, after in rewards), "", at_least=0.9)])


if __name__ == "__main__":
    main()
