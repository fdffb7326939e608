import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.megatron import without_cuda
from tests.support.megatron_loop import save_tiny
from tests.support.processes import free_address, free_port, results, spawned

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_megatron.py"


def as_torchrun_would(rank, size, port, arguments):
    without_cuda()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    sys.argv = [str(EXAMPLE), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = [line.removeprefix("step ").split(": gradient norm ") for line in printed.getvalue().splitlines()]
    return {int(step): float(norm) for step, norm in lines}


def gradient_norms(size, *arguments):
    port, arguments = free_port(), [*arguments, "--address", free_address()]
    with spawned([None] * size) as processes:
        for rank, process in enumerate(processes):
            process.start(as_torchrun_would, rank, size, port, arguments)
        return results(processes)[0]


def test_the_example_resumes_on_another_layout(tmp_path):
    folder = save_tiny("llama", tmp_path / "model")
    unbroken = gradient_norms(1, folder, "--steps=2", "--checkpoint", tmp_path / "unbroken")
    gradient_norms(2, folder, "--steps=1", "--checkpoint", tmp_path / "broken")
    resumed = gradient_norms(2, folder, "--steps=2", "--pp=2", "--checkpoint", tmp_path / "broken")
    assert resumed == {2: pytest.approx(unbroken[2], rel=3e-3)}
