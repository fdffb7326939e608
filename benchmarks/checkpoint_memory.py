"""Peak resident memory, mapped pages included: of loading a model, and of training with moments on disk."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from base import QUICKSTART
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

import shardwise
from tests.support import memory, models

BUDGET = 64 << 20
LOADERS = ["shardwise.load", "HuggingFaceStorageReader", "set_model_state_dict", "from_pretrained"]


def make_model(folder: Path) -> None:
    """A Llama of 2 GiB in fp32."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "vocab_size": 30720}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1)
    model.save_pretrained(folder)


def load_rise(loader: str, folder: Path) -> tuple[int, int]:
    """The rise of this rank's peak while it builds and loads the model, and its shards."""
    models.shard(models.build())  # imports and first uses are no part of the load
    with memory.resident_rise() as rise:
        if loader == "from_pretrained":
            model = models.shard(transformers.AutoModelForCausalLM.from_pretrained(folder))
        else:
            model = models.shard(models.on_meta(folder))
        if loader == "shardwise.load":
            shardwise.load(model, folder, budget=BUDGET)
        elif loader == "HuggingFaceStorageReader":
            dcp.load(
                model.to_empty(device="cpu").state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder))
            )
        elif loader == "set_model_state_dict":
            full = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict() if not dist.get_rank() else {}
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(model.to_empty(device="cpu"), full, options=options)
        shards = [parameter.to_local() for parameter in model.parameters()]
        assert all(shard.min() == 1 == shard.max() for shard in shards)
    return rise.bytes, sum(shard.nbytes for shard in shards)


def training_peak(tier: str, folder: Path) -> tuple[int, int]:
    """The trainer's peak over three steps of the quick start, and the size of its moments."""
    settings = [f"run.dir={folder / tier}", f"trainer.offload.optimizer={tier}", "run.steps=3", "data.val=null"]
    subprocess.run([sys.executable, "-m", "shardwise", "train", QUICKSTART, *settings], check=True, capture_output=True)
    lines = [json.loads(line) for line in (folder / tier / "metrics.jsonl").read_text().splitlines()]
    peak = max(value for line in lines for key, value in line.items() if key.startswith("memory/"))
    return peak, 2 * lines[0]["sync/bytes"]
