"""A row's images, in the forms that datasets store them. Nothing is fetched over the network."""

import base64
import io
import os
import re
import stat
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.base import extras
from shardwise.base.sizes import format_bytes
from shardwise.errors import InputError
from shardwise.rl.data.limits import MAX_IMAGE_PIXELS, MAX_ROW_BYTES

MARKER = "<image>"
Stored = bytes | Path

_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")
_ORIENTATION = 0x0112  # EXIF's tag
_WHITE = (255, 255, 255, 255)


def is_held_by(part: dict[str, Any]) -> bool:
    """Whether a message's image part has its image, and does not just mark the place of one."""
    return any(part.get(key) for key in _KEYS)


def locate(value: object, beside: Path, where: str) -> Stored:
    while isinstance(value, dict):
        key = next((key for key in _KEYS if value.get(key)), "")
        value = f"data:;base64,{value[key]}" if key == "base64" else value.get(key)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or re.match(r"(?!file:)\w+://", value):
        raise InputError(f"{where}: an image is a file's path, its bytes or a data URL, not {value!r:.60}")
    if not value.startswith("data:"):
        return beside / os.path.expanduser(value.removeprefix("file://"))  # noqa: PTH111 (it raises for no name)
    try:
        return base64.b64decode(value.partition(",")[2])
    except ValueError:
        raise InputError(f"{where}: an image's data URL is not base64") from None


def read(stored: Stored, where: str) -> bytes:
    """The bytes of the image's file."""
    if isinstance(stored, bytes):
        return stored
    try:
        status = stored.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_ROW_BYTES:
            return stored.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"{where}: cannot read {stored}: {getattr(error, 'strerror', None) or error}") from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{where}: cannot read {stored}: it is not a file")
    raise InputError(f"{where}: {stored} is larger than the limit of {format_bytes(MAX_ROW_BYTES)}")


def check(stored: Stored, where: str) -> tuple[int, int]:
    """Make sure that the image is whole, as cheaply as its format allows. Returns its size when upright."""
    pillow = extras.load("PIL.Image", "vision", f"the image in {where}")
    data, name = read(stored, where), stored if isinstance(stored, Path) else "the image"
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(io.BytesIO(data)) as image:
            width, height = image.size
            if width * height > MAX_IMAGE_PIXELS:
                raise pillow.DecompressionBombError
            orientation = pillow.Image.getexif(image).get(_ORIENTATION)  # PNG's own method would decode it
            if image.format == "PNG":
                image.verify()  # only this format has checksums
            else:
                image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
                image.load()
    except pillow.DecompressionBombError:
        raise InputError(f"{where}: {name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:  # Pillow's decoders share no kind of error
        raise InputError(f"{where}: cannot read {name}: it is not a whole image file") from None
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)


def decode(data: bytes) -> Any:
    """The image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.mode in ("RGBA", "LA", "PA") or image.info.get("transparency") is not None:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image.convert("RGB")


def _in_8_bits(image: Any) -> Any:
    """Pillow would clip at 255, which leaves a 16-bit image white. Wider modes name no range, so the values tell it."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    highest = float(values.max())
    if image.mode.startswith("I;16") or highest > 255:
        white = max(highest, 65535)
    else:
        white = 1 if image.mode == "F" and highest <= 1 else 255
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
