"""Tiny models as their fp8 and MXFP4 releases would be, and what transformers makes of those."""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file

from tests.support import models


def block_scaled(weight, block):
    """Values and scales. The last blocks may be short, and scales differ widely, so that a wrong one shows."""
    grid = [-(-length // each) for length, each in zip(weight.shape, block, strict=True)]
    scales = weight.abs().max() / 440 * (1 + 7 * torch.rand(grid))
    return (weight / spread(scales, block, weight.shape)).to(torch.float8_e4m3fn), scales


def spread(scales, block, shape):
    return torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]


def save_release(source, folder, block=(8, 4)):
    """MXFP4 for gpt-oss and fp8 for the others, with the rest in bf16. All scales are in a file of their own."""
    torch.manual_seed(0)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    is_mxfp4 = json.loads((source / "config.json").read_text())["model_type"] == "gpt_oss"
    values, scales = {}, {}
    for name, tensor in sorted(models.tensors_in(source).items()):
        if is_mxfp4 and tensor.ndim == 3:
            grid = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            values[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales[f"{name}_scales"] = torch.randint(119, 123, grid, dtype=torch.uint8)
        elif not is_mxfp4 and "_proj" in name and tensor.ndim == 2:
            values[name], scales[f"{name}_scale_inv"] = block_scaled(tensor, block)
        else:
            values[name] = tensor.bfloat16()
    files = {"model-00001-of-00002.safetensors": values, "model-00002-of-00002.safetensors": scales}
    for name, tensors in files.items():
        save_file(tensors, folder / name, {"format": "pt"})
    homes = {name: file for file, tensors in files.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    settings = {"quant_method": "mxfp4"} if is_mxfp4 else {"quant_method": "fp8", "weight_block_size": block}
    models.edit_json(folder / "config.json", quantization_config=settings, dtype="bfloat16")
    return folder


def by_transformers(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype)


def save_dequantised(release, folder):
    """In fp32, by transformers."""
    shutil.copytree(release, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    config = transformers.AutoConfig.from_pretrained(release)
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    plain.load_state_dict(by_transformers(release).state_dict())
    plain.save_pretrained(folder)
    shutil.copy(release / "generation_config.json", folder)
    return folder
