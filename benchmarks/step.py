"""A training step beside TRL's `GRPOTrainer`: the same model, prompts, group size, dtype and cores."""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import psutil
from base import QUICKSTART, judged, print_machine, print_table, print_verdicts
from step_products import Products

PROGRAMS = {"shardwise": ["-m", "shardwise", "train"], "TRL": [Path(__file__).with_name("step_trl.py")]}
COMMON = ("data.val=null", "sync.mode=direct")
LEAN = ("trainer.offload.optimizer=disk",)
QUICK = ("run.steps=10", "optim.schedule=constant")
SEEDS, GOAL, WINDOW, EARLY = (0, 1, 2), 0.8, 3, 4
# Our trainer has glibc keep what it frees, and take huge pages. So TRL gets those too where it is timed.
GLIBC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
FOR_SPEED = {"shardwise": {}, "TRL": GLIBC}
FILLER = "The shop on the corner opens at nine, and sells bread, apples, milk, tea, string and paper. "


def run(
    program: str, *settings: str, config: Path = QUICKSTART, watch_memory: bool = False, environment: dict | None = None
) -> tuple[list[dict], int]:
    """Its steps' metrics, and the peak of all its processes together, a shared page counted once."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *PROGRAMS[program], config, *COMMON, f"run.dir={folder}", *settings]
        variables = os.environ | ({} if watch_memory else FOR_SPEED[program]) | (environment or {})
        with psutil.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT) as process:
            peak = 0
            while watch_memory and process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(True))))
                time.sleep(0.05)
        output.seek(0)
        assert process.returncode == 0, output.read()
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()], peak


def write_long_prompts(path: Path) -> None:
    """About 256 tokens with the template. Each starts differently, so only a group shares its prompt."""
    rng, sums = random.Random(0), (QUICKSTART.parent / "sums" / "train.jsonl").read_text().splitlines()
    with path.open("w") as file:
        for row in map(json.loads, sums):
            notes = " ".join(rng.choices(FILLER.split(), k=170))
            file.write(json.dumps({**row, "prompt": f"Notes: {notes}\n\n{row['prompt']}"}) + "\n")


def total(runs: list[list[dict]], key: str = "time/step") -> float:
    return sum(line[key] for lines in runs for line in lines)


def curve(runs: list[list[dict]]) -> tuple[list[float], list[float]]:
    """Seconds and reward after each step, as means over the seeds."""
    steps = list(zip(*runs, strict=True))
    seconds = accumulate(statistics.fmean(line["time/step"] for line in step) for step in steps)
    return list(seconds), [statistics.fmean(line["reward/mean"] for line in step) for step in steps]


def seconds_to_goal(runs: list[list[dict]]) -> float:
    seconds, rewards = curve(runs)
    reached = (at for at in range(WINDOW, len(rewards) + 1) if statistics.fmean(rewards[at - WINDOW : at]) >= GOAL)
    return next((seconds[at - 1] for at in reached), float("nan"))


def print_shares(steps: list[dict]) -> None:
    """The mean seconds of each phase of these steps, beside those of its matrix products."""
    products = Products()
    alone = {"generate": products.generating, "score": lambda _: 0, "train": products.training, "sync": lambda _: 0}
    rows = [
        [phase, f"{total([steps], f'time/{phase}') / len(steps):.2f}", f"{statistics.fmean(map(seconds, steps)):.2f}"]
        for phase, seconds in alone.items()
    ]
    print_table(["Phase", "Seconds", "Its matrix products alone"], rows)


def draw(results: dict, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axis = figure.subplots()
    for (program, runs), colour in zip(results.items(), ("#1f6feb", "#d1770b"), strict=True):
        for lines in runs:
            axis.plot(*curve([lines]), color=colour, alpha=0.25, linewidth=1)
        axis.plot(*curve(runs), color=colour, label=program, linewidth=2)
    axis.set(xlabel="seconds of training", ylabel="mean reward of a step", xlim=(0, None))
    axis.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", help="write an SVG here")
    options = parser.parse_args()
    print_machine()
    quick = {program: [] for program in PROGRAMS}
    for seed in SEEDS:
        for program, runs in quick.items():
            runs.append(run(program, *QUICK, f"run.seed={seed}")[0])
    with tempfile.TemporaryDirectory() as folder:
        write_long_prompts(prompts := Path(folder, "long.jsonl"))
        long = {each: [run(each, f"data.train={prompts}", "rollout.n=8", "run.steps=3")[0]] for each in PROGRAMS}
    peaks = {program: run(program, "run.steps=4", watch_memory=True)[1] for program in PROGRAMS}

    offloaded = run("shardwise", "run.steps=4", *LEAN, watch_memory=True)[1]

    early = {program: [lines[:EARLY] for lines in runs] for program, runs in quick.items()}
    rows = [
        [f"{name}, samples a second", *(f"{size * sum(map(len, runs)) / total(runs):.2f}" for runs in each.values())]
        for name, each, size in (
            ("quick start", quick, 24),
            ("its first 4 steps", early, 24),
            ("long prompts", long, 32),
        )
    ]
    rows.append([f"seconds to a reward of {GOAL}", *(f"{seconds_to_goal(runs):.0f}" for runs in quick.values())])
    rows.append(["peak memory of all processes, MiB", *(f"{peak / 2**20:.0f}" for peak in peaks.values())])
    rows.append(["the same, with AdamW's moments on disk", f"{offloaded / 2**20:.0f}", ""])
    print_table(["", *PROGRAMS], rows)
    print_shares([line for lines in early["shardwise"] for line in lines])
    ours, theirs = quick.values()
    print_verdicts(
        [
            judged("quick start, faster than TRL", total(theirs) / total(ours), "x", at_least=3),
            judged("its first 4 steps, faster", total(early["TRL"]) / total(early["shardwise"]), "x", at_least=4),
            judged("long prompts, faster than TRL", total(long["TRL"]) / total(long["shardwise"]), "x", at_least=10),
            judged("time to the reward, of TRL's", seconds_to_goal(ours) / seconds_to_goal(theirs), "", at_most=0.5),
            judged("sync, of the step", 100 * total(ours, "time/sync") / total(ours), "%", at_most=2),
            judged("peak memory, of TRL's", peaks["shardwise"] / peaks["TRL"], "", at_most=1),
        ]
    )
    if options.chart:
        draw(quick, options.chart)


if __name__ == "__main__":
    main()
