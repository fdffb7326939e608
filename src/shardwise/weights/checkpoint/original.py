"""What an export needs of the files that a run began with, and a copy of it that outlives them."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from shardwise.errors import InputError
from shardwise.weights.adapters.describe import Description
from shardwise.weights.checkpoint import commit, form, quantised, safetensors
from shardwise.weights.checkpoint.form import FileTensor, Form
from shardwise.weights.checkpoint.reading import FileSource, lanes_for
from shardwise.weights.checkpoint.stored import StoredFile
from shardwise.weights.checkpoint.writing import write_whole_tensors
from shardwise.weights.device import dtype_name
from shardwise.weights.layout import Box

_FORM, _UNTRAINED = "form.json", "untrained.safetensors"


class Original(NamedTuple):
    form: Form
    files: list[StoredFile]  # which hold at least the tensors that are not trained


def of_folder(folder: Path, model: Any) -> Original:
    """`model` is built from the folder in bf16, and may be on the meta device."""
    return Original(form.of_folder(folder, model), quantised.open_dequantised(folder))


def copy_box(source: FileSource, tensor: FileTensor, box: Box, values: torch.Tensor) -> None:
    """Fill `values` with a box of the tensor as the original's files have it."""
    source.fill(Description([tensor.piece(box, dtype_name(values.dtype))], [values]))


def keep(original: Original, folder: Path, budget: int) -> None:
    """Write the form and the untrained tensors to a new folder, which appears whole or not at all."""
    aside = folder.with_name(folder.name + commit.PARTIAL)
    aside.mkdir()
    untrained = {tensor.name: tensor for tensor in original.form.untrained}
    with lanes_for(budget // 2) as lanes:
        source = FileSource(original.files, lanes)
        write_whole_tensors(
            aside / _UNTRAINED,
            [tensor.piece() for tensor in untrained.values()],
            {},
            lambda name, box, values: copy_box(source, untrained[name], box, values),
            budget // 2,
        )
    (aside / _FORM).write_bytes(msgspec.json.encode(original.form))
    for path in aside.iterdir():
        commit.sync(path)
    commit.publish_folder(aside, folder)


def read_kept(folder: Path) -> Original:
    try:
        kept = msgspec.json.decode((folder / _FORM).read_bytes(), type=Form)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {folder / _FORM}: {error}") from None
    return Original(kept, safetensors.open_weights(folder / _UNTRAINED))
