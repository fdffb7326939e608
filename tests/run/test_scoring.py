import http.server
import json
import os
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from shardwise.rl.generator.builtin.engine import BuiltinEngine
from tests.support.runs import REWARDS, alive
from tests.sync.support import until


@pytest.mark.parametrize(
    ("function", "code", "message"),
    [
        ("raises", 1, "prompts.jsonl, line 1: KeyError: 'absent'"),
        ("not_a_number", 1, "line 1: it gave nan"),
        ("forgets_to_return", 1, "line 1: it gave None"),
        ("hangs", 1, "line 1: it took over 1 s (scoring.timeout)"),
        ("exits", 1, "line 1: reward worker 0 exited with code 3"),
        ("vowel", 2, "did you mean vowels?"),
    ],
)
def test_a_failing_reward_is_never_a_zero(runs, function, code, message):
    started = time.time()
    settings = ["scoring.timeout=1", "data.shuffle=false", "rollout.prompts=1"]
    outcome = runs.attempt("run", f"reward={REWARDS}:{function}", *settings)
    assert (outcome.code, runs.lines("run")) == (code, [])
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    sleepers = [
        p
        for p in psutil.process_iter(["cmdline"])
        if p.info["cmdline"] == ["sleep", "601"] and p.create_time() > started - 1
    ]
    assert not alive(sleepers)


class Judge(http.server.ThreadingHTTPServer):
    """Slow; and its first answer to some texts is an error, and to others never comes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), JudgeHandler)
        self.asked, self.lock, self.faults, self.busy, self.busiest = Counter(), threading.Lock(), Counter(), 0, 0


class JudgeHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        judge, text = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        with judge.lock:
            judge.asked[text] += 1
            fault = {0: "error", 1: "silence"}.get(len(judge.asked) % 7) if judge.asked[text] == 1 else None
            judge.faults[fault] += 1
            judge.busy += 1
            judge.busiest = max(judge.busiest, judge.busy)
        time.sleep(0.1)
        with judge.lock:
            judge.busy -= 1
        if fault == "silence":
            time.sleep(5)
            return
        self.send_response(500 if fault else 200)
        self.end_headers()
        self.wfile.write(str(0.1 + 0.35 * sum(letter in "aeiou" for letter in text)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def judge():
    with Judge() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("function", "setting"), [("asks_async", "scoring.concurrency=3"), ("asks", "scoring.workers=3")]
)
def test_a_slow_flaky_judge_gives_the_run_of_a_sound_one(runs, undisturbed, judge, function, setting):
    settings = ["scoring.timeout=1", "scoring.retries=2", f"scoring.kwargs.port={judge.server_port}"]
    runs.train("run", f"reward={REWARDS}:{function}", setting, *settings)
    assert runs.results("run") == undisturbed()[0]
    assert judge.faults["error"] and judge.faults["silence"]
    assert judge.busiest in (2, 3)


def test_groups_are_dropped_up_to_the_stated_rate(runs):
    rows = [{"prompt": "a", "score": 1}, {"prompt": "b"}, {"prompt": "c", "score": 0}]
    runs.data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"reward={REWARDS}:by_row", "scoring.drop_rate=0.03"]
    outcome = runs.train("run", *settings)
    assert [(line["groups/dropped"], line["reward/mean"]) for line in runs.lines("run")] == [(1, 0.5)] * 3
    assert "line 2: KeyError: 'score'" in outcome.err
    outcome = runs.attempt("run", *settings, "run.steps=4")  # the count is in the checkpoint
    assert outcome.code == 1
    assert "failed on 4 of 12 groups, over scoring.drop_rate" in outcome.err


def wait_for_a_score_after_the_first_group():
    step, ended = BuiltinEngine.step, []

    def waiting(engine):
        if len(ended) >= 3:
            until(Path(os.environ["PIDS"], "scored").exists, 10)
        outputs = step(engine)
        ended.extend(outputs)
        return outputs

    BuiltinEngine.step = waiting


def test_a_group_is_scored_while_others_are_generated(runs):
    settings = [f"reward={REWARDS}:leaves_a_mark", "generator.batch=3"]
    outcome = runs.attempt("run", *settings, prepare=wait_for_a_score_after_the_first_group)
    assert outcome.code == 0, outcome.err
