"""The safetensors header, and Hugging Face's folders of such files.

The `safetensors` package maps whole files and makes new tensors. We need byte offsets, to read
single boxes into memory that exists already.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from shardwise.checkpoint.stored import StoredFile, StoredPiece
from shardwise.errors import InputError, listed
from shardwise.layout import Box, Piece

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}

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


def read_header(path: Path) -> tuple[list[StoredPiece], dict[str, str]]:
    """Each tensor of the file, whole, and the file's metadata."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(_LENGTH.size)
            (length,) = _LENGTH.unpack(opening.ljust(_LENGTH.size, b"\xff"))
            if length > min(_MAX_HEADER_BYTES, size - _LENGTH.size):
                hint = "it is a Git LFS pointer" if opening == b"version " else "its header's length is impossible"
                raise InputError(f"{path} is not a whole safetensors file: {hint}")
            header = _decode(path, file.read(length), dict[str, msgspec.Raw])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    metadata = _decode(path, header.pop(_METADATA, b"null"), dict[str, str] | None)  # type: ignore[arg-type]
    stored = []
    for name, raw in header.items():
        entry = _decode(path, raw, _Entry)
        if entry.dtype not in _DTYPES:
            raise InputError(f"{path}: {name} has dtype {entry.dtype}, which is not supported")
        piece = Piece((name,), entry.shape, Box.whole(entry.shape), _DTYPES[entry.dtype])
        start, stop = (_LENGTH.size + length + offset for offset in entry.data_offsets)
        if stop - start != piece.nbytes:
            raise InputError(f"{path}: {name} has {stop - start} bytes, but its shape needs {piece.nbytes}")
        if stop > size:
            raise InputError(f"{path} is truncated: it has {size} bytes, and {name} ends at {stop}")
        stored.append(StoredPiece.row_major(piece, start))
    return stored, metadata or {}


def open_weights(path: Path) -> list[StoredFile]:
    """One file; or a folder's single file, the files of its index, or else all that it has."""
    if path.is_dir() and not (path / SINGLE).exists() and (path / INDEX).exists():
        return _open_indexed(path)
    paths = (
        [path]
        if path.is_file()
        else [path / SINGLE]
        if (path / SINGLE).exists()
        else sorted(path.glob("*.safetensors"))
    )
    if not paths:
        pickled = " (pytorch_model.bin is a pickle, and is not read)" if any(path.glob("pytorch_model*.bin")) else ""
        raise InputError(f"{path} has no safetensors files{pickled}" if path.exists() else f"{path} does not exist")
    files = [StoredFile(each, read_header(each)[0]) for each in paths]
    homes: dict[str, Path] = {}
    for file in files:
        for piece in file.pieces:
            if homes.setdefault(piece.name, file.path) != file.path:
                raise InputError(f"{piece.name} is in both {homes[piece.name]} and {file.path}; name one file")
    return files


def _open_indexed(folder: Path) -> list[StoredFile]:
    homes = _decode(folder / INDEX, (folder / INDEX).read_bytes().removeprefix(b"\xef\xbb\xbf"), Index).weight_map
    files, found = [], set()
    for name in sorted(set(homes.values())):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{folder / INDEX} names {name}, which is outside its folder")
        stored = [each for each in read_header(folder / name)[0] if homes.get(each.piece.name, name) == name]
        found |= {each.piece.name for each in stored}
        files.append(StoredFile(folder / name, stored))
    if absent := [f"{name} in {file}" for name, file in homes.items() if name not in found]:
        raise InputError(f"{folder / INDEX} lists tensors that are not there: {listed(absent)}")
    return files


def _decode(path: Path, text: bytes | msgspec.Raw, expected: type[_Decoded]) -> _Decoded:
    try:
        return msgspec.json.decode(text, type=expected)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is malformed: {error}") from None
