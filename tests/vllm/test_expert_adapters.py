"""Adapters on experts. vLLM computes with them only on a GPU, so here they go as far as its loader."""

import traceback
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardwise import InputError
from shardwise.rl.generator import vllm_loading
from shardwise.rl.generator.settings import WeightFiles
from shardwise.rl.model.lora import Adapters
from shardwise.rl.model.settings import LoraSettings
from tests.support import models
from tests.support.processes import Process
from tests.vllm.support import SIZES, generate, start_engine


def check_loaded_factors(folder, adapter_folder, path_in_vllm):
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.peft_helper import PEFTHelper

    model = models.on_meta(folder)
    adapters = Adapters(model, LoraSettings(2, 6.0, ["experts"]), torch.float32).to_empty(device="cpu")
    for parameter in adapters.parameters():
        torch.nn.init.normal_(parameter)
    adapters.write(adapter_folder)
    helper = PEFTHelper.from_local_dir(str(adapter_folder), None)
    loaded = LoRAModel.from_local_checkpoint(str(adapter_folder), {"experts"}, helper, device="cpu")
    manager = SimpleNamespace(model=model, _get_lora_layer_weights=lambda lora, name: lora.get_lora(name))
    layer = SimpleNamespace(local_num_experts=3, global_num_experts=3, ep_rank=0)
    LoRAModelManager._convert_3d_to_2d_moe_lora(manager, loaded, layer, path_in_vllm)

    theirs, ours = loaded.get_lora(path_in_vllm), model.model.layers[1].mlp.experts
    gate, up = ours.lora_B.gate_up_proj.chunk(2, 1)
    expected = [
        ours.lora_A.gate_up_proj,
        ours.lora_A.down_proj,
        ours.lora_A.gate_up_proj,
        gate,
        ours.lora_B.down_proj,
        up,
    ]
    assert all(map(torch.equal, [*theirs.lora_a, *theirs.lora_b], expected))
    assert theirs.scaling == 3


def test_vllm_reads_each_experts_factors_under_its_own_names(tiny, tmp_path, host):
    with Process(host) as process:
        process.call(check_loaded_factors, tiny("qwen3_moe"), tmp_path, "model.layers.1.mlp.experts")
        process.call(check_loaded_factors, tiny("mixtral"), tmp_path, "model.layers.1.block_sparse_moe.experts")


def start_unchecked(folder):
    """Returns where the first request fails."""
    with mock.patch.object(vllm_loading, "check_adapters"):
        start_engine(folder, files=WeightFiles(), lora=4, dtype="bfloat16")
    try:
        generate(0)
    except Exception:
        return traceback.format_exc()
    return ""


@pytest.mark.all_pairs
def test_on_a_cpu_a_mixture_with_adapters_is_refused_because_vllm_fails(tiny, host):
    folder = tiny("qwen3_moe", **SIZES)
    with Process(host) as engine, pytest.raises(InputError, match="on a CPU vLLM has no kernel"):
        engine.call(start_engine, folder, lora=4, dtype="bfloat16")
    with Process(host) as engine:
        assert "triton_moe.py" in engine.call(start_unchecked, folder), "if this vLLM can, the refusal should go"
