"""The page of one run, and that of several side by side."""

from collections.abc import Mapping

from shardwise.journal.folder import HIGHLIGHTS, FolderReader, Line, RunFolder
from shardwise.journal.report import curves, excerpts, markup
from shardwise.journal.report.overview import Overview

_MOST_STEPS_SHOWN, _MOST_STEPS_OF_EPISODES = 2000, 300
_VALIDATION_SAMPLES_READ = 64


def write_report(folder: RunFolder) -> None:
    folder.write("report.html", page_of(folder))


def page_of(folder: FolderReader) -> str:
    run = Overview(folder)
    steps = [line for line in reversed(folder.lines(HIGHLIGHTS)) if "best" in line]
    has_episodes = any("messages" in line["best"] or "messages" in line["worst"] for line in steps)
    shown = steps[: _MOST_STEPS_OF_EPISODES if has_episodes else _MOST_STEPS_SHOWN]
    validated = [line["step"] for line in run.validation]
    return markup.render(
        "page",
        title=folder.path.name,
        run=run,
        charts=curves.of_one(run),
        validated=validated,
        pairs=_before_and_after(folder, validated),
        steps=shown,
        has_earlier_steps=len(steps) > len(shown),
    )


def comparison_of(folders: Mapping[str, FolderReader]) -> str:
    """`folders` are by the names to show."""
    runs = {name: Overview(folder) for name, folder in folders.items()}
    facts = [run.facts() for run in runs.values()]
    chosen = {key for run in runs.values() for key in run.chosen_settings()} - {"run.dir"}
    settings = {key: [run.setting(key) for run in runs.values()] for key in sorted(chosen)}
    return markup.render(
        "comparison",
        title=f"{len(runs)} runs",
        runs=runs,
        facts={label: [each.get(label, "") for each in facts] for of_run in facts for label in of_run},
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
        charts=curves.of_several(runs),
    )


def _before_and_after(folder: FolderReader, validated: list[int]) -> list[tuple[Line, Line]]:
    if len(validated) < 2:
        return []
    files = (f"samples/val-{step}.jsonl" for step in (validated[0], validated[-1]))
    first, last = (folder.lines(file, _VALIDATION_SAMPLES_READ) for file in files)
    return excerpts.before_and_after(first, last)
