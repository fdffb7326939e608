"""Find what is wrong with the model, or with how the config would train it, before any worker starts."""

from pathlib import Path

import torch

from shardwise.rl.generator import vllm_loading
from shardwise.rl.model import audit, routing
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.lora import Adapters
from shardwise.rl.trainer.fsdp import context
from shardwise.run.companions import check_companions
from shardwise.run.footprint.layouts import lay_out_policy
from shardwise.run.footprint.outline import Outline
from shardwise.run.inputs import Inputs
from shardwise.run.origin import is_resuming
from shardwise.weights import device
from shardwise.weights.checkpoint import safetensors
from shardwise.weights.checkpoint.original import Original


def examine_model(inputs: Inputs) -> Original | None:
    """Returns what an export will need of the model's files; None in a dry run that has no weights to look at."""
    config, folder = inputs.config, inputs.model_folder
    if not is_resuming(config):  # which goes on with the model that it began with
        audit.refuse_other_models(folder)
    audit.report_unread_settings(folder)
    model = on_meta(folder, torch.bfloat16)
    original = None
    if not config.run.dry or _has_weights_to_look_at(inputs):
        original = audit.open_original(folder, model)
        audit.report_unread_weights(folder, original, model)
    if config.trainer.replay_routing:
        routing.examine(model)
    adapters = Adapters(model, config.lora, torch.float32) if config.lora.rank else None
    if adapters and config.generator.engine == "vllm":  # elsewhere than here, the engine finds out which device it has
        is_here = config.launch.backend == "local" and not config.generator.python
        vllm_loading.check_adapters(model, adapters.facts, on_a_cpu=is_here and not device.count())
    lay_out_policy(Outline(model, adapters), config)
    if config.trainer.cp > 1:
        context.rehearse(on_meta(folder, torch.bfloat16))
    if inputs.purpose != "eval":
        check_companions(inputs)
    return original


def _has_weights_to_look_at(inputs: Inputs) -> bool:
    """A folder that lacks some of its weights is at fault, but the hub's cache is completed when the run starts."""
    if Path(inputs.config.model.path).is_dir():
        return any(path.exists() for path in safetensors.weight_files(inputs.model_folder))
    return safetensors.has_weights(inputs.model_folder)
