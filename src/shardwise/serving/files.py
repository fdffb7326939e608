"""Which tensors a model's files have, as vLLM finds the files. Their values come from a publisher."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_tying import maybe_retie_word_embeddings
from vllm.transformers_utils.config import get_safetensors_params_metadata

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import InputError
from shardwise.serving.weights.base import Weights, round_of
from shardwise.weights.adapters.describe import Description
from shardwise.weights.adapters.tracing import UntraceableError, trace
from shardwise.weights.checkpoint import conversions, quantised, ties
from shardwise.weights.checkpoint.reading import lanes_for, read_copies
from shardwise.weights.checkpoint.safetensors import DTYPE_NAMES, open_weights
from shardwise.weights.layout import Box, Directory, Holding, Piece, plan

_IGNORED_BY_EVERY_CLASS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


def read_headers(model: str, revision: str | None, download_dir: str | None, *, dequantised: bool = False) -> Holding:
    """`model` is a folder or a name on the hub, from which no more than the headers is fetched.

    With `dequantised`, a folder in fp8 or MXFP4 has the tensors of its bf16 release.
    """
    if Path(model).is_dir():
        return _read_folder(Path(model), dequantised)
    pieces = []
    for name, entry in get_safetensors_params_metadata(model, revision=revision).items():
        if entry["dtype"] not in DTYPE_NAMES:
            raise InputError(f"{model}: {name} has dtype {entry['dtype']}, which is not supported")
        shape = tuple(entry["shape"])
        pieces.append(Piece((name,), shape, Box.whole(shape), DTYPE_NAMES[entry["dtype"]]))
    if pieces:
        return pieces
    try:  # the hub is out of reach, and vLLM has looked only in the usual cache
        folder = snapshot_download(
            model, revision=revision, cache_dir=download_dir, allow_patterns="*.safetensors", local_files_only=True
        )
    except OSError:
        raise InputError(f"the safetensors files of {model} are neither on the hub nor downloaded") from None
    return _read_folder(Path(folder), dequantised)


def fill_dequantised(weights: Weights, folder: Path, budget: int) -> None:
    """Give the model the values of its quantised files, in the way that a pull would give it a publisher's."""
    files = [file.with_experts_apart() for file in quantised.open_dequantised(folder)]
    directory = Directory.of(file.pieces for file in files)
    rounds, taken = weights.rounds(budget)
    with torch.no_grad():
        weights.begin()
        for each in (round_of(weights.in_place(), finish=lambda: None), *rounds):
            each.begin()
            with lanes_for(budget - taken, each.landings) as lanes:  # which first waits for the device
                read_copies(files, plan(directory, each.pieces), Description(each.pieces, each.landings), lanes)
            each.finish()
        weights.finish()


def settle_tying(model: Any, config: Any, files: Holding) -> Holding:
    """For a tied model whose files have a head all the same. Returns the tensors that are still wanted.

    vLLM would tie the head again if the loaded values were equal, and dummy values always are.
    """
    if not config.word_embeddings_untied_by_checkpoint:
        return files
    heads = [layer for layer in model.modules() if isinstance(layer, ParallelLMHead) and hasattr(layer, "weight")]
    before = [head.weight for head in heads]
    if _head_is_the_embedding(Path(config.model), config.architectures):
        for parameter in model.parameters():
            if any(parameter.shape == weight.shape for weight in before):
                parameter.data.zero_()
        maybe_retie_word_embeddings(model, config)
    config.word_embeddings_untied_by_checkpoint = False
    if all(head.weight is weight for head, weight in zip(heads, before, strict=True)):
        return files
    return [piece for piece in files if not piece.name.endswith("lm_head.weight")]


def without_unused(model: Any, config: Any, files: Holding) -> Holding:
    """Leave out what neither transformers nor vLLM loads, such as layers for multi-token prediction.

    transformers' patterns are not enough: they also match real layers of a family's deeper models.
    """
    patterns = list(_IGNORED_BY_EVERY_CLASS)
    for architecture in config.architectures:
        kind = getattr(transformers, architecture, None)
        patterns += getattr(kind, "_keys_to_ignore_on_load_unexpected", None) or ()
    ignored = re.compile("|".join(patterns))
    return [piece for piece in files if not ignored.search(piece.name) or _is_loaded(model, piece)]


def _head_is_the_embedding(folder: Path, architectures: list[str]) -> bool:
    """False where that cannot be told, since two matrices are always right."""
    kinds = [getattr(transformers, name) for name in architectures if hasattr(transformers, name)]
    if not (kinds and folder.is_dir()):
        return False
    with torch.device("meta"):
        model = kinds[0](kinds[0].config_class.from_pretrained(folder))
    stored = conversions.in_model_terms(quantised.open_dequantised(folder), model)
    return not ties.untie_what_differs(model, stored, parse_budget(DEFAULT_BUDGET))


def _is_loaded(model: Any, piece: Piece) -> bool:
    try:
        trace(model.load_weights, [piece], {})  # with no targets, any copy is untraceable
    except UntraceableError:
        return True
    return False


def _read_folder(folder: Path, dequantised: bool) -> Holding:
    files = quantised.open_dequantised(folder) if dequantised else open_weights(folder)
    return [piece for file in files for piece in file.pieces]
