"""The safetensors header, and Hugging Face's folders of such files.

The `safetensors` package maps whole files and makes new tensors. We need byte offsets, to read
single boxes into memory that exists already.
"""

import codecs
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from shardwise.errors import CheckpointError, InputError, ShardwiseError, listed
from shardwise.weights.checkpoint.places import Place, PlaceKind, for_each_file, read_range, size_of
from shardwise.weights.checkpoint.stored import StoredFile, StoredPiece
from shardwise.weights.layout import Box, Piece

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_INDEX_SUFFIX = ".safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
DTYPE_NAMES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in DTYPE_NAMES.items()}

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Decoded = TypeVar("_Decoded")


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class Index(msgspec.Struct, kw_only=True):
    metadata: dict[str, object] | None = None
    weight_map: dict[str, str]


def encode_header(pieces: Sequence[Piece], keys: Sequence[str], metadata: dict[str, str]) -> bytes:
    """The start of a file in which these pieces follow, in this order and with no gaps."""
    header: dict[str, object] = {_METADATA: {"format": "pt", **metadata}}
    start = 0
    for key, piece in zip(keys, pieces, strict=True):
        header[key] = _Entry(_CODES[piece.dtype], piece.box.size, (start, start + piece.nbytes))
        start += piece.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % _LENGTH.size)
    return _LENGTH.pack(len(text)) + text


def read_header(path: Place) -> tuple[list[StoredPiece], dict[str, str]]:
    """Each tensor of the file, whole, and the file's metadata."""
    try:
        size = size_of(path)
        opening = read_range(path, 0, min(size, _LENGTH.size))
        (length,) = _LENGTH.unpack(opening.ljust(_LENGTH.size, b"\xff"))
        if length > min(_MAX_HEADER_BYTES, size - _LENGTH.size):
            hint = "it is a Git LFS pointer" if opening == b"version " else "its header's length is impossible"
            raise InputError(f"{path} is not a whole safetensors file: {hint}")
        return decode_header(path, opening + read_range(path, _LENGTH.size, _LENGTH.size + length), size)
    except OSError as error:
        raise _unreadable(path, error) from None


def decode_header(path: Place, beginning: bytes, size: int) -> tuple[list[StoredPiece], dict[str, str]]:
    """As `read_header`, from all the bytes before the first tensor of a file of that size."""
    header = _decode(path, beginning[_LENGTH.size :], dict[str, msgspec.Raw])
    metadata = _decode(path, header.pop(_METADATA, b"null"), dict[str, str] | None)  # type: ignore[arg-type]
    stored = []
    for name, raw in header.items():
        entry = _decode(path, raw, _Entry)
        if entry.dtype not in DTYPE_NAMES:
            raise InputError(f"{path}: {name} has dtype {entry.dtype}, which is not supported")
        piece = Piece((name,), entry.shape, Box.whole(entry.shape), DTYPE_NAMES[entry.dtype])
        start, stop = (len(beginning) + offset for offset in entry.data_offsets)
        if stop - start != piece.nbytes:
            raise InputError(f"{path}: {name} has {stop - start} bytes, but its shape needs {piece.nbytes}")
        if stop > size:
            raise InputError(f"{path} is truncated: it has {size} bytes, and {name} ends at {stop}")
        stored.append(StoredPiece.row_major(piece, start))
    return stored, metadata or {}


def entry_of(folder: PlaceKind) -> PlaceKind | None:
    """The weights file or the index that transformers starts from in a model's folder, if there is one."""
    config = folder / "config.json"
    named = read_json(config).get("transformers_weights") if config.is_file() else None
    if named is None:
        return next((folder / name for name in (SINGLE, INDEX) if (folder / name).exists()), None)
    if not str(named).endswith((".safetensors", _INDEX_SUFFIX)):
        raise InputError(f"{config}: transformers_weights names {named}, which is not in the safetensors format")
    return _inside(folder, named, config)


def weight_files(folder: PlaceKind) -> list[PlaceKind]:
    """The files that hold a folder's weights, which need not be there yet. With no entry, all that it has."""
    entry = entry_of(folder)
    if entry is None:
        return sorted(folder.glob("*.safetensors"))
    if not is_index(entry):
        return [entry]
    return [_inside(folder, name, entry) for name in sorted(set(read_index(entry).weight_map.values()))]


def has_weights(folder: Path) -> bool:
    """False where only a model's other files were fetched."""
    paths = weight_files(folder)
    return bool(paths) and all(path.exists() for path in paths)


def is_index(path: Place) -> bool:
    return path.name.endswith(_INDEX_SUFFIX)


def read_index(path: Place) -> Index:
    return _decode(path, _read_without_mark(path), Index)


def open_weights(path: PlaceKind) -> list[StoredFile]:
    """The tensors of one file, or of a folder as transformers reads it."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.is_file():
        return [StoredFile(path, read_header(path)[0])]
    entry = entry_of(path)
    if entry is None and (pickled := sorted(path.glob("pytorch_model*.bin"))):
        # Any safetensors file beside it is something else, since transformers would take the pickle.
        raise InputError(
            f"{path} has no safetensors files of the model ({pickled[0].name} is a pickle, and is not read)"
        )
    files = for_each_file(lambda each: StoredFile(each, read_header(each)[0]), weight_files(path))
    if not files:
        raise InputError(f"{path} has no safetensors files")
    homes = {piece.name: file.path for file in files for piece in file.pieces}  # of two, transformers takes the last
    listed_homes = read_index(entry).weight_map if entry and is_index(entry) else {}
    if absent := [f"{name} in {file}" for name, file in listed_homes.items() if name not in homes]:
        raise InputError(f"{entry} lists tensors that are not there: {listed(absent)}")
    for file in files:
        for piece in file.pieces:
            home = homes[piece.name]
            if home != file.path and path / listed_homes.get(piece.name, "") != home:
                raise InputError(f"{piece.name} is in both {file.path} and {home}; keep or name one of them")
    return [
        file._replace(stored=[each for each in file.stored if homes[each.piece.name] == file.path]) for file in files
    ]


def _inside(folder: PlaceKind, name: str, named_by: Place) -> PlaceKind:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{named_by} names {name}, which is outside its folder")
    return folder / name


def read_json(path: Place) -> dict[str, Any]:
    """With Python's own parser, as a config may hold `Infinity`."""
    try:
        return dict(json.loads(_read_without_mark(path)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is malformed: {error}") from None


def _read_without_mark(path: Place) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Place, error: OSError) -> ShardwiseError:
    """A fault of the disk or the process is not bad input: the same call may succeed later."""
    is_input = isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError)
    return (InputError if is_input else CheckpointError)(f"cannot read {path}: {error.strerror}")


def _decode(path: Place, text: bytes | msgspec.Raw, expected: type[_Decoded]) -> _Decoded:
    try:
        return msgspec.json.decode(text, type=expected)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is malformed: {error}") from None
