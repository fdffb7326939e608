"""The judge, against a real HTTP server."""

import email.utils
import logging
import socket
import threading
import time
import traceback
from contextlib import closing, contextmanager

import pytest

from shardwise import InputError, RunError
from shardwise.rl.data.examples import Example
from shardwise.rl.rewards import chat_server
from shardwise.rl.rewards.judge import JudgeReward
from shardwise.rl.rewards.judge_prompt import JudgePrompt
from shardwise.rl.rewards.scorer import RewardFailedError
from shardwise.rl.rewards.settings import JudgeSettings, ScoringSettings
from tests.support.judges import judge_server, says

KEY = "sk-test/0123456789"
ROW = Example("row 1", "2+3?", "5", {"topic": "sums"}, raw_answer=5)
MESSAGES = [{"role": "user", "content": "2+3?"}, {"role": "assistant", "content": "five"}]


@pytest.fixture(autouse=True)
def _key_and_short_waits(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    monkeypatch.setattr(chat_server, "retry_delay", lambda failures: 0.01 * failures)


@contextmanager
def judging(*replies, options=(), **scoring):
    """The last reply repeats. One may be a function of the request."""
    left = list(replies)

    def answer(asked):
        reply = left.pop(0) if len(left) > 1 else left[0]
        return reply(asked) if callable(reply) else reply

    with judge_server(answer) as server:
        settings = JudgeSettings(server.url, "big", options=dict(options))
        with closing(JudgeReward(settings, ScoringSettings(**scoring))) as judge:
            yield judge, server.requests


def score(judge):
    return judge.submit(ROW, "five", MESSAGES).result(30)


def test_the_score_is_the_last_number_of_the_answer():
    answers = {"2 slips, so 0.75.": 0.75, "**0**": 0, "\N{MINUS SIGN}3": -3, "<think>9?</think> 4": 4}
    with judging(*map(says, answers), options={"temperature": 0}) as (judge, requests):
        judge.check_reachable()
        assert [score(judge).total for _ in answers] == list(answers.values())
    path, authorization, body, _ = requests[0]
    assert (path, authorization, body["model"], body["temperature"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        "big",
        0,
    )
    assert all(text in requests[0].prompt for text in ("2+3?", "five", "answer is: 5"))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (says("No idea"), "no score: 'No idea'"),
        (says(None), "no score"),
        (says("<think>7</think>Good."), "no score"),
        (says("9" * 400), "no score"),
        (says("Step 1", "length"), "cut off"),
        ((200, "<html>1</html>", {}), "no chat completion"),
        ((200, {"choices": []}, {}), "no chat completion"),
        ((400, {"error": "too long"}, {}), "400.*too long"),
    ],
)
def test_a_reply_with_no_score_is_a_failure(reply, cause):
    with judging(reply) as (judge, requests), pytest.raises(RewardFailedError, match=f"judge failed on row 1.*{cause}"):
        score(judge)
    assert len(requests) == 1


def test_a_failure_is_tried_again_and_a_busy_server_costs_no_try():
    busy = [(429, {}, {}), (503, "down", {}), None, (429, {}, {"Retry-After": "soon"})]
    with judging(*busy, says("hm"), says("1"), retries=1) as (judge, requests):
        assert (score(judge).total, len(requests)) == (1, 6)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_back_every_request(as_date):
    def refuse(_):
        return 429, {}, {"Retry-After": email.utils.formatdate(time.time() + 1.4, usegmt=True) if as_date else "0.4"}

    with judging(refuse, says("1")) as (judge, requests):
        first = judge.submit(ROW, "five", MESSAGES)
        while not (judge._server._trouble or first.done()):
            time.sleep(0.005)
        assert (score(judge).total, first.result(30).total) == (1, 1)
    assert [each.at - requests[0].at >= 0.39 for each in requests] == [False, True, True]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((429, "quota", {"Retry-After": 3600}), r"a wait of \d+ s, past the 0.5 s of scoring.timeout.*quota"),
        ((429, "quota", {}), r"over 0.5 s \(scoring.timeout\); last, it answered 429: quota"),
        (lambda _: time.sleep(2), r"over 0.5 s \(scoring.timeout\)$"),
    ],
)
def test_no_wait_passes_the_deadline(reply, cause):
    with judging(reply, timeout=0.5) as (judge, _), pytest.raises(RewardFailedError, match=cause):
        score(judge)


def test_requests_overlap_up_to_the_concurrency():
    together, under_way, most = threading.Barrier(3, timeout=20), [], []

    def answer(_):
        under_way.append(1)
        together.wait()
        time.sleep(0.05)
        most.append(len(under_way))
        under_way.pop()
        return says("1")

    with judging(answer, concurrency=3) as (judge, _):
        assert [each.result(30).total for each in [judge.submit(ROW, "a", MESSAGES) for _ in range(9)]] == [1] * 9
    assert max(most) == 3


@pytest.mark.parametrize(("status", "droppable"), [(401, False), (404, False), (307, False), (400, True), (500, True)])
def test_the_key_is_in_no_error_and_no_log_though_the_server_repeats_it(status, droppable, caplog):
    caplog.set_level(logging.DEBUG)
    body = '{"error": "' + "." * 280 + KEY.replace("/", "\\/") + '"}'
    with judging((status, body, {"Location": "/other"}), timeout=0.5) as (judge, requests):  # noqa: SIM117
        with pytest.raises(RunError, match=rf"{status}.*\[key\]") as raised:
            score(judge)
    assert isinstance(raised.value, RewardFailedError) == droppable
    assert KEY[:7] not in "".join(traceback.format_exception(raised.value)) + caplog.text
    assert {each.path for each in requests} == {"/v1/chat/completions"}


def test_a_server_that_is_not_there_is_found_at_the_start_and_one_may_need_no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with judging(says("1")) as (judge, requests):
        assert (score(judge).total, requests[0].authorization) == (1, None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = JudgeSettings(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", "big")
        with (
            closing(JudgeReward(settings, ScoringSettings())) as judge,
            pytest.raises(InputError, match="cannot reach"),
        ):
            judge.check_reachable()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ row.topic }}: {{ completion }}{% if row.hint %}!{% endif %}", None),
        ("Rate {completion}", "never shows the sample"),
        ("{{ completion }}\n{% if %}", "line 2"),
        ("{{ completion }} {{ row.rubric }}", "failed on row 1.*rubric.*answer, prompt, topic"),
        ("{{ completion }} {{ answer }}", "'answer' is undefined"),
    ],
)
def test_a_prompt_file_is_checked_before_anything_is_sampled(tmp_path, source, expected):
    (tmp_path / "p.jinja").write_text(source, encoding="utf-16")
    if expected is None:
        assert JudgePrompt(str(tmp_path / "p.jinja")).text(ROW, "{{ 1 }}", MESSAGES) == "sums: {{ 1 }}"
        return
    with pytest.raises(InputError, match=expected):
        JudgePrompt(str(tmp_path / "p.jinja")).check([ROW])
