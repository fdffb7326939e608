"""Read the folders of `torch.distributed.checkpoint` as holders of pieces."""

import io
import os
import pickle
import struct
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import torch

from shardwise.errors import InputError, listed
from shardwise.weights import device
from shardwise.weights.adapters import experts
from shardwise.weights.adapters.module import plain_names
from shardwise.weights.checkpoint.places import Place
from shardwise.weights.checkpoint.stored import StoredFile, StoredPiece
from shardwise.weights.layout import Box, Holding, Piece

_METADATA = ".metadata"
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field
_DCP = "torch.distributed.checkpoint"
_RECORDS = {
    *((f"{_DCP}.metadata", f"{kind}Metadata") for kind in ("", "TensorStorage", "BytesStorage", "ChunkStorage")),
    *((f"{_DCP}.metadata", name) for name in ("TensorProperties", "MetadataIndex", "StorageMeta")),
    (f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING"),
    (f"{_DCP}.filesystem", "_StorageInfo"),
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
    ("collections", "OrderedDict"),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _RECORDS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which has no place in a checkpoint")


def is_folder(path: Place) -> bool:
    return (path / _METADATA).is_file()


def open_folder(folder: Path, wanted: Holding) -> list[StoredFile]:
    """The chunks under the one key, such as `model.`, that has the wanted tensors."""
    try:
        with (folder / _METADATA).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        tensors = {key: each for key, each in metadata.state_dict_metadata.items() if hasattr(each, "chunks")}
        places = {(index.fqn, tuple(index.offset or ())): place for index, place in metadata.storage_data.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"cannot read {folder / _METADATA}: {error}") from None

    names = plain_names(tensors)
    prefix = _prefix(folder, {names[key]: tuple(each.size) for key, each in tensors.items()}, wanted)
    by_file: dict[str, list[StoredPiece]] = defaultdict(list)
    for key, tensor in tensors.items():
        for chunk in tensor.chunks if names[key].startswith(prefix) else ():
            place = places[key, tuple(chunk.offsets)]
            box, dtype = Box(tuple(chunk.offsets), tuple(chunk.sizes)), device.dtype_name(tensor.properties.dtype)
            piece = Piece((names[key].removeprefix(prefix),), tuple(tensor.size), box, dtype)
            by_file[place.relative_path].append(_locate(folder, place, piece))
    return [StoredFile(folder / name, stored) for name, stored in by_file.items()]


def _prefix(folder: Path, shapes: dict[str, tuple[int, ...]], wanted: Holding) -> str:
    found: dict[str, set[int]] = defaultdict(set)
    positions = {name: position for position, piece in enumerate(wanted) for name in piece.names}
    for key, shape in shapes.items():
        piece = Piece((key,), shape, Box.whole(shape), "float32")
        for name in (
            [part.piece.name for part in experts.unstack(piece)]
            if experts.is_stacked(piece.name, piece.shape)
            else [key]
        ):
            for cut in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
                if name[cut:] in positions:
                    found[name[:cut]].add(positions[name[cut:]])
    most = max(map(len, found.values()), default=0)
    best = [prefix for prefix, held in found.items() if len(held) == most]
    if len(best) > 1 and "" not in best:
        raise InputError(
            f"{folder} has these tensors under {listed(best)}; choose with rename=lambda name: {best[0]!r} + name"
        )
    return min(best, default="")


def _locate(folder: Path, place: Any, piece: Piece) -> StoredPiece:
    """Each chunk is a `torch.save` archive, whose one storage lies in it uncompressed."""
    path = folder / Path(place.relative_path).name
    try:
        with path.open("rb") as file:
            window = _FileRange(file, place.offset, place.length)
            archive = zipfile.ZipFile(window)
            (record,) = (each for each in archive.infolist() if each.filename.endswith("/data/0"))
            window.seek(record.header_offset)
            skipped = _ZIP_LOCAL_HEADER.size + sum(_ZIP_LOCAL_HEADER.unpack(window.read(_ZIP_LOCAL_HEADER.size)))
            window.seek(0)
            tensor = torch.load(window, map_location="meta", weights_only=True)  # type: ignore[arg-type]
    except Exception as error:
        raise InputError(f"cannot read {piece.name} from {path} (damaged, or compressed?): {error}") from None
    start = place.offset + record.header_offset + skipped + tensor.storage_offset() * piece.itemsize
    return StoredPiece(piece, start, tensor.stride())


class _FileRange(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")[: max(0, self._length - self._position)]
        count = os.preadv(self._file.fileno(), [room], self._start + self._position)
        self._position += count
        return count
