"""What GRPO added in `examples/gsm8k_on_a_cpu.py`, with its standard error. Run that first."""

import argparse
import json
import statistics
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from base import judged, print_table, print_verdicts

MEASURES = {"well formed": lambda sample: sample["parts"]["well formed"], "score": itemgetter("reward")}


def by_problem(path: Path, measure: Callable[[dict], float]) -> list[float]:
    """The mean of a measure over each problem's samples, which are not independent."""
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=itemgetter("group"))
    return [statistics.fmean(map(measure, own)) for _, own in groupby(samples, itemgetter("group"))]


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", default=Path("runs/gsm8k-grpo"))
    folder = parser.parse_args().run / "samples"
    first, *_, last = sorted(folder.glob("val-*.jsonl"), key=lambda path: int(path.stem.removeprefix("val-")))
    figures = {}
    for part, measure in MEASURES.items():
        before, after = by_problem(first, measure), by_problem(last, measure)
        gains = [new - old for old, new in zip(before, after, strict=True)]
        figures[part] = [mean_and_error(values) for values in (before, after, gains)]
    rows = [[part, *(f"{mean:.3f} ± {error:.3f}" for mean, error in each)] for part, each in figures.items()]
    print_table(["", "After SFT", "After GRPO", "Gain"], rows)
    gain, error = figures["score"][-1]
    print_verdicts([judged("gain in the score, in standard errors", gain / error, "", at_least=2)])


if __name__ == "__main__":
    main()
