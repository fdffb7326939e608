import signal
import subprocess
from functools import wraps
from pathlib import Path

import psutil
import pytest
import torch

from shardwise.rl.trainer.fsdp.backend import TrainedBackend
from tests.support.runs import REWARDS, alive
from tests.sync.support import until


def as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 75)])
@pytest.mark.one_in(2)
def test_the_installed_command_leaves_nothing_behind(runs, number, code):
    command = runs.command("run", "run.steps=99999", f"reward={REWARDS}:with_alarm")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as driver:
        try:
            until(lambda: runs.lines("run"), 120)
            workers = psutil.Process(driver.pid).children(recursive=True)
            listening = {c.laddr.ip for each in workers for c in each.net_connections() if c.status == "LISTEN"}
            mapped = {each.path for process in workers for each in process.memory_maps()}
            for process in [driver, *(workers if number == signal.SIGTERM else ())]:
                process.send_signal(number)
            out, err = driver.communicate(timeout=10)
        finally:
            driver.kill()
    until(lambda: not alive(workers), 5)
    assert (driver.returncode, len(workers), listening) == (code, 3, {"127.0.0.1"})
    assert (out, "noise from the reward" in err, "Traceback" in err) == ("", True, False)
    assert mapped.isdisjoint(map(str, Path("/dev/shm").iterdir()))


def allocate_too_much():
    @wraps(TrainedBackend.forward_backward)
    def step(*_):
        torch.empty(1 << 60, dtype=torch.uint8)

    TrainedBackend.forward_backward = step


def test_out_of_memory_says_what_holds_it_and_what_to_set(runs):
    outcome = runs.attempt("run", prepare=allocate_too_much)
    assert outcome.code == 1
    for words in (
        "trainer rank 0 ran out of memory",
        "master weights",
        "trainer.offload.optimizer",
        "micro_batch_tokens",
    ):
        assert words in outcome.err


def test_a_folder_that_is_not_a_run_is_left_alone(runs):
    (runs.root / "mine").mkdir()
    (runs.root / "mine" / "config.yaml").write_text("mine")
    assert runs.attempt("mine").code == 2
    assert [path.read_text() for path in (runs.root / "mine").iterdir()] == ["mine"]
