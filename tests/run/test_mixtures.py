"""Whole runs on several sources, each with its own rewards or agent."""

import json
import os
import re
from collections import Counter

import pytest
import torch

import shardwise
from shardwise import InputError
from tests.run.test_session import in_a_driver
from tests.support.judges import judge_server, says

KEY = "sk-test-0123456789"
CODE = """
def easy(completion, row):
    return float(row["easy"]) + len(completion) / 100

def length(completion, row):
    return len(completion)

def only_even(completion, row):
    return None if row["id"] % 2 else 1.0

async def play(policy, row):
    reply = await policy.chat([{"role": "user", "content": row["topic"]}], max_tokens=3)
    return {"said": len(reply.tokens)}
"""
CONFIG = """
run: {steps: 4}
rollout: {prompts: 4, n: 2, max_new_tokens: 6}
optim.lr: 3e-3
checkpoint: {every: 2, keep_best: false}
val.at_start: false
data: {retire_after: 1, system: s}
sources:
  sums:
    weight: 2
    data: {train: sums.jsonl, val: sums.jsonl}
    reward: code.py:easy
  essays:
    data: {train: essays.csv, prompt_column: task, system: t}
    reward: [contains, judge, code.py:length]
    scoring.weights: [4, 0.5, 2]
    judge: {model: big, prompt: judge.jinja}
    val.passing: 1000
  game:
    data: {train: game.jsonl, val: game.jsonl}
    agent.rollout: code.py:play
    val.passing: 1000
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def judge(runs):
    """The run's files, and a judge that counts the letters of what it is asked."""
    (runs.root / "code.py").write_text(CODE)
    (runs.root / "judge.jinja").write_text("{{ row.task }}|{{ completion }}")
    (runs.root / "essays.csv").write_text("task,answer\non cats,g\non dogs,g\non us,g\n")
    write_rows(runs.root / "sums.jsonl", [{"prompt": f"{at}+1", "easy": at < 2, "id": at} for at in range(4)])
    write_rows(runs.root / "game.jsonl", [{"topic": "a"}, {"topic": "b"}])
    with judge_server(lambda asked: says(f"With {asked.authorization}: {len(asked.prompt)}")) as server:
        (runs.root / "mix.yaml").write_text(f"model.path: {runs.model}\njudge.url: {server.url}{CONFIG}")
        yield server


def give_the_key():
    """In the run's own process, which is a fork of one that may have started long before."""
    os.environ["OPENAI_API_KEY"] = KEY


def attempt(runs, name, *settings):
    return runs.main(["train", runs.root / "mix.yaml", f"run.dir={runs.root / name}", *settings], give_the_key)


def train(runs, name, *settings):
    outcome = attempt(runs, name, *settings)
    assert outcome.code == 0, outcome.err
    return outcome


def samples(runs, name, steps):
    return [line for step in steps for line in runs.lines(name, f"samples/step-{step}.jsonl")]


def test_a_mixture_trains_is_evaluated_and_takes_changed_data(runs, judge):
    whole = train(runs, "whole")
    lines = samples(runs, "whole", range(1, 5))
    of_sums = Counter(line["row"] for line in lines[::2] if line["source"] == "sums")
    assert of_sums == {0: 1, 1: 1, 2: 3, 3: 3}  # the easy ones come once
    for line in lines:
        completion, parts = line["completion"], line.get("parts")
        if line["source"] == "essays":
            task = ["on cats", "on dogs", "on us"][line["row"]]
            assert line["messages"][:2] == [{"role": "system", "content": "t"}, {"role": "user", "content": task}]
            expected = {"contains": "g" in completion, "judge": len(f"{task}|{completion}"), "length": len(completion)}
            assert parts == expected | {"judge/answer": f"With Bearer [key]: {expected['judge']}"}
            assert line["reward"] == 4 * parts["contains"] + parts["judge"] / 2 + 2 * parts["length"]
        elif line["source"] == "game":
            assert (line["reward"], line["messages"][0]["content"]) == (len(line["tokens"]), "s")
        assert line["spans"][-1]["advantages"][0] == pytest.approx(line["advantage"])
    assert any(line["advantage"] for line in lines)
    for step, metrics in enumerate(runs.lines("whole"), 1):
        for source, groups in {"sums": 2, "essays": 1, "game": 1}.items():
            rewards = [line["reward"] for line in samples(runs, "whole", [step]) if line["source"] == source]
            assert metrics[f"sources/{source}/groups"] == groups
            assert metrics[f"sources/{source}/reward/mean"] == pytest.approx(sum(rewards) / (2 * groups))
    assert (metrics["prompts/retired"], metrics["sources/game/prompts/retired"]) == (2, 0)
    (validation,) = runs.lines("whole", "validation.jsonl")
    assert (validation["val/sums/pass@1"], validation["val/game/pass@1"]) == (0.5, 0)
    assert {each.authorization for each in judge.requests} == {f"Bearer {KEY}"}
    written = b"".join(path.read_bytes() for path in (runs.root / "whole").rglob("*") if path.is_file())
    assert KEY.encode() not in written + whole.out.encode() + whole.err.encode()

    (runs.root / "essays.csv").write_text("task,answer\nnew,g\n")
    assert json.loads(runs.main(["eval", runs.root / "whole"]).out) == pytest.approx(validation)
    refused = attempt(runs, "whole", "run.steps=5")
    assert refused.code == 2 and re.search("sources.essays.data.train.*data.accept_changes=true", refused.err)
    train(runs, "whole", "run.steps=5", "data.accept_changes=true", "sources.game=null")
    later = samples(runs, "whole", [5])
    assert {line["messages"][1]["content"] for line in later} == {"new", "2+1", "3+1"}
    counts = [each for name, each in runs.tensors("whole").items() if name.startswith("optimizer/step/")]
    assert counts and all(torch.equal(each, torch.tensor(5.0)) for each in counts)


def test_a_mixture_that_retires_prompts_resumes_bit_for_bit(runs, judge):
    """Without its agent, as the batches of episodes depend on the clock."""
    train(runs, "run", "sources.game=null")
    whole = samples(runs, "run", range(1, 5)), runs.results("run")
    assert whole[1][1]["prompts/retired"] == 2
    (runs.root / "run" / "checkpoints" / "step-4").rename(runs.root / "step-4")
    assert "step-2" in train(runs, "run", "sources.game=null").err
    assert (samples(runs, "run", range(1, 5)), runs.results("run")) == whole


def test_plan_takes_a_mixture(runs, judge):
    outcome = runs.main(["plan", runs.root / "mix.yaml"])
    assert outcome.code == 0, outcome.err


def test_a_run_whose_prompts_are_all_retired_saves_and_is_refused_before_a_model_loads(runs):
    settings = "data.retire_after=1", "val.passing=0", "run.steps=9", "rollout.ahead=1"
    outcome = runs.attempt("run", *settings)
    assert outcome.code == 1 and "step 3 is saved, and all 7 prompts are retired" in outcome.err
    (runs.root / "scratch" / "trainer rank 0").unlink()
    outcome = runs.attempt("run", *settings)
    assert outcome.code == 2 and "all 7 prompts are retired" in outcome.err
    assert not (runs.root / "scratch" / "trainer rank 0").exists()


def test_sft_mixes_its_sources_each_with_its_own_columns_and_system_message(runs):
    (runs.root / "other.csv").write_text("task,reply\nb,abcdefgh\n")
    settings = (
        f"algorithm.loss=sft sft.rows=4 run.steps=1 data.train=null sources.a.data.train={runs.data} "
        f"sources.b.data.train={runs.root / 'other.csv'} sources.b.data.prompt_column=task "
        "sources.b.data.answer_column=reply sources.b.data.system=own sources.a.weight=3"
    ).split()
    rows = [json.loads(line) for line in runs.train("run", *settings, "run.dry=true").out.splitlines()]
    assert [row["source"] for row in rows if "own" in row["prompt"]] == ["b"]
    runs.train("run", *settings)
    assert runs.lines("run")[0]["tokens/trained"] == 3 * len("7") + len("abcdefgh") + 4 * 2  # two tokens end a turn


def roll_out_the_sources(config):
    with shardwise.Session(config) as session:
        rows = session.rows[::-1]
        groups = session.rollout(rows, n=1).result(60)
        with pytest.raises(InputError, match=r"rows\[0\]: _source is 'sum', and not one of sums"):
            session.rollout([{"prompt": "a", "_source": "sum"}])
        return [(row["_source"], row.get("id"), each.parts) for row, (each,) in zip(rows, groups, strict=True)]


def test_a_sessions_rows_keep_their_sources_and_a_function_may_leave_a_row_to_the_judge(runs, judge):
    config = runs.root / "mix.yaml"
    own = "reward: [judge, code.py:only_even]\n    judge.model: big"
    config.write_text(config.read_text().replace("reward: code.py:easy", own) + f"run.dir: {runs.root / 'run'}")
    found = [
        (source, number, sorted(parts)) for source, number, parts in in_a_driver(runs, roll_out_the_sources, config)
    ]
    assert found == [
        *[("game", None, ["said"])] * 2,
        *[("essays", None, ["contains", "judge", "length"])] * 3,
        *[("sums", number, ["judge"] if number % 2 else ["judge", "only_even"]) for number in (3, 2, 1, 0)],
    ]
