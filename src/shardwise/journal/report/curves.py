"""Which of a run's metrics are drawn, and under which titles."""

from collections.abc import Mapping

from shardwise.journal.folder import Line
from shardwise.journal.progress import PHASES
from shardwise.journal.report import charts
from shardwise.journal.report.overview import Overview

_GIB = 2**30
_SINGLE_CURVES = {
    "The critic's loss": "critic/loss",
    "Groups with equal rewards": "groups/flat",
    "Replies cut off": "length/truncated",
    "Response length": "length/mean",
    "KL to the reference": "kl",
    "KL to the reference, in the reward": "kl_reward",
    "Entropy": "entropy",
    "Gradient norm": "grad_norm",
    "Log-probability gap": "logprob_gap",
}


def of_several(runs: Mapping[str, Overview]) -> list[charts.Chart]:
    """Each has a curve for each run, under its name."""

    def chart(title: str, key: str) -> charts.Chart | None:
        lines = {name: run.validation if key.startswith("val/") else run.metrics for name, run in runs.items()}
        return charts.lines(title, {name: _curve(each, key) for name, each in lines.items()})

    keys = {"Reward": "reward/mean", "Validation reward": "val/reward/mean", "Loss": "loss"}
    keys |= {
        "Validation loss": "val/loss",
        "KL to the teacher": "teacher/kl",
        **_SINGLE_CURVES,
        "Seconds a step": "time/step",
    }
    return [each for title, key in keys.items() if (each := chart(title, key))]


def of_one(run: Overview) -> list[charts.Chart]:
    metrics, validation = run.metrics, run.validation

    def curve(key: str) -> charts.Points:
        return _curve(metrics, key)

    def with_validation(key: str) -> dict[str, charts.Points]:
        return {"training": curve(key), "validation": _curve(validation, f"val/{key}")}

    rewards, turns = with_validation("reward/mean"), with_validation("turns/mean")
    passes = {name: points for name, points in _curves_under(validation, "val/").items() if "/pass@" in name}
    one_turn = all(value == 1 for points in turns.values() for _, value in points)
    found = [
        charts.lines("Reward", rewards),
        None if rewards["training"] else charts.lines("Loss", with_validation("loss")),
        charts.lines("Parts of the reward", _curves_under(metrics, "reward/parts/")),
        charts.lines("Reward of each source", _rewards_by_source(metrics)),
        charts.lines("Validation", passes),
        None if one_turn else charts.lines("Turns an episode", turns),
        charts.lines("Forks an episode", _unless_all_zero({"": curve("forks/mean")})),
        charts.lines("Tool use an episode", _tool_use(metrics)),
        charts.lines("How episodes ended", _unless_all_zero(_curves_under(metrics, "ended/"))),
        charts.lines("KL to the teacher", with_validation("teacher/kl")),
        *(charts.lines(title, {"": curve(key)}) for title, key in _SINGLE_CURVES.items()),
        charts.lines("Peak host memory, GiB", _memory(metrics, "host")),
        charts.lines("Peak device memory, GiB", _memory(metrics, "device")),
        charts.stacked("Timeline of phases, seconds", {phase: curve(f"time/{phase}") for phase in PHASES}),
    ]
    return [chart for chart in found if chart]


def _curve(lines: list[Line], key: str, unit: float = 1) -> charts.Points:
    return [(line["step"], line[key] / unit) for line in lines if line.get(key) is not None]


def _curves_under(lines: list[Line], prefix: str) -> dict[str, charts.Points]:
    keys = dict.fromkeys(key for line in lines for key in line if key.startswith(prefix))
    return {key.removeprefix(prefix): _curve(lines, key) for key in keys}


def _rewards_by_source(metrics: list[Line]) -> dict[str, charts.Points]:
    curves = _curves_under(metrics, "sources/")
    return {key.removesuffix("/reward/mean"): points for key, points in curves.items() if key.endswith("/reward/mean")}


def _tool_use(metrics: list[Line]) -> dict[str, charts.Points]:
    """That there are no errors is worth seeing, once there are calls."""
    curves = _curves_under(metrics, "tools/")
    return curves if any(_unless_all_zero(curves).values()) else {}


def _memory(metrics: list[Line], place: str) -> dict[str, charts.Points]:
    return _unless_all_zero({phase: _curve(metrics, f"memory/{phase}/{place}", _GIB) for phase in PHASES})


def _unless_all_zero(curves: dict[str, charts.Points]) -> dict[str, charts.Points]:
    return {name: points if any(value for _, value in points) else [] for name, points in curves.items()}
