"""The file that makes a folder a checkpoint. It is written last, and replaced in one step."""

import os
import stat
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from shardwise.errors import CheckpointError, DamagedCheckpointError, InputError
from shardwise.weights.checkpoint.places import Place, Url

NAME = "manifest.json"
FORMAT, FORMAT_VERSION = "shardwise-checkpoint", 1
DATA_FILES = "rank-*.safetensors"


class FileRecord(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")]
    segments: list[tuple[int, str]]  # length and XXH3-64, end to end; the first is the header

    @property
    def nbytes(self) -> int:
        return sum(length for length, _ in self.segments)


class Manifest(msgspec.Struct, frozen=True):
    ranks: int
    files: list[FileRecord]
    values: dict[str, Any]


class _Envelope(msgspec.Struct):
    format: str = ""
    format_version: int = 0
    checksum: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


def encode(manifest: Manifest) -> bytes:
    content = msgspec.Raw(msgspec.json.encode(manifest))
    return msgspec.json.encode(_Envelope(FORMAT, FORMAT_VERSION, _checksum(content), content))


def write(path: Path, manifest: Manifest) -> None:
    with path.open("wb") as file:
        file.write(encode(manifest))
        file.flush()
        os.fsync(file.fileno())


def read(folder: Place) -> Manifest:
    path = folder / NAME
    _require_checkpoint(folder)
    try:
        envelope = msgspec.json.decode(path.read_bytes(), type=_Envelope)
        if envelope.format != FORMAT or envelope.checksum != _checksum(envelope.content, envelope.format_version):
            raise DamagedCheckpointError(f"{path} is damaged: its checksum does not match")
        if envelope.format_version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {envelope.format_version}; upgrade shardwise to read it")
        return msgspec.json.decode(envelope.content, type=Manifest)
    except OSError as error:
        raise unreadable(path, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}") from None


def _require_checkpoint(folder: Place) -> None:
    """On a disk a save commits by naming the folder, and in a store by writing the manifest."""
    try:
        if isinstance(folder, Url):
            if (folder / NAME).is_file():
                return
            if folder.glob(DATA_FILES):
                raise InputError(f"there is no checkpoint at {folder}: it has no {NAME}, so its save did not finish")
        elif stat.S_ISDIR(folder.stat().st_mode):
            return
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise unreadable(folder, error) from None
    raise InputError(f"there is no checkpoint at {folder}")


def unreadable(path: Place, error: OSError) -> CheckpointError:
    """A missing file is damage. Any other failure to read one may pass, and says nothing about its contents."""
    if isinstance(error, FileNotFoundError):
        return DamagedCheckpointError(f"{path} is missing")
    return CheckpointError(f"cannot read {path}: {error.strerror}")


def is_foreign(folder: Place) -> bool:
    """Whether the folder has a file of our manifest's name that somebody else wrote."""
    if not (folder / NAME).exists() or any(folder.glob(DATA_FILES)):
        return False
    return not (folder / NAME).is_file() or FORMAT.encode() not in (folder / NAME).read_bytes()[:64]


def is_checkpoint(folder: Place) -> bool:
    return (folder / NAME).is_file() and not is_foreign(folder)


def _checksum(content: msgspec.Raw, version: int = FORMAT_VERSION) -> str:
    """Covers the version too, so that a flipped bit there reads as damage and not as a later format."""
    return xxhash.xxh3_64_hexdigest(f"{version}:".encode() + bytes(content))
