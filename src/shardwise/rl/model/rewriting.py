"""Put what a run changed into the files that go with its exported weights. What it left alone is not rewritten."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from shardwise.weights.checkpoint import quantised
from shardwise.weights.checkpoint.assets import EXTRA_TEMPLATES

_DTYPE_KEYS = ("dtype", "torch_dtype")


def set_dtype(folder: Path, dtype: str, *, as_original: bool) -> None:
    """`as_original` says that the original's weights had this dtype too, so its config may be right already."""
    with _edited(folder / "config.json") as config:
        declared = {config[key] for key in _DTYPE_KEYS if config.get(key)}
        if config and not (as_original and declared <= {dtype}):
            _replace_dtypes(config, dtype)
            config["dtype"] = dtype


def drop_quantisation(folder: Path) -> None:
    with _edited(folder / "config.json") as config:
        for each in (config, config.get("text_config") or {}):
            each.pop(quantised.CONFIG_KEY, None)


def use_usual_weight_files(folder: Path) -> None:
    with _edited(folder / "config.json") as config:
        config.pop("transformers_weights", None)


def extend_context(folder: Path, context: int) -> None:
    with _edited(folder / "config.json") as config:
        text = config.get("text_config") or config
        if config and context > text.get("max_position_embeddings", 0):
            text["max_position_embeddings"] = context


def set_template(folder: Path, template: str) -> None:
    """In place of all the others, some of which transformers would prefer."""
    shutil.rmtree(folder / Path(EXTRA_TEMPLATES).parent, ignore_errors=True)
    (folder / "chat_template.json").unlink(missing_ok=True)
    for name in ("tokenizer_config.json", "processor_config.json"):
        with _edited(folder / name) as config:
            config.pop("chat_template", None)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def set_image_options(folder: Path, options: Mapping[str, Any]) -> None:
    with _edited(folder / "processor_config.json") as config:
        config.get("image_processor", {}).update(options)
    with _edited(folder / "preprocessor_config.json") as config:
        if config:
            config.update(options)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the file's content, which is empty if there is no such file, and writes it back if it has changed."""
    before = json.loads(path.read_bytes()) if path.exists() else {}
    content = deepcopy(before)
    yield content
    if content != before:
        write_json(path, content)


def _replace_dtypes(config: dict[str, Any], dtype: str) -> None:
    config.update({key: dtype for key in _DTYPE_KEYS if key in config})
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            _replace_dtypes(value, dtype)
