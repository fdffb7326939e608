"""A step of the quick start alone and beside two busy processes, with the workers' own spin count and OpenMP's."""

import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

from base import judged, print_machine, print_table, print_verdicts
from step import run

ROUNDS = 3
OPENMPS_OWN = {"GOMP_SPINCOUNT": "300000"}
CASES = {"alone": (0, {}), "alone, with OpenMP's spin count": (0, OPENMPS_OWN), "beside two busy processes": (2, {})}


def step_seconds(busy: int, environment: dict[str, str]) -> float:
    """The mean of three steps, after the one that warms up."""
    with ExitStack() as stack:
        for _ in range(busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        lines, _ = run("shardwise", "run.steps=4", "optim.schedule=constant", environment=environment)
    return statistics.fmean(line["time/step"] for line in lines[1:])


def main() -> None:
    print_machine()
    seconds = defaultdict(list)
    for name, case in [*CASES.items()] * ROUNDS:
        seconds[name].append(step_seconds(*case))
    rows = [[name, ", ".join(f"{each:.2f}" for each in rounds)] for name, rounds in seconds.items()]
    print_table(["A step", "Seconds"], rows)
    alone, spinning, busy = map(statistics.median, seconds.values())
    print_verdicts(
        [
            judged("beside two busy processes, of a step alone", busy / alone, "x", at_most=3),
            judged("alone, of a step with OpenMP's spin count", alone / spinning, "x", at_most=1.05),
        ]
    )


if __name__ == "__main__":
    main()
