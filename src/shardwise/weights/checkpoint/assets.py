"""What each file in a model's folder is to a run and to its export."""

import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from shardwise.weights.checkpoint.places import Url, size_of
from shardwise.weights.checkpoint.safetensors import entry_of, weight_files

COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".distcp"),
    *(".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite"),
)
_OF_ANOTHER_MODEL_OR_RUN = ("config.json", "origin.json")
_MOST_BYTES = 64 << 20  # of a file or subfolder that transformers does not read


class FolderContents(NamedTuple):
    assets: list[Path]  # what goes with any version of the weights; some are in subfolders
    others: list[Path]  # weights in any format, other models and runs, and whatever is too large to be a document


def companions(folder: Path) -> list[Path]:
    """Config, tokenizer, chat template and generation config: the top-level files that make the weights this model."""
    found = {path for pattern in COMPANIONS for path in folder.glob(pattern)}
    return sorted(path for path in found if not path.name.endswith(".index.json"))


def survey(folder: Path) -> FolderContents:
    """Sort the folder's entries. Hidden ones belong to other tools, or hold secrets, and are passed over."""
    contents, needed = FolderContents([], []), set(companions(folder))
    for path in sorted(folder.iterdir()):
        if _is_hidden(path.name):
            continue
        documents = [path] if path in needed else _documents_at(path)
        if documents is None:
            contents.others.append(path)
        else:
            contents.assets.extend(documents)
    return contents


def copy_assets(folder: Path, into: Path) -> None:
    for path in survey(folder).assets:
        copy = into / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def files_in_store(folder: Url, *, weights: bool) -> dict[str, int]:
    """The size of each file of a model that is worth a download, by its name within the folder."""
    sizes = {}
    for name, size in folder.store.children(folder.key).objects.items():
        is_document = size <= _MOST_BYTES or any(fnmatchcase(name, pattern) for pattern in COMPANIONS)
        if is_document and not _is_hidden(name) and not name.endswith(_WEIGHT_SUFFIXES):
            sizes[name] = size
    templates, _, pattern = EXTRA_TEMPLATES.partition("/")
    named = (folder / templates).glob(pattern)
    if weights:
        named += [each for each in (entry_of(folder), *weight_files(folder)) if each]
    return sizes | {each.key.removeprefix(folder.key).lstrip("/"): size_of(each) for each in named}


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__pycache__")) and name != ".gitattributes"


def _documents_at(path: Path) -> list[Path] | None:
    """The file, or all the files of the subfolder; None if it is more than documents."""
    paths: Iterable[Path] = [path]
    if path.is_dir():
        paths = (Path(parent, name) for parent, _, names in os.walk(path) for name in sorted(names))
    documents, nbytes = [], 0
    for each in paths:
        if each.name.endswith(_WEIGHT_SUFFIXES) or each.name in _OF_ANOTHER_MODEL_OR_RUN:
            return None
        if not (each.is_file() and os.access(each, os.R_OK)):
            return None
        nbytes += each.stat().st_size
        if nbytes > _MOST_BYTES:
            return None
        if each == path or not any(part.startswith(".") for part in each.relative_to(path).parts):
            documents.append(each)
    return documents
