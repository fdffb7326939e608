"""Dequantising into an accelerator's memory, and the grouped products of adapters on experts."""

import torch

from shardwise.rl.model.build import on_meta
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.rl.model.settings import LoraSettings
from shardwise.weights import device
from shardwise.weights.adapters.module import materialise
from tests.support.quantised import save_release


def logits_and_gradients(folder, on, dtype):
    """Every token goes to every expert, so rounding cannot change the routing."""
    model = on_meta(folder, dtype)
    adapters = Adapters(model, LoraSettings(3, 3.0, ["experts"]), dtype)
    materialise(model, on)
    load_base(model, str(folder), 1 << 20)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in adapters.parameters():
            parameter.copy_(0.1 * torch.randn(parameter.shape))
    logits = model(torch.arange(3, 20, device=on)[None]).logits
    logits.float().square().mean().backward()
    return [each.detach().float().cpu() for each in (logits, *(each.grad for each in adapters.parameters()))]


def test_adapters_on_the_experts_of_an_fp8_release_agree_with_the_host(tiny, tmp_path):
    folder = save_release(tiny("qwen3_moe", num_experts_per_tok=3), tmp_path / "release")
    found = logits_and_gradients(folder, device.current(), torch.bfloat16)
    for ours, expected in zip(found, logits_and_gradients(folder, device.HOST, torch.float32), strict=True):
        assert torch.dist(ours, expected) < 0.1 * expected.norm()
