"""What a run folder says of its run, in the words that a report shows."""

import json
from typing import Any

import msgspec

from shardwise.config import schema
from shardwise.journal import state
from shardwise.journal.folder import METRICS, VALIDATION, FolderReader, Line
from shardwise.journal.troubles import TroubleWatch


class Overview:
    def __init__(self, folder: FolderReader) -> None:
        self.metrics, self.validation = folder.lines(METRICS), folder.lines(VALIDATION)
        self._settings, self._state = folder.settings(), state.read(folder)
        self.troubles = list(TroubleWatch(self._settings, self.metrics).found.values())

    def facts(self) -> dict[str, str]:
        """The model, how far the run has come, and what it has gained."""
        step = self.metrics[-1]["step"] if self.metrics else 0
        minutes = sum(line.get("time/step", 0) for line in self.metrics) / 60
        facts = {"model": self._settings.get("model.path", "")}
        if self._state:
            facts["state"] = ": ".join(filter(None, (self._state.name, self._state.cause)))
        planned = f" of {self._state.steps}" if self._state else ""
        facts["steps"] = f"{step}{planned}, in {minutes:.1f} min"
        return facts | first_and_last(self.metrics, self.validation)

    def chosen_settings(self) -> dict[str, str]:
        """Those that are not at their defaults."""
        return {key: _shown(value) for key, value in self._settings.items() if value != _default(key)}

    def setting(self, key: str) -> str:
        """A key that is newer than the run had its default there."""
        return _shown(self._settings.get(key, _default(key)))


def first_and_last(metrics: list[Line], validation: list[Line]) -> dict[str, str]:
    """How the reward has changed, in training and in validation; or for a run that samples nothing, the loss."""
    samples = any("reward/mean" in line for line in metrics) or any("val/reward/mean" in line for line in validation)
    name, key = ("reward", "reward/mean") if samples else ("loss", "loss")
    found = {}
    for label, lines, metric in ((name, metrics, key), (f"validation {name}", validation, f"val/{key}")):
        if values := [line[metric] for line in lines if line.get(metric) is not None]:
            found[label] = f"{values[0]:.3f} -> {values[-1]:.3f}"
    return found


def _default(key: str) -> Any:
    """As JSON would give it back."""
    known = schema.keys().get(key)
    if known is None or known.default is msgspec.NODEFAULT:
        return None
    return msgspec.json.decode(msgspec.json.encode(known.default))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
