"""A live bar on a terminal, and a plain line for each step everywhere."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

from shardwise.errors import RunError

PHASES = ("generate", "score", "advantages", "train", "sync", "validate", "save")


class Display:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = SpinnerColumn(), TextColumn("{task.description:<10}"), BarColumn(), MofNCompleteColumn()
        self._bar = Progress(
            *columns,
            TimeRemainingColumn(),
            TextColumn("left  {task.fields[note]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=steps, note="")

    @contextmanager
    def live(self) -> Iterator[None]:
        if self._bar.disable:
            yield
            return
        with self._bar:
            yield

    def begin_after(self, step: int) -> None:
        self._bar.reset(self._task, completed=step, note="")

    def phase(self, name: str) -> None:
        self._bar.update(self._task, description=name)

    def step(self, line: Mapping[str, Any]) -> None:
        """Print the step's line. A run that samples is followed by its reward, and any other by its loss."""
        if "reward/mean" in line:
            headline = f"reward {_shown(line['reward/mean'], '.3f')}"
        else:
            headline = f"loss {_shown(line.get('loss'), '.4f')}"
        parts = [f"step {line['step']:>{len(str(self._steps))}}/{self._steps}", headline]
        if "teacher/kl" in line:
            parts.append(f"KL to the teacher {_shown(line['teacher/kl'], '.3f')}")
        if "critic/loss" in line:
            parts.append(f"critic's loss {_shown(line['critic/loss'], '.3g')}")
        if "length/mean" in line:
            parts.append(f"length {line['length/mean']:.1f}")
        if line.get("turns/mean", 1) != 1:
            parts.append(f"turns {line['turns/mean']:.1f}")
        if "grad_norm" in line:
            parts.append(f"grad norm {_shown(line['grad_norm'], '.3g')}")
        phases = ", ".join(f"{name} {line[f'time/{name}']:.2f}" for name in PHASES if f"time/{name}" in line)
        parts.append(f"{line['time/step']:.1f} s ({phases})")
        self._print("  ".join(parts))
        self._bar.update(self._task, completed=line["step"], note=headline)

    def _print(self, text: str) -> None:
        try:
            self._console.print(text)
        except OSError as error:
            target = Path("/proc/self/fd/2").resolve()
            raise RunError(f"cannot write to standard error, which is {target}: {error.strerror}") from None


def _shown(value: float | None, form: str) -> str:
    return "nan" if value is None else format(value, form)
