"""The terminal, the trackers and the report."""

import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.runs import REWARDS

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J[bold]"


def test_a_resume_goes_on_in_the_same_tracked_run(runs):
    runs.train("run", "run.trackers=tensorboard,wandb", "checkpoint.every=2", f"data.val={runs.data}")
    shutil.rmtree(runs.root / "run" / "checkpoints" / "step-3")
    runs.train("run", "run.trackers=tensorboard,wandb", "run.steps=4", "optim.lr=0.01", f"data.val={runs.data}")
    board = EventAccumulator(str(runs.root / "run" / "tensorboard")).Reload()
    expected = [(line["step"], pytest.approx(line["grad_norm"])) for line in runs.lines("run")]
    assert [(event.step, event.value) for event in board.Scalars("grad_norm")] == expected
    assert board.Scalars("val/reward/mean")[0].step == 0
    parts = list((runs.root / "run" / "wandb").glob("offline-run-*/run-*.wandb"))
    assert (len(parts), len({part.name for part in parts})) == (2, 1)
    assert all(b"logprob_gap" in part.read_bytes() for part in parts)


def test_the_report_is_current_during_a_run_and_keeps_text_as_text(runs):
    from tests.sync.support import until

    runs.data.write_text(f"prompt\n{HOSTILE}\n")
    with runs.start(runs.arguments("run", "run.steps=99999", "algorithm.kl_coef=0.1")):
        until((runs.root / "run" / "report.html").exists)
        page = (runs.root / "run" / "report.html").read_text()
    for words in ("Reward", "KL to", "Entropy", "Response length", "Timeline", "host memory", "best ", "worst "):
        assert words in page
    assert "&lt;img src=x onerror=alert(1)&gt;\\x1b[2J" in page
    assert not any(each in page for each in ("<img", "<script", "<link", "http:", "https:", "\x1b"))


def on_a_terminal(command):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        with suppress(OSError):
            while block := os.read(ours, 1 << 16):
                shown += block
    os.close(ours)
    return shown.decode()


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(runs):
    assert "\x1b" not in runs.train("piped").err
    shown = on_a_terminal(runs.command("run", "run.steps=12"))
    for words in ("━", "left", "step 12/12  reward", "(generate "):
        assert words in shown


def test_text_in_a_message_stays_text(runs):
    runs.data.write_text(f"{HOSTILE}\na\n")
    error = runs.attempt("run", f"reward={REWARDS}:vowels").err
    assert ("\x1b" in error, "\\x1b[2J[bold]" in error) == (False, True)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "shardwise", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "rollout.max_new_tokens (256)" in result.stdout
    assert imported & {"torch", "transformers", "numpy", "rich", "psutil"} == set()
