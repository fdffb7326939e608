"""Megatron with Transformer Engine's layers and Adam, where it is installed, and an offload that crosses to the host.

Without a GPU it rehearses with Megatron's own layers and torch's Adam.
"""

import importlib.util

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import load, restore, save
from shardwise.weights import device
from tests.support.megatron_loop import Layout, Loop, plain_loss, save_tiny, tensors_of
from tests.support.processes import Process

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="Megatron Core is not installed")


def engine_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    return get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, True, config.qk_layernorm)


def loop_for(folder, fraction):
    with_engine = torch.cuda.is_available() and importlib.util.find_spec("transformer_engine")
    model = {"spec": engine_spec, "moe_grouped_gemm": True} if with_engine else {}
    offload = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": fraction} if fraction else {}
    return Loop(folder, Layout(), torch.bfloat16, model=model, overlap_cpu_optimizer_d2h_h2d=True, **offload)


def train_and_resume(folder, fractions):
    """Returns the loss of the files' weights."""
    on = device.select(0)
    dist.init_process_group(device.collective_backend(on), store=dist.HashStore(), rank=0, world_size=1)
    loop = loop_for(folder, 0.5)
    load(loop.state, folder)
    losses = loop.backward(0)
    loop.optimizer.step()
    save(folder / "first", model=loop.state, optimizer=loop.optimizer)
    loop.train(1)
    save(folder / "unbroken", model=loop.state, optimizer=loop.optimizer)
    for fraction in fractions:
        loop = loop_for(folder, fraction)
        restore(folder / "first", model=loop.state, optimizer=loop.optimizer)
        loop.train(1)
        save(folder / f"resumed-{fraction}", model=loop.state, optimizer=loop.optimizer)
    return sum(losses) / len(losses)


def test_a_run_goes_on_at_another_offload_fraction(tmp_path):
    fractions = (0.0, 1.0)
    with Process() as process:
        loss = process.call(train_and_resume, save_tiny("qwen3_moe", tmp_path), fractions)
    assert loss == pytest.approx(
        plain_loss(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), 0).item(), abs=0.02
    )
    first, unbroken = tensors_of(tmp_path / "first"), tensors_of(tmp_path / "unbroken")
    for fraction in fractions:
        resumed = tensors_of(tmp_path / f"resumed-{fraction}")
        for name, wanted in unbroken.items():
            assert (resumed[name] - wanted).norm() <= 0.05 * (wanted - first[name]).norm(), (fraction, name)
