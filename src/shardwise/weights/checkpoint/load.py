"""Fill a state from files, each rank reading only its own boxes."""

import os
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import InputError, LayoutError, listed
from shardwise.weights import device as devices
from shardwise.weights.adapters import huggingface
from shardwise.weights.adapters.describe import Rename, counterpart, describe
from shardwise.weights.adapters.megatron import MegatronModel
from shardwise.weights.adapters.module import derived_buffers, materialise, unwrap
from shardwise.weights.adapters.shard import State
from shardwise.weights.checkpoint import conversions, dcp, manifest, quantised, safetensors, ties, verify
from shardwise.weights.checkpoint.places import Place, Url, place_of, store_failures
from shardwise.weights.checkpoint.reading import lanes_for, read_copies
from shardwise.weights.checkpoint.stored import StoredFile
from shardwise.weights.layout import Copy, Holding, Piece, plan


def load(
    state: State,
    path: str | os.PathLike[str],
    *,
    budget: int | str = DEFAULT_BUDGET,
    rename: Rename | None = None,
    device: torch.device | str | None = None,
) -> None:
    """Fill `state` in place. No process group is used.

    Args:
        state: a module or a dict. A module may be on the meta device, sharded or not.
        path: a safetensors file, a Hugging Face folder, a checkpoint of `shardwise.save`, or a
            `torch.distributed.checkpoint` folder. All but the last may be a URL. A release in block-scaled fp8 or
            MXFP4 is dequantised, unless the state holds such values itself.
        budget: a hard limit on the buffers used.
        rename: gives a tensor's name in the files, or None to leave it out.
        device: where tensors on the meta device get their memory. By default this process's accelerator.
    """
    source, budget = place_of(path, "path"), parse_budget(budget)
    target = describe(state, rename, to_fill=True)
    target.check_unquantised()
    model = counterpart(state)
    with store_failures():
        files = _open(source, model, target.pieces)
    if isinstance(state, MegatronModel):
        ties.refuse_what_differs(model, files, budget)
    elif isinstance(state, nn.Module) and model is unwrap(state) and ties.untie_what_differs(model, files, budget):
        target = describe(state, rename, to_fill=True)
    try:
        copies = plan_load(files, model, target.pieces)
    except LayoutError:
        quantised.refuse_other_methods(source)  # which would be the cause
        raise

    # A store's bytes are checked as they are read, so there this only keeps damage away from values that exist.
    has_values = not all(view.is_meta for view in target.views)
    if any(file.segments for file in files) and (has_values or not isinstance(source, Url)):
        with lanes_for(budget, source=source) as lanes:
            verify.check_segments(verify.segments_read_by(copies, files), lanes)
    if isinstance(state, nn.Module) and _prepare(state, torch.device(device) if device else devices.current()):
        target = describe(state, rename, to_fill=True)
    target.check_in_memory()
    target.check_writable()
    if isinstance(state, MegatronModel):
        state.prepare_to_fill()
    with lanes_for(budget, target.views, source) as lanes:
        read_copies(files, copies, target, lanes)


def _open(source: Place, model: Any, wanted: Holding) -> list[StoredFile]:
    """The files at `source`, whichever kind they are, as holders of the tensors that a state has."""
    unfinished = isinstance(source, Url) and source.glob(manifest.DATA_FILES) and not safetensors.entry_of(source)
    if unfinished or manifest.is_checkpoint(source):
        return verify.open_files(source, manifest.read(source))
    if not dcp.is_folder(source):
        if any(map(quantised.is_raw, wanted)):
            return in_logical_terms(safetensors.open_weights(source), model)  # type: ignore[type-var]
        return in_logical_terms(quantised.open_dequantised(source), model)
    if isinstance(source, Url):
        raise InputError(f"{source} is a torch.distributed.checkpoint folder, which is read only from a path; copy it")
    return [file.with_experts_apart() for file in dcp.open_folder(source, wanted)]


def in_logical_terms(files: list[StoredFile], model: Any) -> list[StoredFile]:
    """Safetensors files as holders of the tensors that a state has. `model` is its transformers model, or None."""
    converted = conversions.in_model_terms(files, model) if model is not None else files
    return [file.with_experts_apart() for file in converted]


def plan_load(files: list[StoredFile], model: Any, wanted: Holding) -> list[Copy]:
    copies = plan([file.pieces for file in files], _with_tied_names(wanted, model))
    _refuse_quantised(files, [files[copy.holder].stored[copy.source].piece for copy in copies], wanted)
    return copies


def _with_tied_names(pieces: Holding, model: Any) -> list[Piece]:
    """A tied weight may be stored under either name, also where `to_empty` has untied it in memory."""
    tied = huggingface.tied_to(model)
    partners = tied | {other: name for name, other in tied.items()}
    return [replace(each, names=(*each.names, *(partners[n] for n in each.names if n in partners))) for each in pieces]


def _refuse_quantised(files: list[StoredFile], sources: Holding, wanted: Holding) -> None:
    """An fp8 weight without its scale would load as the wrong values."""
    if (fp8 := [piece.name for piece in sources if quantised.is_fp8(piece)]) and not any(map(quantised.is_fp8, wanted)):
        folder = files[0].path.parent
        quantised.refuse_other_methods(folder)
        raise InputError(f"{folder} is quantised ({listed(fp8, 2)}), and has no config.json that says how")


def _prepare(model: nn.Module, on: torch.device) -> bool:
    """Give memory to meta tensors, and values to the buffers that no file has. True if any tensor is new."""
    unset = [name for name, buffer in derived_buffers(model).items() if buffer.is_meta]
    on_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    if on_meta:
        materialise(model, on)
    computed, buffers = huggingface.compute_buffers(model), derived_buffers(model)
    if unknown := [name for name in unset if id(buffers[name]) not in computed]:
        raise LayoutError(f"no file holds the buffers {listed(unknown)}; make them on a real device, not on meta")
    return on_meta
