"""What a run says of its own troubles and state, in the terminal and the report."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.journal.report.charts import round_ticks
from shardwise.journal.troubles import TroubleWatch
from tests.support.runs import REWARDS
from tests.sync.support import until

HEALTHY = {"reward/mean": 0.4, "groups/flat": 0.75, "length/truncated": 0.5, "entropy": 1.0, "logprob_gap": 0.01}
GRPO = {"algorithm.advantage": "grpo", "val.passing": 1.0}


def troubles_after(change, settings=GRPO, steps=5):
    figures = [HEALTHY] * 5 + [HEALTHY | change] * steps
    watch = TroubleWatch(settings)
    told = [trouble for step, line in enumerate(figures, 1) for trouble in watch.see({"step": step, **line})]
    assert told == list(watch.found.values())
    return told


@pytest.mark.parametrize(
    ("change", "finding", "key", "first"),
    [
        ({"groups/flat": 1.0}, "equal rewards", "rollout.n", 10),
        ({"groups/flat": 1.0, "reward/mean": 1.0}, "every sample has passed", "run.steps", 10),
        ({"length/truncated": 0.9}, "most replies are cut off", "rollout.max_new_tokens", 6),
        ({"entropy": 0.05}, "entropy collapses: from 1 to 0.05", "algorithm.entropy_coef", 10),
        ({"logprob_gap": 0.04}, "grows from 0.01 to 0.034", "algorithm.importance", 9),
    ],
)
def test_each_trouble_is_told_once_with_a_key(change, finding, key, first):
    (trouble,) = troubles_after(change, steps=7)
    assert (finding in trouble.finding, key in trouble.remedy, trouble.first, trouble.last) == (True, True, first, 12)


def test_what_is_no_trouble():
    assert troubles_after({"logprob_gap": None}) == troubles_after({"groups/flat": 1.0}, steps=4) == []
    assert troubles_after({"entropy": 0.01, "reward/mean": 0.95}) == []
    watch = TroubleWatch(GRPO, [{"step": step, "length/truncated": 1.0} for step in range(1, 5)])
    assert watch.see({"step": 5, "length/truncated": 0.1}) == []
    for settings in ({"algorithm.advantage": "gae"}, GRPO | {"teacher.path": "larger"}):
        assert troubles_after({"groups/flat": 1.0}, settings) == []


@given(st.floats(-1e12, 1e12), st.floats(0, 1e12))
def test_ticks_are_few_and_round_and_span_the_values(low, width):
    ticks = round_ticks(low, low + width)
    slack = 1e-6 * (ticks[-1] - ticks[0])
    assert 2 <= len(ticks) <= 7
    assert ticks[0] - slack <= low <= low + width <= ticks[-1] + slack
    assert f"{ticks[1] - ticks[0]:.3e}"[:5] in ("1.000", "2.000", "5.000")


def test_a_run_tells_its_troubles_and_how_it_ended(runs):
    def state(name):
        assert runs.main(["report", runs.root / name, f"--out={runs.root / 'page.html'}"]).code == 0
        return (runs.root / "page.html").read_text().partition("<th>state</th><td>")[2].partition("</td>")[0]

    error = runs.train("run", "reward=exact_match", "run.steps=6", "rollout.max_new_tokens=2").err
    page = (runs.root / "run" / "report.html").read_text()
    for words in ("no group varies", "most replies are cut off"):
        assert (error.count(f"warning: {words}"), page.count(words)) == (1, 1)
    assert state("run") == "finished"

    (runs.root / "loss.py").write_text("def loss(tokens, settings):\n    raise KeyError('no such thing')\n")
    assert runs.attempt("failed", f"algorithm.loss={runs.root}/loss.py:loss", f"reward={REWARDS}:vowels").code == 1
    assert state("failed").startswith("failed: ") and "no such thing" in state("failed")

    with runs.start(runs.arguments("killed", "run.steps=99999")):
        until((runs.root / "killed" / "report.html").exists)
        assert "<td>running</td>" in (runs.root / "killed" / "report.html").read_text()
    (runs.root / "killed" / ".lease").unlink()  # as if it had expired
    assert json.loads((runs.root / "killed" / "state.json").read_text())["name"] == "running"
    assert state("killed") == "killed"
