"""Open a release in block-scaled fp8 or in MXFP4 as if its files held the dequantised tensors.

Each such tensor is given a place beyond the end of its file. So renaming, splitting and exporting treat it like any
other, and only reading knows the difference.
"""

from math import prod
from typing import Any

from msgspec.structs import replace

from shardwise.errors import InputError
from shardwise.weights.checkpoint import safetensors
from shardwise.weights.checkpoint.places import Place
from shardwise.weights.checkpoint.stored import QuantisedTensor, StoredFile, StoredPiece
from shardwise.weights.layout import Box, Piece

CONFIG_KEY = "quantization_config"
FP8, MXFP4 = "fp8", "mxfp4"
_FP8_SCALES, _FP8_INPUT_SCALES = "_scale_inv", "activation_scale"
_FP8_BLOCK = (128, 128)
_MXFP4_VALUES, _MXFP4_SCALES = "_blocks", "_scales"
_MXFP4_BLOCK = 32
_DEQUANTISED_DTYPE = "bfloat16"  # as an export takes it; a reader in fp32 gets the unrounded products


def settings_of(path: Place) -> dict[str, Any]:
    """What the config of a model's folder, or beside one of its files, says about quantisation. Empty for none."""
    file = (path.parent if path.is_file() else path) / "config.json"
    config = safetensors.read_json(file) if file.is_file() else {}
    settings = config.get(CONFIG_KEY) or (config.get("text_config") or {}).get(CONFIG_KEY) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{file}: {CONFIG_KEY} is not an object")
    return settings


def refuse_other_methods(path: Place) -> None:
    """Raise if the model is quantised in a way that is not read."""
    settings = settings_of(path)
    if settings and not _is_readable(settings):
        raise InputError(
            f"{path} is quantised with {_method_of(settings)}, and only block-scaled fp8 and mxfp4 are read; "
            "use the model's bf16 release"
        )


def is_dequantised(path: Place) -> bool:
    """Whether the model is quantised in one of the ways that are read."""
    return _is_readable(settings_of(path))


def open_dequantised(path: Place) -> list[StoredFile]:
    """As `safetensors.open_weights`, with one dequantised tensor in place of each pair of values and scales."""
    files = safetensors.open_weights(path)  # type: ignore[type-var]
    if not any(is_raw(piece) for file in files for piece in file.pieces):
        return files
    if not _is_readable(settings := settings_of(path)):
        return files
    # A tensor's scales may be in another file than its values.
    alone = {stored.piece.name: StoredFile(file.path, [stored]) for file in files for stored in file.stored}
    if _method_of(settings) == FP8:
        block = _block_in(settings, files[0].path)
        found = {name: _of_fp8(name, alone, block) for name, file in alone.items() if is_fp8(file.pieces[0])}
        consumed = {name for name in alone if name.endswith(_FP8_INPUT_SCALES)}
    else:
        found = {name: _of_mxfp4(name, alone) for name in alone if name.endswith(f"_proj{_MXFP4_VALUES}")}
        consumed = set()
    consumed |= {tensor.scales.pieces[0].name for tensor in found.values()}
    return [_extended(file, found, consumed) for file in files]


def is_fp8(piece: Piece) -> bool:
    return piece.dtype.startswith("float8")


def is_raw(piece: Piece) -> bool:
    """Whether this is a tensor's quantised values, as a release stores them."""
    return is_fp8(piece) or (piece.dtype == "uint8" and piece.name.endswith(_MXFP4_VALUES))


def _method_of(settings: dict[str, Any]) -> str:
    if settings.get("expert_dtype", FP8) != FP8:
        return f"{settings['expert_dtype']} experts"
    older_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return str(settings.get("quant_method") or ("bitsandbytes" if older_bitsandbytes else "an unnamed method"))


def _is_readable(settings: dict[str, Any]) -> bool:
    return _method_of(settings) in (FP8, MXFP4)


def _block_in(settings: dict[str, Any], file: Place) -> tuple[int, ...]:
    block = settings.get("weight_block_size") or _FP8_BLOCK
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not (is_pair and all(isinstance(length, int) and length > 0 for length in block)):
        raise InputError(f"{file.parent}: the config's weight_block_size is {block!r}, and not two numbers from 1")
    return tuple(block)


def _of_fp8(name: str, alone: dict[str, StoredFile], usual: tuple[int, ...]) -> QuantisedTensor:
    """The blocks are the config's, of which the last may be short. Else the scales divide the matrix evenly."""
    values, scales = alone[name], _scales_of(name, name + _FP8_SCALES, alone, "fp8, but not in blocks,")
    shape, given = values.pieces[0].shape, scales.pieces[0].shape
    grid = (1,) * len(shape) if prod(given) == 1 else given
    block = (*(1 for _ in shape[:-2]), *usual)
    if len(shape) < 2 or len(grid) != len(shape) or not all(grid):
        raise _misfit(values, scales)
    if grid != tuple(-(-length // each) for length, each in zip(shape, block, strict=True)):
        if any(length % count for length, count in zip(shape, grid, strict=True)):
            raise _misfit(values, scales)
        block = tuple(length // count for length, count in zip(shape, grid, strict=True))
    return QuantisedTensor(name, values, _reshaped(scales, grid), block)


def _of_mxfp4(name: str, alone: dict[str, StoredFile]) -> QuantisedTensor:
    """The values are [experts, outputs, blocks of inputs, bytes], and the model has [experts, inputs, outputs]."""
    plain_name = name.removesuffix(_MXFP4_VALUES)
    values, scales = alone[name], _scales_of(name, plain_name + _MXFP4_SCALES, alone, "mxfp4")
    shape, grid = values.pieces[0].shape, scales.pieces[0].shape
    dtypes = {values.pieces[0].dtype, scales.pieces[0].dtype}
    if len(grid) != 3 or shape != (*grid, _MXFP4_BLOCK // 2) or dtypes != {"uint8"}:
        raise _misfit(values, scales)
    rows_of_bytes = _reshaped(values, (*shape[:2], shape[2] * shape[3]))
    return QuantisedTensor(plain_name, rows_of_bytes, scales, (1, 1, _MXFP4_BLOCK), is_mxfp4=True)


def _scales_of(name: str, scales_name: str, alone: dict[str, StoredFile], method: str) -> StoredFile:
    if scales_name not in alone:
        raise InputError(f"{alone[name].path}: {name} is quantised with {method} and no file has {scales_name}")
    return alone[scales_name]


def _misfit(values: StoredFile, scales: StoredFile) -> InputError:
    one, other = (f"{each.name} ({each.dtype}, shape {each.shape})" for each in (*values.pieces, *scales.pieces))
    return InputError(f"{values.path}: {other} cannot be the scales of {one}")


def _reshaped(alone: StoredFile, shape: tuple[int, ...]) -> StoredFile:
    ((piece, start, _),) = alone.stored
    return StoredFile(alone.path, [StoredPiece.row_major(replace(piece, shape=shape, box=Box.whole(shape)), start)])


def _extended(file: StoredFile, found: dict[str, QuantisedTensor], consumed: set[str]) -> StoredFile:
    end = max((start + piece.nbytes for piece, start, _ in file.stored), default=0) + 1
    stored, quantised = [], []
    for each in file.stored:
        if tensor := found.get(each.piece.name):
            piece = Piece((tensor.name,), tensor.shape, Box.whole(tensor.shape), _DEQUANTISED_DTYPE)
            stored.append(StoredPiece.row_major(piece, end))
            quantised.append((stored[-1], tensor))
            end += piece.nbytes
        elif each.piece.name not in consumed:
            stored.append(each)
    return StoredFile(file.path, stored, quantised=quantised)
