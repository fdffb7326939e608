"""The Slurm example's own logic, with small scripts in the place of Slurm's commands and of the run."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import free_port
from tests.sync.support import until

SCRIPT = Path(__file__).parents[1] / "examples/cluster/train.sbatch"
COMMANDS = {
    "scontrol": 'if [ "$1" = show ]; then echo node; else echo "$@" > requeued; fi',
    "getent": "echo 127.0.0.1",
    "srun": "true",
    "python": "echo token",
    "shardwise": "trap 'sleep 0.1; exit 75' USR1 TERM; sleep 0.3; touch started; for _ in {1..300}; do sleep 0.1; done",
}


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_the_job_queues_itself_again_at_its_time_limit_but_not_when_cancelled(tmp_path, number, requeued):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    port = next(port for port in iter(free_port, None) if 20_000 <= port < 30_000)
    slurm = {"SLURM_JOB_ID": str(port), "SLURM_JOB_NODELIST": "node"}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), **slurm}
    with (
        socket.create_server(("127.0.0.1", port)),
        subprocess.Popen(["bash", SCRIPT], cwd=tmp_path, env=environment) as job,
    ):
        until((tmp_path / "started").exists)
        job.send_signal(number)
        assert job.wait(30) == 75
    assert (tmp_path / "requeued").exists() == requeued
