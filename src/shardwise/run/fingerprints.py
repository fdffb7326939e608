"""Notice when a run's model or data are not the ones that it began with."""

from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from shardwise.model.files import companions

if TYPE_CHECKING:  # the command line imports this module, and must stay quick
    from shardwise.run.inputs import Inputs

_VALIDATION = "the file data.val"
_BLOCK = 1 << 20
_MOST_WEIGHT_BLOCKS = 1024


def of_inputs(inputs: "Inputs") -> dict[str, str]:
    """Weights beyond 1 GiB a file are sampled evenly: any training changes nearly all their blocks."""
    folder, lora = inputs.model_folder, inputs.config.lora
    weights = {f"the model's {path.name}": _hash(path, _MOST_WEIGHT_BLOCKS) for path in folder.glob("*.safetensors")}
    others = {f"the model's {path.name}": _hash(path) for path in companions(folder)}
    data = {f"the file {key}": "+".join(map(_hash, files)) for key, files in inputs.data_files.items() if files}
    adapters = {"the lora settings": f"{lora.rank} {lora.alpha} {sorted(lora.targets)}"} if lora.rank else {}
    return data | weights | others | adapters


def differences(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Validation may be added or dropped, but rewards on two different files could not be compared."""
    names = (before.keys() | now.keys()) - ({_VALIDATION} - (before.keys() & now.keys()))
    return sorted(name for name in names if before.get(name) != now.get(name))


def _hash(path: Path, most_blocks: int | None = None) -> str:
    size = path.stat().st_size
    digest = xxhash.xxh3_64(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK, size // most_blocks) if most_blocks else _BLOCK):
            file.seek(offset)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()
