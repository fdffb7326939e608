"""The Megatron back end with NCCL, CUDA's streams and generators, and Transformer Engine where it is installed."""

import pytest
import torch

from shardwise.rl.workers.local import LocalProcess
from tests.support import backends, megatron, models
from tests.support.backends import MEGATRON
from tests.support.processes import Process
from tests.trainer.test_megatron_backend import MODELS, ROUTING

# Transformer Engine multiplies fp32 matrices in TF32.
LIMIT = 2e-2 if torch.cuda.is_available() else 1e-4


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", "trainer.ranks=2 trainer.pp=2 trainer.offload.activations=host"),
        ("qwen2", "trainer.offload.optimizer=host trainer.offload.optimizer_fraction=0.5"),
        ("mixtral", "trainer.ranks=2 trainer.tp=2 trainer.ep=2"),
    ],
)
@pytest.mark.one_in(3)
def test_three_updates_equal_those_of_fsdp2(tmp_path, monkeypatch, architecture, settings):
    if not torch.cuda.is_available():
        monkeypatch.setenv("PYTHONPATH", megatron.environment()["PYTHONPATH"])
    models.save_tiny(architecture, tmp_path, **MODELS[architecture])
    replay = "trainer.replay_routing=true" if architecture in ROUTING else ""
    figures, launching = [], {"launcher": LocalProcess, "accelerators": torch.cuda.device_count()}
    for layout in (f"{MEGATRON} {settings} {replay}", replay):
        with Process() as process:
            arguments = tmp_path, layout, ROUTING.get(architecture)
            figures.append(process.call(backends.three_updates, *arguments, **launching))
    backends.assert_alike(*figures, LIMIT)
