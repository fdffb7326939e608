"""With `rollout.ahead`, episodes go on across syncs, and a step does not wait for one that is slow."""

import asyncio
import json
import os
import signal
from pathlib import Path

ROWS = 8
SETTINGS = [f"agent.rollout={__file__}:two_turns", "rollout.ahead=2", "rollout.prompts=2", "rollout.n=2"]


async def two_turns(policy, row):
    """The first row's episodes take their second turn only after two steps have ended."""
    metrics = Path(row["run"], "metrics.jsonl")
    messages = [{"role": "user", "content": f"row {row['number']}"}]
    reply = await policy.chat(messages)
    while row["number"] == 0 and metrics.read_text().count("\n") < 2:
        await asyncio.sleep(0.02)
    if row["number"] == 0 and Path(row["run"], "..", "pre-empt").exists():
        os.kill(int(Path(os.environ["PIDS"], "driver").read_text()), signal.SIGTERM)
        await asyncio.sleep(30)
    await policy.chat([*messages, reply.message, {"role": "user", "content": "again"}])
    return float(sum(reply.tokens) % 5)


def note_the_driver():
    Path(os.environ["PIDS"], "driver").write_text(str(os.getpid()))


def attempt(runs):
    rows = [{"number": number, "run": str(runs.root / "run")} for number in range(ROWS)]
    runs.data.write_text("\n".join(map(json.dumps, rows)))
    return runs.attempt("run", *SETTINGS, "data.shuffle=false", "run.steps=4", prepare=note_the_driver)


def rows_by_step(runs):
    """Every row must have been trained on once, and no token may be staler than the bound."""
    found = {}
    for line in runs.lines("run"):
        samples = runs.lines("run", f"samples/step-{line['step']}.jsonl")
        versions = [span["version"] for each in samples for span in each["spans"] if span["logprobs"]]
        assert line["step"] - 1 - min(versions) == line["staleness"] <= 2
        found[line["step"]] = {int(each["messages"][0]["content"][4:]): each for each in samples}
    assert sorted(row for rows in found.values() for row in rows) == list(range(ROWS))
    return found


def test_steps_go_on_while_an_episode_waits_and_it_spans_their_versions(runs):
    outcome = attempt(runs)
    assert outcome.code == 0, outcome.err
    slow = rows_by_step(runs)[3][0]
    assert [span["version"] for span in slow["spans"] if span["logprobs"]] == [0, 2]
    assert runs.lines("run")[2]["logprob_gap"] > 1e-4  # the loss is given the old weights' own log-probabilities


def test_preemption_keeps_the_finished_steps_and_loses_no_row(runs):
    (runs.root / "pre-empt").touch()
    assert (attempt(runs).code, runs.steps_saved("run")) == (75, [2])
    (runs.root / "pre-empt").unlink()
    outcome = attempt(runs)
    assert outcome.code == 0, outcome.err
    rows_by_step(runs)
