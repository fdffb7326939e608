"""What a step spares a CPU: copies of the weights, page faults, a slow product, and threads that spin."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from shardwise.rl.model import linears
from shardwise.rl.workers.local import LocalProcess
from shardwise.rl.workers.placement import place
from shardwise.weights import device
from shardwise.weights.device import products
from tests.support import models
from tests.support.processes import Process, run_ranks
from tests.support.trainers import config_for, driven
from tests.trainer.test_learner import compare_with_plain, learner_for, samples

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "mlp_bias": True}


def with_onednn():
    """Its products are right on any x86 processor, also where they are not the faster ones."""
    return mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value="AVX512")


def onednn_products_in_a_checked_step(folder, options):
    with with_onednn(), mock.patch.object(products, "_product", wraps=products._product) as product:
        compare_with_plain(folder, samples(11), 40, **options)
    return sum(call.args[1].numel() >= 1 << 16 for call in product.call_args_list)


@pytest.mark.parametrize(("ranks", "options", "is_used"), [(1, {}, True), (2, {}, True), (2, {"tp": 2}, False)])
def test_onednns_products_give_the_gradient_of_transformers(tiny, ranks, options, is_used):
    folder = tiny(num_attention_heads=4, num_key_value_heads=2, **WIDE)
    assert bool(run_ranks(ranks, onednn_products_in_a_checked_step, folder, options)[0]) == is_used


def test_a_product_that_fails_its_trial_is_not_used(caplog):
    model = models.build(**WIDE)
    with with_onednn():
        assert linears.speed_up(model, device.HOST, torch.bfloat16) == 0
        with mock.patch.object(products, "linear", lambda inputs, weight, bias: inputs @ weight.T + 2 * bias):
            assert linears.speed_up(model, device.HOST, torch.float32) == 0
        assert "going on without oneDNN" in caplog.text
        assert linears.speed_up(model, device.HOST, torch.float32) >= 3


def computes_in_the_memory_that_it_holds(folder, dtype):
    learner, seen = learner_for(folder, dtype=dtype), {}
    layer = learner.sharded.model.model.layers[0].mlp.up_proj

    def note(*_):
        seen["weight"] = layer.weight.data_ptr()
        layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.update(gradient=weight.grad.data_ptr()))

    layer.register_forward_hook(note)
    learner.forward_backward([each.datum for each in samples(3)])
    held = layer.weight._local_tensor.data_ptr(), layer.weight.grad._local_tensor.data_ptr()
    return held[0] == seen["weight"], held[1] == seen["gradient"]


@pytest.mark.parametrize(("dtype", "in_place"), [("float32", True), ("bfloat16", False)])
def test_one_rank_copies_neither_weights_nor_gradients_unless_it_casts_them(tiny, dtype, in_place):
    assert run_ranks(1, computes_in_the_memory_that_it_holds, tiny(), dtype) == [(in_place, in_place)]


def in_a_real_rank(folder, environment):
    """The fewest pages that one of its updates faulted in, and how long its threads spin."""
    os.environ.pop("OMP_WAIT_POLICY", None)
    os.environ.update(environment, GLIBC_TUNABLES="")  # or a fault would bring in many pages
    data, faults = [each.datum for each in samples(3)], []
    with driven(config_for(folder), LocalProcess) as trainer:
        rank = max(psutil.Process().children(), key=lambda child: child.memory_info().rss)
        for _ in range(6):
            trainer.forward_backward(data)
            trainer.optim_step(1e-3)
            faults.append(int(Path(f"/proc/{rank.pid}/stat").read_text().rpartition(")")[2].split()[7]))
        return min(after - before for before, after in pairwise(faults)), rank.environ().get("GOMP_SPINCOUNT")


@pytest.mark.parametrize(
    ("environment", "faults_again", "spins"),
    [({}, False, "5000"), ({"MALLOC_MMAP_THRESHOLD_": "262144", "OMP_WAIT_POLICY": "PASSIVE"}, True, None)],
    ids=["by default", "as the user says"],
)
def test_a_rank_keeps_its_gradients_pages_and_spins_briefly(tiny, environment, faults_again, spins):
    pages = 256 * 36_000 * 4 // 4096  # of one gradient, which is larger than any that glibc would keep by itself
    with Process() as driver:
        faults, found = driver.call(in_a_real_rank, tiny(**WIDE | {"intermediate_size": 36_000}), environment)
    assert (faults > pages, found) == (faults_again, spins)


LONG_SLOTS = """
import psutil, torch
from shardwise.rl.generator.builtin.slots import Heads, Slots
from tests.support.memory import resident_rise
rows = psutil.virtual_memory().total // 8 // (2 << 20)
with resident_rise() as rise:
    slots = Slots([Heads(1, 1, 64, 64, torch.float32)], rows, 4096, torch.device("cpu"))
    slots.clear_up_to(64)
print(rise.bytes / slots.nbytes)
"""


def test_only_workers_on_a_cpu_get_huge_pages_and_long_slots_still_take_only_what_is_used():
    on_a_cpu, on_a_gpu = (place(1, 1, 1, 1, accelerators, None).environment for accelerators in (0, 1))
    assert (list(on_a_cpu), on_a_gpu) == (["GLIBC_TUNABLES"], {})
    printed = subprocess.check_output([sys.executable, "-c", LONG_SLOTS], env=os.environ | on_a_cpu, timeout=120)
    assert float(printed) < 0.1
