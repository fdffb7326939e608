"""What came of a run."""

from typing import Any, NamedTuple


class Summary(NamedTuple):
    run: str  # its folder
    checkpoint: str
    steps: int  # that are finished
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl, from the run's first step on
    validation: list[dict[str, Any]]
    samples: bool  # whether it is followed by its reward, and not by its loss
    stopped: bool  # by a callback, before its last step

    def printed(self) -> dict[str, Any]:
        """What the command prints."""
        found = {"run": self.run, "checkpoint": self.checkpoint, "steps": self.steps}
        name, key = ("reward", "reward/mean") if self.samples else ("loss", "loss")
        for label, lines, metric in ((name, self.metrics, key), (f"validation {name}", self.validation, f"val/{key}")):
            if values := [line[metric] for line in lines if line.get(metric) is not None]:
                found[label] = f"{values[0]:.3f} -> {values[-1]:.3f}"
        return found

    def as_mapping(self) -> dict[str, Any]:
        """What `shardwise.train` returns."""
        return self.printed() | {"metrics": self.metrics, "validation": self.validation, "stopped": self.stopped}
