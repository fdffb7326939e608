"""Context and expert parallelism over NCCL, beside FSDP2's own streams."""

import pytest
import torch

from shardwise.rl.workers.local import LocalProcess
from tests.support import backends
from tests.support.processes import Process


@pytest.mark.all_pairs
def test_three_updates_equal_those_of_one_rank(tiny):
    folder, figures = tiny("qwen3_5_moe_text"), []
    launching = (
        {"launcher": LocalProcess, "accelerators": torch.cuda.device_count()} if torch.cuda.is_available() else {}
    )
    for layout in ("trainer.ranks=2 trainer.cp=2 trainer.ep=2", "trainer.ranks=1"):
        with Process() as process:
            settings = f"{layout} trainer.replay_routing=true"
            figures.append(process.call(backends.three_updates, folder, settings, (2, 4), **launching))
    backends.assert_alike(*figures, 1e-3)
