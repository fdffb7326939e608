"""The examples of distillation and PPO on three seeds, and a step of distillation beside TRL's.

Each part takes some minutes on two cores, so they are run one at a time.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from base import judged, print_machine, print_table, print_verdicts

EXAMPLES = Path(__file__).parent.parent / "examples"
OURS = ["-m", "shardwise", "train"]
TRL = Path(__file__).with_name("signals_trl.py")
SAMPLES, TIMED_STEPS = 24, 3
TRL_MICRO_BATCHES = (8, 24)


class Curve(NamedTuple):
    training: str  # a key of metrics.jsonl; validation's has `val/` before it
    title: str


CURVES = {
    "distil": Curve("teacher/kl", "KL to the teacher, a token"),
    "ppo": Curve("reward/mean", "reward"),
}


class Lines(NamedTuple):
    metrics: list[dict]
    validation: list[dict]


def run(program: list, example: str, *settings: str) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *program, EXAMPLES / f"{example}.yaml", f"run.dir={folder}", *settings]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        files = [Path(folder, name) for name in ("metrics.jsonl", "validation.jsonl")]
        return Lines(*(list(map(json.loads, each.read_text().splitlines())) if each.exists() else [] for each in files))


def learn(example: str, seeds: int, charts: Path | None, settings: list[str]) -> list[list[str]]:
    """Verdicts on the worst seed."""
    runs = [run(OURS, example, f"run.seed={seed}", *settings) for seed in range(seeds)]
    key = f"val/{CURVES[example].training}"
    ends = [(each.validation[0][key], each.validation[-1][key]) for each in runs]
    seconds = [sum(line["time/step"] - line.get("time/validate", 0) for line in each.metrics) for each in runs]
    rows = [[str(seed), *(f"{each:.3f}" for each in ends[seed]), f"{seconds[seed]:.0f}"] for seed in range(seeds)]
    print_table([f"{example}, seed", f"{key} at the start", "at the end", "seconds of training"], rows)
    if charts:
        draw(runs, CURVES[example], charts / f"{example}.svg")
    if example == "ppo":
        return [judged("PPO's held-out reward", min(last for _, last in ends), "", at_least=0.85)]
    fall = min(1 - last / first for first, last in ends)
    return [judged("fall of the held-out KL to the teacher", 100 * fall, "%", at_least=100 / 3)]


def draw(runs: list[Lines], curve: Curve, path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((6, 2.8), layout="constrained")
    axis = figure.subplots()
    for seed, lines in enumerate(runs):
        # A step's samples come from the weights before it.
        points = [(line["step"] - 1, line[curve.training]) for line in lines.metrics]
        axis.plot(*zip(*points, strict=True), color=f"C{seed}", linewidth=1, label=f"seed {seed}")
        points = [(line["step"], line[f"val/{curve.training}"]) for line in lines.validation]
        axis.plot(*zip(*points, strict=True), "o", color=f"C{seed}")
    axis.set(xlabel="steps (lines: training samples; dots: held-out prompts)", ylabel=curve.title, ylim=(0, None))
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.legend()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardwise"}):
        figure.savefig(path, metadata={"Date": None})


def race(settings: list[str]) -> list[list[str]]:
    """TRL's trainer has no groups, and reads every sample's prompt. Ours is timed with the example's, and without."""

    def rate(program: list, *more: str) -> float:
        lines = run(program, "distil", f"run.steps={TIMED_STEPS + 1}", "data.val=null", *more, *settings).metrics
        return SAMPLES / statistics.fmean(line["time/step"] for line in lines[1:])  # the first step warms up

    singly = f"rollout.prompts={SAMPLES}", "rollout.n=1"
    ours = {"8 prompts x 3": rate(OURS, "rollout.prompts=8", "rollout.n=3"), "24 prompts x 1": rate(OURS, *singly)}
    theirs = {f"micro-batches of {size}": rate([TRL, str(size)], *singly) for size in TRL_MICRO_BATCHES}
    rows = [
        [f"{program}, {name}", f"{each:.2f}"]
        for program, rates in (("shardwise", ours), ("TRL", theirs))
        for name, each in rates.items()
    ]
    print_table(["Distillation", "Samples a second"], rows)
    best = max(theirs.values())
    return [judged(f"{name}, faster than TRL", each / best, "x", at_least=2) for name, each in ours.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", *CURVES])
    parser.add_argument("settings", nargs="*", help="key=value, for every run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--charts", type=Path, help="write distil.svg or ppo.svg into this folder")
    options = parser.parse_intermixed_args()
    print_machine()
    if options.part == "speed":
        print_verdicts(race(options.settings))
    else:
        print_verdicts(learn(options.part, options.seeds, options.charts, options.settings))


if __name__ == "__main__":
    main()
