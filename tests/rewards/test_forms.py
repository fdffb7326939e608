import numpy as np
import pytest

from shardwise import InputError
from shardwise.rewards.messages import Score, Task
from shardwise.rewards.settings import ScoringSettings
from shardwise.rewards.worker import RewardWorker, passed_from_python

ROW = '{"prompt": [{"role": "user", "content": "q"}], "answer": 3, "extra_info": {"level": 2}}'


@pytest.fixture
def score(monkeypatch):
    def outcomes(function, **kwargs):
        monkeypatch.setitem(passed_from_python, "f", function)
        worker = RewardWorker("f", ScoringSettings(kwargs=kwargs))
        batches = [["a", "bb"]] if worker.form().batched else [["a"], ["bb"]]
        found = worker.score([Task(each, [(7,)] * len(each), "3", ROW, "sums") for each in batches])
        return [s for each in sorted(found, key=lambda each: each.task) for s in each.scores or [each.failure]]

    return outcomes


async def awaited(completion, row):
    return len(completion) * row["answer"]


async def awaited_batch(completions, rows):
    return [len(completion) * row["answer"] for completion, row in zip(completions, rows, strict=True)]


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
        (lambda text, row: {"score": 1, "part": float("inf")}, "not a finite number"),
        (lambda text, row: {"right": 1, "why": "text"}, "needs a number as 'score'"),
        (lambda completions, rows: [1], "not one result for each of 2"),
    ],
)
def test_a_bad_result_is_a_failure(score, function, message):
    assert message in score(function)[0]


def test_a_function_that_cannot_be_called_is_refused_at_once(score):
    with pytest.raises(InputError, match=r"cannot be called with \(completion, row\)"):
        score(lambda text: 1)
