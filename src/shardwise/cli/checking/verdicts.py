"""From what the trial measured to a verdict and a figure for each check."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from shardwise.base.sizes import format_bytes
from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.requests import Drawn

_RUNTIME_SLACK_BYTES = 16 << 20
_SAME_AS_TRANSFORMERS = "the trainer's log-probabilities equal those of plain transformers"


class Tolerances(NamedTuple):
    sync: float
    logprobs: float
    gradient: float
    resume: float


EXACT, ROUNDED = Tolerances(1e-4, 1e-3, 1e-3, 1e-3), Tolerances(5e-2, 1e-1, 1e-1, 5e-2)


class Verdict(NamedTuple):
    claim: str
    passed: bool | None  # None if it could not be tried
    shown: str

    @property
    def word(self) -> str:
        return {True: "pass", False: "FAIL", None: "skip"}[self.passed]


def synced_equals_fresh(synced: Sequence[Drawn], fresh: Sequence[Drawn], limit: float) -> Verdict:
    """Compared for as long as the two drew the same tokens: after a near tie they read different texts."""
    gaps = []
    for one, other in zip(synced, fresh, strict=True):
        for at, (token, same) in enumerate(zip(one.tokens, other.tokens, strict=False)):
            if token != same:
                break
            gaps.append(abs(float(one.logprobs[at] - other.logprobs[at])))
    measure = f"mean log-probability gap on {len(gaps)} tokens"
    return _within("a synced generator equals a fresh one", measure, fmean(gaps or [math.inf]), limit)


def logprobs_agree(gaps: Sequence[float], limit: float) -> Verdict:
    return _within("the trainer reproduces the generator's log-probabilities", "mean gap", max(gaps), limit)


def gradients_agree(configured: Sequence[float], plain: Sequence[float], compared: str, limit: float) -> Verdict:
    error = math.dist(configured, plain) / (math.hypot(*plain) or math.nan)
    return _within("gradients do not depend on the layout", f"relative difference from {compared}", error, limit)


def resume_agrees(
    saved: Sequence[float], undisturbed: Sequence[float], resumed: Sequence[float], limit: float
) -> Verdict:
    error = math.dist(resumed, undisturbed) / (math.dist(saved, undisturbed) or math.nan)
    return _within("a resumed run equals an uninterrupted one", "relative difference of the next update", error, limit)


def memory_holds(rise: int, budget: int) -> Verdict:
    shown = f"a sync raised it by {format_bytes(rise)} (at most {format_bytes(budget + _RUNTIME_SLACK_BYTES)})"
    return Verdict("peak memory stays within the budget", rise <= budget + _RUNTIME_SLACK_BYTES, shown)


def transformers_agrees(ours: Sequence[Reals], theirs: Sequence[Reals], limit: float) -> Verdict:
    gap = float(np.abs(np.concatenate(ours) - np.concatenate(theirs)).mean())
    return _within(_SAME_AS_TRANSFORMERS, "mean gap", gap, limit)


def transformers_not_tried(obstacle: str) -> Verdict:
    return Verdict(_SAME_AS_TRANSFORMERS, None, f"not tried, as {obstacle}")


def _within(claim: str, measure: str, figure: float, limit: float) -> Verdict:
    return Verdict(claim, figure <= limit, f"{measure} {figure:.2g} (at most {limit:g})")
