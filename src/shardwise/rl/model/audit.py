"""Hold a model's folder against what `from_pretrained` would make of it: nothing in it goes unread in silence."""

import json
import logging
from pathlib import Path
from typing import Any

from shardwise.errors import InputError, LayoutError, listed
from shardwise.rl.model.files import ADAPTER_CONFIG, read_generation_config
from shardwise.weights.checkpoint import dcp, manifest, original, safetensors
from shardwise.weights.checkpoint.assets import survey
from shardwise.weights.checkpoint.original import Original

# What `generate` would apply, with the values that change nothing.
_SAMPLING_SETTINGS = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("top_k", "min_p", "no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("stop_strings", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
}

log = logging.getLogger(__name__)


def refuse_other_models(folder: Path) -> None:
    """Raise if the folder holds something that transformers and we would not take for the same model."""
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"model.path: {folder} has an {ADAPTER_CONFIG}, so transformers would load that adapter with the weights. "
            "Merge it into them, or move it away to train without it"
        )
    if shards := sorted(folder.glob("shard-*-model-*-of-*.safetensors")):
        raise InputError(f"model.path: {shards[0]} is one rank's part of a model; consolidate those files first")
    if dcp.is_folder(folder) or ((folder / manifest.NAME).exists() and not manifest.is_foreign(folder)):
        raise InputError(f"model.path: {folder} holds a training checkpoint; export it to a folder of its own")


def open_original(folder: Path, model: Any) -> Original:
    """The folder's weight files, which must fill the model. Only their headers are read."""
    try:
        return original.of_folder(folder, model)
    except LayoutError as error:
        faults = str(error).partition("\n")[2]
        raise InputError(f"model.path: the weights in {folder} do not fit its config\n{faults}") from None


def report_unread_settings(folder: Path) -> None:
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"):
        if (folder / name).exists() and "auto_map" in json.loads((folder / name).read_bytes()):
            log.warning("the model's %s names code of its own (auto_map); transformers' classes are used instead", name)
    generation = read_generation_config(folder)
    settings = {name: getattr(generation, name, None) for name in _SAMPLING_SETTINGS}
    if unused := [name for name, value in settings.items() if value not in (None, [], _SAMPLING_SETTINGS[name])]:
        log.info("sampling follows this run's config alone, and not the model's own %s", listed(unused))


def report_unread_weights(folder: Path, found: Original, model: Any) -> None:
    if names := [tensor.name for tensor in found.form.untrained]:
        log.warning(
            "%s has no use for %d of the model's tensors, so they are not trained, and an export copies them: %s",
            *(type(model).__name__, len(names), listed(names, 3)),
        )
    read = [Path(str(file.path)) for file in found.files] + [safetensors.entry_of(folder) or folder]
    if unread := [path.name for path in survey(folder).others if not any(each.is_relative_to(path) for each in read)]:
        log.info("these in the model's folder are not read, and an export leaves them out: %s", listed(unread))
