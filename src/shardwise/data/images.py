"""A row's images, in the forms that datasets store them. Nothing is fetched over the network."""

import base64
import binascii
import io
import warnings
from pathlib import Path
from typing import Any

from shardwise import extras
from shardwise.data.limits import MAX_IMAGE_PIXELS, MAX_ROW_BYTES
from shardwise.errors import InputError
from shardwise.sizes import format_bytes

MARKER = "<image>"
Stored = bytes | Path

_KEYS = ("bytes", "image", "image_url", "url", "path")


def locate(value: object, beside: Path, where: str) -> Stored:
    while isinstance(value, dict):
        value = next((value[key] for key in _KEYS if value.get(key)), None)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or value.startswith(("http://", "https://")):
        raise InputError(f"{where}: an image is a file's path, its bytes or a data URL, not {value!r:.60}")
    if not value.startswith("data:"):
        return beside / Path(value.removeprefix("file://")).expanduser()
    try:
        return base64.b64decode(value.partition(",")[2])
    except binascii.Error:
        raise InputError(f"{where}: an image's data URL is not base64") from None


def read(stored: Stored, where: str) -> tuple[bytes, tuple[int, int]]:
    """The file's bytes and the image's size, checked without decoding it."""
    pillow = extras.load("PIL.Image", "vision", f"the image in {where}")
    name = stored if isinstance(stored, Path) else "the image"
    try:
        if isinstance(stored, Path) and stored.stat().st_size > MAX_ROW_BYTES:
            raise InputError(f"{where}: {name} is larger than the limit of {format_bytes(MAX_ROW_BYTES)}")
        data = stored.read_bytes() if isinstance(stored, Path) else stored
        with warnings.catch_warnings(action="ignore"), pillow.open(io.BytesIO(data)) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise pillow.DecompressionBombError
            image.verify()
            return data, image.size
    except pillow.DecompressionBombError:
        raise InputError(f"{where}: {name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole image file"
        raise InputError(f"{where}: cannot read {name}: {cause}") from None


def decode(data: bytes) -> Any:
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
