"""What came of a run."""

from typing import Any, NamedTuple

from shardwise.journal.report.overview import first_and_last


class Summary(NamedTuple):
    run: str  # its folder
    checkpoint: str
    steps: int  # that are finished
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl, from the run's first step on
    validation: list[dict[str, Any]]
    stopped: bool  # by a callback, before its last step

    def printed(self) -> dict[str, Any]:
        """What the command prints."""
        where = {"run": self.run, "checkpoint": self.checkpoint, "steps": self.steps}
        return where | first_and_last(self.metrics, self.validation)

    def as_mapping(self) -> dict[str, Any]:
        """What `shardwise.train` returns."""
        return self.printed() | {"metrics": self.metrics, "validation": self.validation, "stopped": self.stopped}
