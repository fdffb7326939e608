"""Choose the report's curves and samples, and fill its template."""

import functools

import jinja2

from shardwise.base.text import printable
from shardwise.journal.folder import HIGHLIGHTS, METRICS, VALIDATION, Line, RunFolder
from shardwise.journal.progress import PHASES
from shardwise.journal.report import charts

_GIB = 2**30
_MOST_STEPS_SHOWN, _MOST_STEPS_OF_EPISODES = 2000, 300


def write_report(folder: RunFolder) -> None:
    metrics = folder.lines(METRICS)
    steps = [line for line in reversed(folder.lines(HIGHLIGHTS)) if "best" in line]
    has_episodes = any("messages" in line["best"] or "messages" in line["worst"] for line in steps)
    shown = steps[: _MOST_STEPS_OF_EPISODES if has_episodes else _MOST_STEPS_SHOWN]
    page = _template().render(
        title=folder.path.name,
        last_step=metrics[-1]["step"] if metrics else None,
        minutes=sum(line.get("time/step", 0) for line in metrics) / 60,
        charts=_charts(metrics, folder.lines(VALIDATION)),
        steps=shown,
        has_earlier_steps=len(steps) > len(shown),
    )
    folder.write("report.html", page)


@functools.cache
def _template() -> jinja2.Template:
    """Every value that it prints is escaped, and has its control characters written out."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja")


def _charts(metrics: list[Line], validation: list[Line]) -> list[charts.Chart]:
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
        charts.lines("Validation", passes),
        None if one_turn else charts.lines("Turns an episode", turns),
        charts.lines("Forks an episode", _unless_all_zero({"": curve("forks/mean")})),
        charts.lines("Tool use an episode", _tool_use(metrics)),
        charts.lines("How episodes ended", _unless_all_zero(_curves_under(metrics, "ended/"))),
        charts.lines("KL to the reference", {"in the loss": curve("kl"), "in the reward": curve("kl_reward")}),
        charts.lines("KL to the teacher", with_validation("teacher/kl")),
        charts.lines("The critic's loss", {"": curve("critic/loss")}),
        charts.lines("Entropy", {"": curve("entropy")}),
        charts.lines("Response length", {"": curve("length/mean")}),
        charts.lines("Gradient norm", {"": curve("grad_norm")}),
        charts.lines("Log-probability gap", {"": curve("logprob_gap")}),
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


def _tool_use(metrics: list[Line]) -> dict[str, charts.Points]:
    """That there are no errors is worth seeing, once there are calls."""
    curves = _curves_under(metrics, "tools/")
    return curves if any(_unless_all_zero(curves).values()) else {}


def _memory(metrics: list[Line], place: str) -> dict[str, charts.Points]:
    return _unless_all_zero({phase: _curve(metrics, f"memory/{phase}/{place}", _GIB) for phase in PHASES})


def _unless_all_zero(curves: dict[str, charts.Points]) -> dict[str, charts.Points]:
    return {name: points if any(value for _, value in points) else [] for name, points in curves.items()}
