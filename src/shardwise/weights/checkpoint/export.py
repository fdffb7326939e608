"""Write a checkpoint's weights as a Hugging Face folder has them, in one process and within a budget."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import CheckpointError, InputError
from shardwise.weights import device
from shardwise.weights.adapters import optimizer
from shardwise.weights.checkpoint import (
    adapter,
    commit,
    contents,
    form,
    manifest,
    ranges,
    rng,
    rounding,
    safetensors,
    values,
    verify,
)
from shardwise.weights.checkpoint.form import FileTensor, Form, WeightFile
from shardwise.weights.checkpoint.original import Original, copy_box
from shardwise.weights.checkpoint.places import Place, Url, upload
from shardwise.weights.checkpoint.reading import FileSource, lanes_for, share_out
from shardwise.weights.checkpoint.stored import Segment, StoredFile
from shardwise.weights.checkpoint.writing import write_whole_tensors
from shardwise.weights.layout import Box, Piece
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.transport.lanes import Lanes

DEFAULT_FILE_BYTES = 5 * 10**9

log = logging.getLogger(__name__)


class Saved:
    """A checkpoint, as an export sees it."""

    def __init__(self, folder: Place) -> None:
        self.folder, self.manifest = folder, manifest.read(folder)
        plain = values.decode(self.manifest.values)
        self.extra: dict[str, Any] = plain[contents.EXTRA]
        self.facts: dict[str, Any] = plain.get(contents.HUGGING_FACE, {})
        self.lora = adapter.facts_in(self.extra)
        if not (self.lora or self.facts):
            raise InputError(f"{folder} does not hold a transformers model; read it with shardwise.load")
        self.files = verify.open_files(folder, self.manifest)
        pieces = (piece for file in self.files for piece in file.pieces)
        self.weights = list(filter(_is_weight, pieces))

    def own_form(self) -> Original:
        """For an export with no original to follow: peft's file for adapters, and else that of `save_pretrained`."""
        if not self.lora:
            return Original(form.of_checkpoint(self.weights, self.facts), [])
        tensors = {piece.name: self.lora.in_peft_file(piece) for piece in self.weights}
        return Original(Form([WeightFile(self.lora.WEIGHTS, {}, list(tensors.values()))]), [])


def _is_weight(piece: Piece) -> bool:
    return not piece.name.startswith((optimizer.PREFIX, rng.PREFIX))


def new_folder(out: Place) -> AbstractContextManager[Path]:
    """Gives a folder to write in, which becomes `out` once all of it is written."""
    return _uploaded_folder(out) if isinstance(out, Url) else _renamed_folder(out)


@contextmanager
def _uploaded_folder(out: Url) -> Iterator[Path]:
    """A store renames nothing, so the config comes last: without it, no reader takes the rest for a model."""
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        folder = Path(scratch, "export")
        with _renamed_folder(folder) as aside:
            yield aside
        paths = [path for path in folder.rglob("*") if path.is_file()]
        for path in sorted(paths, key=lambda path: path.name in ("config.json", adapter.AdapterFacts.CONFIG)):
            upload(path, out / str(path.relative_to(folder)))


@contextmanager
def _renamed_folder(out: Path) -> Iterator[Path]:
    out = out.resolve()
    aside = out.with_name(f".{out.name}{commit.PARTIAL}")
    try:
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir(parents=True)
        yield aside
        for path in aside.rglob("*"):
            commit.sync(path)
        commit.publish_folder(aside, out)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise CheckpointError(f"cannot write {out}: {error.strerror}{place}") from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def weights_of(
    saved: Saved, original: Original, dtype: str, budget: int, *, merge: bool, scratch: Path | None = None
) -> Iterator["ExportedWeights"]:
    """The checkpoint's weights in the original's form, once its checksums hold.

    An export reads tensor by tensor, so weights in a store are first downloaded, into a folder under `scratch`.
    """
    share = budget // (3 if merge else 2)  # for reading, for writing, and for an adapter's product
    with lanes_for(share) as lanes, tempfile.TemporaryDirectory(prefix=".download-", dir=scratch) as downloads:
        if isinstance(saved.folder, Url):
            files = _download_weights(saved, Path(downloads), share)
        else:
            files = saved.files
            verify.check_segments(verify.share_of_segments(files, 0, 1), lanes)
        yield ExportedWeights(saved, files, original, dtype, lanes, merge=merge)


def _download_weights(saved: Saved, into: Path, budget: int) -> list[StoredFile]:
    """Checked copies of the checkpoint's files, with holes where they hold no weights."""
    segments: dict[Segment, None] = {}
    for file in saved.files:
        (into / file.path.name).touch()
        for piece, start, _ in file.stored:
            if _is_weight(piece):
                segments |= dict.fromkeys(file.segments_between(start, start + piece.nbytes))

    def copy(wanted: ranges.Range, _: object) -> None:
        with (into / wanted.url.name).open("r+b") as copied:
            copied.seek(wanted.start)
            copied.writelines(wanted.chunks())

    with lanes_for(budget, source=saved.folder) as lanes:
        share_out(lanes, ranges.ranges_of_segments(segments), copy)
    return [StoredFile(into / file.path.name, file.stored) for file in saved.files]


class ExportedWeights:
    def __init__(
        self, saved: Saved, files: list[StoredFile], original: Original, dtype: str, lanes: Lanes, *, merge: bool
    ) -> None:
        self._form, self._dtype, self._lanes = original.form, dtype, lanes
        self._original_dtype = original.form.dtype
        self._trained, self._original = FileSource(files, lanes), FileSource(original.files, lanes)
        self._merger = None
        if merge:
            assert saved.lora
            self._merger = adapter.Merger(saved.lora, saved.weights, self._trained, original.form, lanes.budget)
        self._tensors = {tensor.name: tensor for tensor in original.form.tensors}
        self._outputs = {name: each.piece(dtype=self._dtype_for(each)) for name, each in self._tensors.items()}

    def write(self, folder: Path) -> None:
        """In the original's own files."""
        for file in self._form.files:
            self._write_file(folder / file.name, [self._outputs[each.name] for each in file.tensors], file.metadata)
        if self._form.index_name:
            text = self._form.index_text
            if self._nbytes != sum(tensor.piece().nbytes for tensor in self._tensors.values()):
                index = json.loads(text.removeprefix("\ufeff"))
                index["metadata"] = {**(index.get("metadata") or {}), "total_size": self._nbytes}
                text = json.dumps(index, indent=2) + "\n"
            (folder / self._form.index_name).parent.mkdir(parents=True, exist_ok=True)
            (folder / self._form.index_name).write_bytes(text.encode())

    def write_regrouped(self, folder: Path, file_bytes: int) -> None:
        """In files of the usual names, each within `file_bytes` unless one tensor is larger."""
        groups = list(_fill_groups(list(self._outputs.values()), file_bytes))
        if len(groups) == 1:
            self._write_file(folder / safetensors.SINGLE, groups[0], {})
            return
        homes: dict[str, str] = {}
        for number, group in enumerate(groups, 1):
            name = f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._write_file(folder / name, group, {})
            homes |= {piece.name: name for piece in group}
        index = {"metadata": {"total_size": self._nbytes}, "weight_map": homes}
        (folder / safetensors.INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def rounding_loss(self, before: list[StoredFile]) -> rounding.Loss | None:
        """`before` are the original's files, whole."""
        source = FileSource(before, self._lanes)
        rounded = [
            each for name, each in self._tensors.items() if each.parts and self._outputs[name].dtype == self._dtype
        ]

        def fill_before(tensor: FileTensor, box: Box, values: torch.Tensor) -> None:
            copy_box(source, tensor, box, values)

        return rounding.estimate(rounded, self._fill, fill_before, self._dtype, self._lanes.budget)

    @property
    def _nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._outputs.values())

    def _write_file(self, path: Path, pieces: list[Piece], metadata: dict[str, str]) -> None:
        overflowed = set()

        def fill(name: str, box: Box, values: torch.Tensor) -> None:
            self._fill(self._tensors[name], box, values)
            if values.dtype == torch.float16 and any(each.isinf() for each in values.aminmax()):
                overflowed.add(name)

        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole_tensors(path, pieces, metadata, fill, self._lanes.budget)
        if overflowed:
            log.warning("%s has values that are infinite in float16; bfloat16 has a wider range", min(overflowed))

    def _fill(self, tensor: FileTensor, box: Box, values: torch.Tensor) -> None:
        if self._merger or not tensor.parts:
            copy_box(self._original, tensor, box, values)
        else:
            self._trained.fill(tensor.parts_in(box, values))
        if self._merger:
            self._merger.add_to(tensor.parts_in(box, values))

    def _dtype_for(self, tensor: FileTensor) -> str:
        """The chosen dtype, except where the original or the model's class has a reason for another."""
        own, kind = tensor.dtype, DTYPES[tensor.dtype]
        if not kind.floating or kind.itemsize == 1:  # untrained fp8 values go with their scales
            return own
        same_dtype = self._dtype == self._original_dtype
        if not tensor.parts and (same_dtype or len(tensor.shape) < 2):  # a vector may be a router's bias
            return own
        set_apart = own == "float32" and own != self._original_dtype
        wanted = "float32" if set_apart or self._dtype in tensor.fp32_beside else self._dtype
        if same_dtype and wanted != own and self._is_exact_in_its_own_dtype(tensor):
            return own
        return wanted

    def _is_exact_in_its_own_dtype(self, tensor: FileTensor) -> bool:
        for box in Box.whole(tensor.shape).split(max(1, self._lanes.budget // 16)):
            exact = torch.empty(box.size, dtype=torch.float32, device=device.HOST)
            self._fill(tensor, box, exact)
            if not torch.equal(exact, exact.to(device.dtype_named(tensor.dtype)).float()):
                return False
        return True


def _fill_groups(pieces: list[Piece], most_bytes: int) -> Iterator[list[Piece]]:
    """Consecutive pieces, each group within `most_bytes` unless one piece is larger."""
    group: list[Piece] = []
    used = 0
    for piece in pieces:
        if group and used + piece.nbytes > most_bytes:
            yield group
            group, used = [], 0
        group.append(piece)
        used += piece.nbytes
    yield group
