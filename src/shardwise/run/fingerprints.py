"""Notice when a run's model, data or functions are not the ones that it began with."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from shardwise.config.sections import Config
from shardwise.config.sources import sources_of
from shardwise.errors import RunError
from shardwise.weights.checkpoint.assets import EXTRA_TEMPLATES, companions
from shardwise.weights.checkpoint.safetensors import weight_files

if TYPE_CHECKING:  # the command line imports this module, and must stay quick
    from shardwise.run.inputs import Inputs

_OF_DATA, _OF_THE_MODEL = "the file ", "the model's "
_BLOCK = 1 << 20
_MOST_WEIGHT_BLOCKS = 1024


def of_inputs(inputs: "Inputs") -> dict[str, str]:
    lora = inputs.config.lora
    data = {_OF_DATA + key: fingerprint for key, fingerprint in inputs.data_fingerprints.items()}
    adapters = {"the lora settings": f"{lora.rank} {lora.alpha} {sorted(lora.targets)}"} if lora.rank else {}
    return data | of_model(inputs.model_folder) | adapters


def of_data(files: Iterable[Path | str]) -> str:
    """A text is the digest of rows that were passed from Python."""
    return "+".join(each if isinstance(each, str) else _hash(each) for each in files)


def is_of_data(name: str) -> bool:
    return name.startswith(_OF_DATA)


def is_of_validation(name: str) -> bool:
    return is_of_data(name) and name.endswith("data.val")


def of_model(folder: Path) -> dict[str, str]:
    """Of the files at the top of its folder."""
    return _of_model_files(folder, [*folder.glob("*.safetensors"), *companions(folder)])


def of_nested_files(folder: Path) -> dict[str, str]:
    """Of the model's files in subfolders."""
    nested = [path for path in weight_files(folder) if path.parent != folder and path.exists()]
    return _of_model_files(folder, [*nested, *folder.glob(EXTRA_TEMPLATES)])


def only_the_models(fingerprints: dict[str, str]) -> dict[str, str]:
    return {name: each for name, each in fingerprints.items() if name.startswith(_OF_THE_MODEL)}


def of_watched_files(config: Config) -> dict[str, str]:
    """By config key: the files of the user's own functions and template. What those import is not followed."""
    files = {}
    for source in sources_of(config).values():
        own = {key: [each.rpartition(":")[0] for each in named] for key, named in source.config.functions.items()}
        own["judge.prompt"] = [source.config.judge.prompt or ""]
        for key, paths in own.items():
            if not source.name or key in config.sources[source.name]:
                files[source.key(key)] = list(map(Path, paths))
    if config.data.template not in ("model", "raw"):
        files["data.template"] = [Path(config.data.template)]
    hashes = {key: [_hash(path) for path in paths if path.is_file()] for key, paths in files.items()}
    return {key: "+".join(each) for key, each in hashes.items() if each}


def differences(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Validation may be added or dropped, but rewards on two different files could not be compared."""
    one_sided = {name for name in before.keys() ^ now.keys() if is_of_validation(name)}
    names = (before.keys() | now.keys()) - one_sided
    return sorted(name for name in names if before.get(name) != now.get(name))


def _of_model_files(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Weights beyond 1 GiB a file are sampled evenly: any training changes nearly all their blocks."""
    found = {}
    for path in paths:
        most_blocks = _MOST_WEIGHT_BLOCKS if path.suffix == ".safetensors" else None
        found[f"{_OF_THE_MODEL}{path.relative_to(folder)}"] = _hash(path, most_blocks)
    return found


def _hash(path: Path, most_blocks: int | None = None) -> str:
    try:
        size = path.stat().st_size
        digest = xxhash.xxh3_64(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // most_blocks) if most_blocks else _BLOCK):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
