"""What the benchmarks share: one clock for many processes, and a table of results beside their targets."""

import os
import platform
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))  # for the tests' processes and hosts
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", GLOO_SOCKET_IFNAME="lo")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART = Path(__file__).parent.parent / "examples" / "quickstart.yaml"


def span(action) -> float:
    """Seconds from a start that all ranks share until the last has done `action`."""
    start = torch.tensor([time.monotonic() + 0.02], dtype=torch.float64)
    dist.all_reduce(start, dist.ReduceOp.MAX)
    time.sleep(max(0, start.item() - time.monotonic()))
    action()
    end = torch.tensor([time.monotonic()], dtype=torch.float64)
    dist.all_reduce(end, dist.ReduceOp.MAX)
    return (end - start).item()


def medians(actions: dict, rounds: int, warm_up: int = 2) -> dict[str, float]:
    """The actions take turns, so that a slow moment of the machine falls on all of them."""
    spans = [{name: span(action) for name, action in actions.items()} for _ in range(warm_up + rounds)]
    return {name: statistics.median(each[name] for each in spans[warm_up:]) for name in actions}


def print_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    print(f"{cpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}")


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def judged(name: str, value: float, unit: str, *, at_most: float | None = None, at_least: float | None = None):
    met = value <= at_most if at_most is not None else value >= at_least
    target = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}"
    return [name, f"{value:.3g}{unit}", target + unit, "met" if met else "**missed**"]


def print_verdicts(rows: list[list[str]]) -> None:
    print_table(["Measure", "Result", "Target", ""], rows)
