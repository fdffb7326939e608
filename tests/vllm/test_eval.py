"""`shardwise eval` in the main environment, with vLLM in this one."""

import json
import subprocess

import pytest

from tests.vllm.test_training import MAIN, shardwise


@pytest.mark.all_pairs
@pytest.mark.parametrize("settings", ["model.dtype=float32", "lora.rank=4 model.dtype=bfloat16"])
def test_a_run_repeats_its_validation(runs, host, settings):
    validated = [f"data.val={runs.data}", "val.temperature=1", "val.n=2", "run.steps=2", "optim.lr=0.03"]
    trained = shardwise(runs, host, "train", *validated, *settings.split())
    assert trained.returncode == 0, trained.stderr
    result = subprocess.run(host.command(MAIN, "eval", runs.root / "run"), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    first, last = runs.lines("run", "validation.jsonl")
    assert json.loads(result.stdout) == last != first | {"step": 2}
