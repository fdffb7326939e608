"""Text files in the encodings that editors and spreadsheets save."""

import gzip
import io
import logging
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError

_PLAIN_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")  # valid UTF-8, or named by a byte order mark
_GUESSED_ENCODINGS = ("utf-16-le", "utf-16-be", "cp1252")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f].{0,20}")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FENCE = re.compile(r"\s*```\w* *\n")
_GZIP = b"\x1f\x8b"
_BLOCK_BYTES = 1 << 24
_MOST_EXPANSION, _HARMLESS_BYTES = 500, 256 << 20

log = logging.getLogger(__name__)


def is_bomb(unpacked_bytes: int, stored_bytes: int) -> bool:
    return unpacked_bytes > max(_HARMLESS_BYTES, _MOST_EXPANSION * stored_bytes)


def read_text(path: Path, most_bytes: int) -> str:
    """The file's text, unpacked if it is gzipped, with Unix line ends."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > most_bytes:
                raise _too_large(path, most_bytes)
            packed = file.peek(2)[:2] == _GZIP
            if packed and file.seekable():  # measured first, so that one past a limit takes no memory
                deque(_blocks(path, file, most_bytes, packed=True), maxlen=0)
                file.seek(0)
            data = io.BytesIO()
            data.writelines(_blocks(path, file, most_bytes, packed=packed))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return _decode(path, data.getvalue()).replace("\r\n", "\n").replace("\r", "\n")


def _blocks(path: Path, file: BinaryIO, most_bytes: int, *, packed: bool) -> Iterator[bytes]:
    source = gzip.GzipFile(fileobj=file) if packed else file
    nbytes = 0
    while block := source.read(_BLOCK_BYTES):
        nbytes += len(block)
        if nbytes > most_bytes:
            raise _too_large(path, most_bytes)
        if is_bomb(nbytes, file.tell() if file.seekable() else nbytes):
            raise InputError(f"{path} unpacks to over {_MOST_EXPANSION} times its size, which is the limit")
        yield block


def _too_large(path: Path, most_bytes: int) -> InputError:
    return InputError(f"{path} is larger than the limit of {format_bytes(most_bytes)}")


def _decode(path: Path, data: bytes) -> str:
    """Decode strictly, in the encoding that chardet finds. A guess is announced, with some of what it gave."""
    import chardet

    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_PLAIN_ENCODINGS + _GUESSED_ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = found["encoding"] or "utf-8"  # it names none for text that is rich in control characters
    # One stray byte would otherwise garble every other character of a UTF-8 file.
    if encoding == "cp1252" and not data.decode(errors="ignore").isascii():
        encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if not found["encoding"]:
            raise InputError(
                f"{path} is {found['mime_type']}, and not text; save a sheet as CSV, and unpack any archive but gzip"
            ) from None
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {error.encoding}; save the file as UTF-8") from None
    if encoding in _GUESSED_ENCODINGS:
        sample = _BEYOND_ASCII.search(text)
        shown = sample[0] if sample else text[:20]
        log.warning(
            "%s is not UTF-8, so it is read as %s, as in %r; if that is wrong, save it as UTF-8", path, encoding, shown
        )
    return text


def unfenced(text: str) -> str:
    """Without the Markdown fence around all of it, as when it was pasted from a page. Lines keep their numbers."""
    if (opening := _FENCE.match(text)) and (body := text.rstrip()).endswith("\n```"):
        return "\n" * opening[0].count("\n") + body[opening.end() : -len("```")]
    return text


def encodable(text: str) -> str:
    """With any half of a surrogate pair written out, so that it can be sent and saved."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """With its control characters written out, so that they do nothing to a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
