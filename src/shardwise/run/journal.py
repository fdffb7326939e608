"""A run's metrics, on their way to the run folder, the terminal and the report."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardwise.memory import Peak
from shardwise.run.folder import METRICS, VALIDATION, Line, RunFolder
from shardwise.run.progress import Display
from shardwise.run.report import write_report

_REPORT_SECONDS = 10.0
_SAVE_KEYS = ("time/save", "memory/save/host", "memory/save/device")

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: RunFolder, display: Display, take_peak: Callable[[], Peak]) -> None:
        self.folder, self._display, self._take_peak = folder, display, take_peak
        self.validated: dict[int, float] = {}  # mean reward, by step
        self.lines_written = 0
        self._line: Line = {}
        self._reported_at = -_REPORT_SECONDS

    @property
    def best_step(self) -> int | None:
        """The earliest trained step with the highest validation reward."""
        return max(filter(None, self.validated), key=self.validated.__getitem__, default=None)

    def begin_after(self, step: int) -> None:
        self.folder.rewind(step)
        self.validated = {line["step"]: line["val/reward/mean"] for line in self.folder.lines(VALIDATION)}
        self._display.begin_after(step)

    @contextmanager
    def line(self, step: int, keep: Callable[[], bool]) -> Iterator[None]:
        """A save comes between two lines, so its figures go into the later one."""
        self._line = {"step": step, **{key: self._line[key] for key in _SAVE_KEYS if key in self._line}}
        started = time.perf_counter()
        try:
            yield
        finally:
            if keep():
                line, self._line = {**self._line, "time/step": time.perf_counter() - started}, {}
                self.folder.append(METRICS, line)
                self.lines_written += 1
                self._display.step(line)
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            write_report(self.folder)
            self._reported_at = time.monotonic()

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Every phase's `time/` and `memory/` keys come from here."""
        self._display.phase(phase)
        self._take_peak()
        started = time.perf_counter()
        yield
        seconds, peak = time.perf_counter() - started, self._take_peak()
        self.add({f"time/{phase}": seconds, f"memory/{phase}/host": peak.host, f"memory/{phase}/device": peak.device})

    def add(self, values: Mapping[str, Any]) -> None:
        self._line.update(values)

    def add_validation(self, step: int, figures: Mapping[str, float]) -> None:
        values = {f"val/{name}": value for name, value in figures.items()}
        self.add(values)
        self.folder.append(VALIDATION, {"step": step, **values})
        self.validated[step] = figures["reward/mean"]
        log.info("validation after step %d: reward %.3f", step, figures["reward/mean"])
