"""A run folder made in this process, with a checkpoint of whatever weights a test likes and no workers."""

import json
from pathlib import Path

import msgspec
import torch

from shardwise import load, save
from shardwise.config import parsing
from shardwise.journal.checkpoints import PROVENANCE
from shardwise.journal.folder import RunFolder
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.run import workplace
from shardwise.run.inputs import read_inputs
from shardwise.run.preflight import examine_model
from shardwise.weights.checkpoint.adapter import EXTRA_KEY


def inputs_for(root, model, *settings):
    (root / "prompts.jsonl").write_text(json.dumps({"prompt": "1+1=?", "answer": "2"}) + "\n")
    given = [f"model.path={model}", f"data.train={root / 'prompts.jsonl'}", f"run.dir={root / 'run'}"]
    return read_inputs(parsing.parse([*given, "rollout.max_new_tokens=4", *settings]))


def begin(root, model, *settings, update=0.0, compute_dtype="float32"):
    """Leaves `root/run` at step 1, with noise of the size `update` added to all that is trained. Returns the model."""
    inputs = inputs_for(root, model, *settings)
    config, folder = inputs.config, RunFolder(Path(inputs.config.run.dir))
    try:
        provenance = workplace._begin(folder, inputs, examine_model(inputs))
    finally:
        folder.lock.release()
    extra = {PROVENANCE: msgspec.to_builtins(msgspec.structs.replace(provenance, compute_dtype=compute_dtype))}
    whole = trained = on_meta(inputs.model_folder, torch.float32)
    if config.lora.rank:
        trained = Adapters(whole, config.lora, torch.float32)
        load_base(whole, str(inputs.model_folder), 1 << 20)
        trained.initialise(0)
        extra[EXTRA_KEY] = {**msgspec.to_builtins(trained.facts), "base": config.model.path}
    else:
        load(whole, inputs.model_folder)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter.add_(update * torch.randn_like(parameter))
    save(folder.path / "checkpoints" / "step-1", model=trained, extra=extra)
    return whole
