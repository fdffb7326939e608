"""The usual ways in which a run goes wrong, as its metrics show them, each with the keys to change."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from shardwise.journal.folder import Line

_WINDOW = 5  # steps, so that one odd batch says nothing
_COMPARING_WITHIN_A_GROUP = ("grpo", "dr_grpo", "rloo", "reinforce++_baseline")
_COLLAPSE = 0.1  # of the first steps' entropy
_GROWTH, _HARMLESS_GAP = 3.0, 0.02  # bfloat16 alone gives about that
_NEARLY = 0.9  # of a passing reward


@dataclass
class Trouble:
    finding: str
    remedy: str
    first: int  # the step at which it was first seen
    last: int


class TroubleWatch:
    """Is shown each step's metrics in turn."""

    def __init__(self, settings: Mapping[str, Any], earlier: Iterable[Line] = ()) -> None:
        self._settings = settings
        self._first: list[Line] = []
        self._latest: deque[Line] = deque(maxlen=_WINDOW)
        self.found: dict[str, Trouble] = {}
        for line in earlier:
            self.see(line)

    def see(self, line: Line) -> list[Trouble]:
        """Returns the troubles that show for the first time."""
        if len(self._first) < _WINDOW:
            self._first.append(line)
        self._latest.append(line)
        new = []
        for check in (self._no_group_varies, self._replies_are_cut_off, self._entropy_collapses, self._gap_grows):
            if not (words := check()):
                continue
            if check.__name__ not in self.found:
                self.found[check.__name__] = Trouble(*words, line["step"], line["step"])
                new.append(self.found[check.__name__])
            self.found[check.__name__].last = line["step"]
        return new

    def _no_group_varies(self) -> tuple[str, str] | None:
        settings = self._settings
        if settings.get("algorithm.advantage") not in _COMPARING_WITHIN_A_GROUP or settings.get("teacher.path"):
            return None
        if _mean(self._latest, "groups/flat") != 1:
            return None
        if self._is_solved():
            return (
                f"no group varies: for {_WINDOW} steps every sample has passed, so these prompts teach nothing more",
                "end the run earlier with run.steps, or give data.train harder prompts",
            )
        return (
            f"no group varies: for {_WINDOW} steps a prompt's samples have had equal rewards, so nothing is learnt",
            "check `reward` against the completions in the report; then raise rollout.n or rollout.temperature, "
            "or begin with algorithm.loss=sft",
        )

    def _replies_are_cut_off(self) -> tuple[str, str] | None:
        """Not if the model has just learnt to stop."""
        part = _mean(self._latest, "length/truncated")
        if part is None or min(part, self._latest[-1]["length/truncated"]) <= 0.5:
            return None
        return (
            f"most replies are cut off: {part:.0%} of those of {_WINDOW} steps reached the limit on their length",
            "raise rollout.max_new_tokens, set rollout.stop, or penalise length with algorithm.overlong_buffer",
        )

    def _entropy_collapses(self) -> tuple[str, str] | None:
        """A model that has solved its task is rightly sure of itself, and so is one in SFT."""
        before, now = _mean(self._first, "entropy"), _mean(self._latest, "entropy")
        if before is None or now is None or now >= _COLLAPSE * before:
            return None
        if "reward/mean" not in self._latest[-1] or self._is_solved():
            return None
        return (
            f"entropy collapses: from {before:.2g} to {now:.2g} nats a token, so the model has stopped exploring",
            "lower optim.lr, or raise algorithm.entropy_coef, algorithm.clip_high or algorithm.kl_coef",
        )

    def _gap_grows(self) -> tuple[str, str] | None:
        before, now = _mean(self._first, "logprob_gap"), _mean(self._latest, "logprob_gap")
        if before is None or now is None or now <= max(_GROWTH * before, _HARMLESS_GAP):
            return None
        return (
            f"the generator and the trainer drift apart: logprob_gap grows from {before:.2g} to {now:.2g}",
            "set algorithm.importance=token, lower rollout.ahead or optim.lr; for experts, trainer.replay_routing",
        )

    def _is_solved(self) -> bool:
        reward = _mean(self._latest, "reward/mean")
        return reward is not None and reward >= _NEARLY * self._settings.get("val.passing", 1.0)


def _mean(lines: Iterable[Line], key: str) -> float | None:
    """None unless a whole window of steps has the figure."""
    values = [line[key] for line in lines if line.get(key) is not None]
    return fmean(values) if len(values) == _WINDOW else None
