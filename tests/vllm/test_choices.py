"""The nuclei and the experts that real vLLM reports."""

import pytest

from shardwise import Publisher
from tests.support import models
from tests.support.choices import WIDE, check_choices
from tests.support.processes import Process, kept
from tests.vllm.support import SIZES, start_engine
from tests.vllm.test_training import shardwise

CHANGES = SIZES | WIDE


def check_before_and_after_a_pull(architecture):
    """The prompts fill a block of the prefix cache, and take more than one step to read."""
    engine, model = kept.worker._engine, models.build(architecture, **CHANGES)
    with Publisher(model, "127.0.0.1:0") as publisher:
        for version in (1, 2):
            model.load_state_dict(models.build(architecture, seed=version, **CHANGES).state_dict())
            publisher.push(version)
            engine.pull(publisher.address, version, 30)
            check_choices(engine, model, prompt_length=140, tolerance=1e-3)
        engine.disconnect()


@pytest.mark.parametrize(
    ("architecture", "tp"), [("glm4_moe", 1), pytest.param("qwen3_moe", 2, marks=pytest.mark.all_pairs)]
)
def test_they_are_those_of_transformers(tiny, host, architecture, tp):
    options = {"transport": "tcp", "max_num_batched_tokens": 100, "max_num_seqs": 8}
    with Process(host) as engine:
        engine.call(start_engine, tiny(architecture, **CHANGES), tp=tp, records_routing=True, **options)
        engine.call(check_before_and_after_a_pull, architecture)


@pytest.mark.all_pairs
def test_a_run_follows_them(runs, tiny, host):
    settings = f"model.path={tiny('mixtral', **SIZES)} rollout.top_p=0.8 trainer.replay_routing=true rollout.stop=[a7]"
    result = shardwise(runs, host, "train", *settings.split())
    assert result.returncode == 0, result.stderr
    for line in runs.lines("run"):
        assert line["logprob_gap"] < 1e-4 < line["grad_norm"] and line["routing/changed"] == 0
