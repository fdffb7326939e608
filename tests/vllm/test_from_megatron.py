"""`shardwise train` with Megatron in the main environment, and vLLM in this one."""

import subprocess

import pytest

from tests.support import megatron
from tests.support.runs import Runs
from tests.vllm.test_training import MAIN, VLLM


@pytest.mark.all_pairs
def test_a_run_from_two_stages_to_two_ranks_of_vllm_learns(tmp_path, tiny, host):
    runs = Runs(tmp_path, tiny(num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=3))
    layout = "trainer.backend=megatron trainer.ranks=2 trainer.pp=2 generator.tp=2 run.steps=12 rollout.n=6"
    command = host.command(MAIN, *runs.arguments("run", *VLLM, *layout.split()))
    before = host.packets_with_no_route()
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=megatron.environment())
    assert result.returncode == 0, result.stderr
    rewards, gaps = ([line[key] for line in runs.lines("run")] for key in ("reward/mean", "logprob_gap"))
    assert max(gaps) < 1e-4
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 1
    assert host.packets_with_no_route() == before
