import functools
import sys
from contextlib import closing

import numpy as np
import pytest
from trl import rewards as by_trl

from shardwise import InputError
from shardwise.base.plugins import passed_from_python
from shardwise.rl.data import values
from shardwise.rl.data.examples import Example
from shardwise.rl.rewards import verl
from shardwise.rl.rewards.messages import Completion, Moment, RewardCall, RewardRow, Score
from shardwise.rl.rewards.scorer import Scorer
from shardwise.rl.rewards.settings import ScoringSettings
from shardwise.rl.rewards.worker import RewardWorker
from shardwise.rl.workers.remote import Remote

ROW = {"prompt": [{"role": "user", "content": "q"}], "answer": 3, "extra_info": {"level": 2}}
NAN = float("nan")


def outcomes_of(worker, completions, row=ROW, source="sums"):
    """A score or a failure for each completion."""
    completions = [Completion(each, np.array([7, 7, 7])) if isinstance(each, str) else each for each in completions]
    batches = [completions] if worker.form().batched else [[each] for each in completions]
    tasks = [RewardCall(at, 0, each, Moment(3, 10, 4)) for at, each in enumerate(batches)]
    found = list(worker.score(tasks, {0: RewardRow(values.encode(row), "3", source)}))
    while len(found) < len(tasks):
        found += worker.score([], {})
    return [s for each in sorted(found, key=lambda each: each.task) for s in each.scores or [each.failure]]


EPISODE = [
    *ROW["prompt"],
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 4}'}}]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "5"},
]


def with_messages(completion, row, messages):
    return len(messages)


def with_a_default(completion, row, messages=()):
    return len(messages)


def as_trl_with_tools(completions, completion_ids, **given):
    calls = [call["function"]["arguments"]["a"] for message in completions[0] for call in message.get("tool_calls", ())]
    return [sum(calls) + sum(completion_ids[0]) + sum(each.count for each in given.get("environments", ()))]


@pytest.mark.parametrize(
    ("function", "reads", "single", "of_agent"),
    [
        ("none", set(), 0, 0),
        (lambda completion, row: 1, set(), 1, 1),
        (with_messages, {"messages"}, 4, 4),
        (with_a_default, {"messages"}, 0, 4),
        (as_trl_with_tools, {"messages", "tokens", "state"}, 20, 324),
    ],
)
def test_a_function_is_sent_what_it_reads_of_an_episode(monkeypatch, function, reads, single, of_agent):
    monkeypatch.setitem(passed_from_python, "f", function)
    sent, send = [], Remote.stream
    monkeypatch.setattr(Remote, "stream", lambda *given: sent.extend(given[2]) or send(*given))
    with closing(Scorer(["none" if function == "none" else "f"], ScoringSettings(), 60)) as scorer:
        for states, total in ((None, single), ([{"count": 300}], of_agent)):
            example, tokens = Example("row 1", ROW["prompt"], None, {}), [np.array([20], np.int32)]
            (scores,) = scorer.submit(example, ["5"], tokens, Moment(), [EPISODE], states)
            assert scores.result(60)[0].total == total
    last = sent[-1].completions[0]
    assert {name for name in ("messages", "tokens", "state") if getattr(last, name) is not None} == reads


@pytest.fixture
def score(monkeypatch):
    def outcomes(function, **kwargs):
        monkeypatch.setitem(passed_from_python, "f", function)
        return outcomes_of(RewardWorker(["f"], ScoringSettings(kwargs=kwargs), [*ROW, "tests"]), ["a", "bb"])

    return outcomes


async def awaited(completion, row):
    return len(completion) * row["answer"]


async def awaited_batch(completions, rows):
    return [len(completion) * row["answer"] for completion, row in zip(completions, rows, strict=True)]


async def exits_in_a_task(completion, row):
    sys.exit(4)


def as_for_trl(prompts, completions, answer, **_):
    assert prompts[0][0]["content"] == "q"
    return [len(messages[0]["content"]) * each for messages, each in zip(completions, answer, strict=True)]


def as_for_verl(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info["level"]) == ("sums", 2)
    return {"score": len(solution_str) * ground_truth}


@pytest.mark.parametrize(
    "function",
    [
        lambda completion, row: np.float32(len(completion) * row["answer"]),
        lambda completions, rows: np.array([len(each) * rows[0]["answer"] for each in completions]),
        lambda solution_strs, ground_truths: [len(each) * ground_truths[0] for each in solution_strs],
        lambda completions, answer: (len(each[0]["content"]) * 3 for each in completions),
        lambda **given: [len(each[0]["content"]) * 3 for each in given["completions"]],
        functools.partial(awaited),
        awaited,
        awaited_batch,
        as_for_trl,
        as_for_verl,
    ],
)
def test_every_form_is_called_as_it_asks(score, function):
    assert score(function) == [Score(3), Score(6)]


def test_named_parts_add_up_unless_one_is_the_score(score):
    assert score(lambda text, row, bonus: {"right": True, "short": bonus}, bonus=0.5)[0] == Score(
        1.5, {"right": 1, "short": 0.5}
    )
    assert score(lambda text, row: {"score": -1, "acc": 0, "pred": text})[0] == Score(-1, {"acc": 0}, {"pred": "a"})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text, row: "1", "not a finite number"),
        (lambda text, row: {"right": 1, "part": float("inf")}, "not a finite number"),
        (lambda text, row: {"score": NAN, "part": 1}, "not a finite number"),
        (lambda text, row: {"score": None, "part": 1}, "not a finite number"),
        (lambda text, row: {"math": None, "code": None}, "needs a number"),
        (lambda completions, **_: [None, 1], "it gave None"),
        ([lambda completions: [None, 1], lambda completions: [NAN, 1]], "none of its functions gave a number"),
        (lambda text, row: sys.exit(3), "SystemExit: 3"),
        (exits_in_a_task, "SystemExit: 4"),
        (lambda text, row: sys.exit("\ud83d"), r"SystemExit: \ud83d"),
        (lambda text, row: {"right": 1, "why": "text"}, "needs a number as 'score'"),
        (lambda completions, rows: [1], "not one result for each of 2"),
    ],
)
def test_a_bad_result_is_a_failure(score, function, message):
    assert message in score(function)[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text: 1, r"cannot be called with \(completion, row\)"),
        (lambda completions, solution, **_: 1, "missing a required argument: 'solution'.* answer, "),
        (lambda solution_str, tokenizer: 1, "missing a required argument: 'tokenizer'"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_once(score, function, message):
    with pytest.raises(InputError, match=message):
        score(function)


def test_a_part_without_a_value_is_left_out(score):
    assert score(lambda text, row: {"score": 1.0, "ratio": NAN})[0] == Score(1, {}, {"ratio": None})
    assert score(lambda text, row: {"math": None, "code": 0.5})[0] == Score(0.5, {"code": 0.5}, {"math": None})


def test_a_function_for_trl_gets_what_trl_gives(score):
    def graded(completions, tests, trainer_state, log_metric, log_extra, **others):
        assert (tests, sorted(others)) == ([None, None], ["answer", "completion_ids", "extra_info", "prompts"])
        for value in (1, 2, NAN):
            log_metric("tries", value)
        log_extra("seen", ["x", "y"])
        return [trainer_state.global_step / trainer_state.max_steps, trainer_state.epoch]

    assert score(graded) == [
        Score(0.3, {}, {"seen": "x"}, {"tries": 1.5}),
        Score(0.75, {}, {"seen": "y"}, {"tries": 1.5}),
    ]


def test_a_list_of_functions_adds_up_as_under_trl(score):
    def code(completions, tests):
        return [None if each is None else 1 for each in tests]

    repeats = by_trl.get_repetition_penalty_reward(ngram_size=1)
    (penalty,) = repeats([[7, 7, 7]])
    first, second = score([code, repeats, by_trl.think_format_reward, awaited])
    assert (first.total, second.total) == (3 + penalty, 6 + penalty)
    assert first.parts == {"repetition_penalty_reward": penalty, "think_format_reward": 0, "awaited": 3}
    assert (first.notes, penalty < 0) == ({"code": None}, True)


def test_each_function_of_a_list_gets_the_keywords_that_it_takes(score):
    functions = [lambda text, row, bonus: bonus, lambda text, row: 1]
    assert score(functions, bonus=2)[0] == Score(3, {"<lambda>": 2, "<lambda>_2": 1})
    with pytest.raises(InputError, match="no function in f takes malus"):
        score(functions, bonus=2, malus=1)


def test_verls_scorer_wants_the_marked_number():
    completions = ["so #### 1,250", "#### 3 no, #### 1250", "#### 1251", "1250", "#### 1250" + " " * 300]
    worker = RewardWorker([verl.NAME], ScoringSettings(), ["prompt", "answer"])
    scores = outcomes_of(worker, completions, {"prompt": "q", "answer": "1250"}, "openai/gsm8k")
    assert [each.total for each in scores] == [1, 1, 0, 0, 0]
