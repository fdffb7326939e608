"""A run's metrics, on their way to the run folder, the terminal, the trackers and the report."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

from shardwise.base.memory import Peak
from shardwise.errors import RunError
from shardwise.journal import state
from shardwise.journal.folder import HIGHLIGHTS, METRICS, VALIDATION, Line, RunFolder, encode_line
from shardwise.journal.progress import Display
from shardwise.journal.report import highlights, write_report
from shardwise.journal.trackers import Trackers
from shardwise.journal.troubles import TroubleWatch

_REPORT_SECONDS = 5.0
_REPORT_SHARE = 0.02  # of the run's time, at most

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: RunFolder, trackers: Trackers, steps: int) -> None:
        self.folder, self._display, self._trackers = folder, Display(steps), trackers
        self.take_peak: Callable[[], Peak] = Peak
        self.after_line: Callable[[Line], None] | None = None  # gets a copy, as the file has it
        self.validated: dict[int, tuple[float, float]] = {}  # by step, how good the validation was
        self.lines_written = 0
        self._steps, self._last_step = steps, 0
        self._watch = TroubleWatch({})
        self._line: Line = {}
        self._peaks: list[Peak] = []  # of the phases under way, the outermost first
        self._next_report = 0.0

    @property
    def best_step(self) -> int | None:
        """The earliest trained step with the best validation."""
        return max(filter(None, self.validated), key=self.validated.__getitem__, default=None)

    @contextmanager
    def open(self) -> Iterator[Self]:
        ending = None
        state.RunState("running", self._steps).write(self.folder)
        with self._display.live():
            try:
                yield self
            except BaseException as error:
                ending = error
                with suppress(RunError):
                    self._trackers.close(ending)
                raise
            else:
                self._trackers.close()
            finally:
                with suppress(RunError, OSError):  # the run's own error matters more
                    state.after(ending, self._last_step, self._steps).write(self.folder)
                    write_report(self.folder)

    def begin_after(self, step: int) -> None:
        self.folder.rewind(step)
        self.validated = {line["step"]: _merit(line) for line in self.folder.lines(VALIDATION)}
        self._line, self._last_step = {}, step
        self._watch = TroubleWatch(self.folder.settings(), self.folder.lines(METRICS))
        self._display.begin_after(step)
        self._trackers.begin_after(step)

    @contextmanager
    def line(self, step: int, keep: Callable[[], bool]) -> Iterator[None]:
        """A save comes between two lines, so its figures go into the later one."""
        self._line = {
            "step": step,
            **{key: value for key, value in self._line.items() if key.split("/")[1:2] == ["save"]},
        }
        started = time.perf_counter()
        try:
            yield
        finally:
            if keep():
                line, self._line = {**self._line, "time/step": time.perf_counter() - started}, {}
                self.folder.append(METRICS, line)
                self.lines_written += 1
                self._last_step = step
                self._display.step(line)
                self._trackers.log(line)
                for trouble in self._watch.see(line):
                    log.warning("%s. What to try: %s", trouble.finding, trouble.remedy)
        if self.after_line:
            self.after_line(json.loads(encode_line(line)))
        if (started := time.monotonic()) > self._next_report:
            write_report(self.folder)
            self._next_report = started + max(_REPORT_SECONDS, (time.monotonic() - started) / _REPORT_SHARE)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Every phase's `time/` and `memory/` keys come from here. One may lie inside another, or come twice."""
        if not self._peaks:
            self._display.phase(phase)
        self._note_peak()
        self._peaks.append(Peak())
        started = time.perf_counter()
        try:
            yield
        finally:
            self._note_peak()
            peak = self._peaks.pop()
        seconds = time.perf_counter() - started + self._line.get(f"time/{phase}", 0.0)
        self.add({f"time/{phase}": seconds, f"memory/{phase}/host": peak.host, f"memory/{phase}/device": peak.device})

    def divide(self, phase: str, other: str, seconds: float) -> None:
        """So much of `phase` was really spent on `other`."""
        seconds = min(seconds, self._line[f"time/{phase}"])
        self.add({f"time/{phase}": self._line[f"time/{phase}"] - seconds, f"time/{other}": seconds})

    def add(self, values: Mapping[str, Any]) -> None:
        self._line.update(values)

    def add_samples(self, step: int, samples: Callable[[], Iterable[Line]], decode: Callable[[list[int]], str]) -> None:
        """`samples` makes the lines anew for each pass, as all of them together could fill the memory."""
        self.folder.write_lines(f"samples/step-{step}.jsonl", samples())
        self.folder.append(HIGHLIGHTS, {"step": step, **highlights(samples(), decode)})

    def add_validation(self, step: int, figures: Mapping[str, float]) -> None:
        values = {f"val/{name}": value for name, value in figures.items()}
        self.folder.append(VALIDATION, {"step": step, **values})
        if "step" in self._line:
            self.add(values)
        else:
            self._trackers.log({"step": step, **values})
        self.validated[step] = _merit(values)
        log.info("validation after step %d: %s", step, _headline(figures))

    def _note_peak(self) -> None:
        peak = self.take_peak()
        self._peaks = [each.higher(peak) for each in self._peaks]


def _merit(validation: Mapping[str, Any]) -> tuple[float, float]:
    """Higher is better: the mean reward, and among equal ones the KL to a teacher negated; in SFT the loss negated."""
    if "val/reward/mean" in validation:
        return float(validation["val/reward/mean"]), -validation.get("val/teacher/kl", 0.0)
    loss = validation.get("val/loss")
    return -loss if loss is not None and math.isfinite(loss) else -math.inf, 0.0


def _headline(figures: Mapping[str, float]) -> str:
    """The loss; or the reward, and the first few sources' highest pass@k."""
    if "reward/mean" not in figures:
        return f"loss {figures['loss']:.3f}"
    passes = {name.rpartition("@")[0]: f"{name} {value:.3f}" for name, value in figures.items() if "/pass@" in name}
    teacher = [f"KL to the teacher {figures['teacher/kl']:.3f}"] if "teacher/kl" in figures else []
    return ", ".join([f"reward {figures['reward/mean']:.3f}", *teacher, *list(passes.values())[:4]])
