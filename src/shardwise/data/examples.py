"""Find the prompt, the answer, the source and the images in each row."""

import contextlib
import gc
import json
import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.data import images
from shardwise.data.files import read_rows
from shardwise.data.images import Stored
from shardwise.data.json_rows import TypedFloat
from shardwise.data.settings import DATASET_PREFIX, DataSettings
from shardwise.errors import InputError, listed

ROLES = ("system", "user", "assistant", "tool")
_USUAL_NAMES = {
    "prompt": ("question", "problem", "messages"),
    "answer": ("solution", "reward_model.ground_truth"),
    "images": ("image",),
    "data_source": (),
}

Messages = list[dict[str, Any]]

log = logging.getLogger(__name__)


class Example(NamedTuple):
    where: str
    prompt: str | Messages  # each image's place is marked in the text
    answer: Any  # a number is text here, as it was typed
    row: dict[str, Any]
    source: str = ""
    images: tuple[Stored, ...] = ()
    raw_answer: Any = None

    def for_reward(self) -> dict[str, Any]:
        return {**self.row, "prompt": self.prompt, **({} if self.raw_answer is None else {"answer": self.raw_answer})}


class Examples(NamedTuple):
    examples: list[Example]
    files: list[Path]


class _Columns(NamedTuple):
    prompt: str
    answer: str | None
    images: str | None
    source: str | None


def read_examples(sources: Sequence[str], settings: DataSettings) -> Examples:
    names = {settings.prompt_column.lower(), *_USUAL_NAMES.get(settings.prompt_column, ())}
    found = Examples([], [])
    collecting = gc.isenabled()
    gc.disable()  # it would walk all the rows again and again, and free none
    try:
        for source in sources:
            rows, files = read_rows(source, lambda cells: not names.isdisjoint(map(_plain, cells)))
            columns = _choose_columns(source, [row for _, row in rows], settings)
            path = Path(source.removeprefix(DATASET_PREFIX))
            name, beside = path.name.partition(".")[0], path.parent
            found.examples.extend(_example(where, row, columns, name, beside) for where, row in rows)
            found.files.extend(files)
    finally:
        if collecting:
            gc.enable()
    return found


def _choose_columns(source: str, rows: list[dict[str, Any]], settings: DataSettings) -> _Columns:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    inner = [f"{name}.{key}" for name, value in rows[0].items() if isinstance(value, dict) for key in value]

    def find(key: str, usual: str) -> str | None:
        wanted: str = getattr(settings, f"{key}_column")
        if wanted in columns or wanted in inner:
            return wanted
        for names in ((wanted.lower(),), _USUAL_NAMES[usual] if wanted == usual else ()):
            found = [column for column in (*columns, *inner) if _plain(column) in names]
            if len(found) > 1:
                raise InputError(f"{source}: any of {listed(found)} could be the {key}; set data.{key}_column")
            if found:
                log.info("%s: the %s is taken from the column %r", source, key, found[0])
                return found[0]
        if key == "prompt" or wanted != usual:
            raise InputError(f"{source} has no column {wanted!r}, only {listed(columns):.500}; set data.{key}_column")
        return None

    prompt = find("prompt", "prompt")
    assert prompt
    return _Columns(prompt, find("answer", "answer"), find("image", "images"), find("source", "data_source"))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip(" .:").lower()


def _cell(row: dict[str, Any], column: str | None) -> Any:
    if column is None or column in row:
        return row.get(column or "")
    outer, _, inner = column.partition(".")
    return value.get(inner) if isinstance(value := row.get(outer), dict) else None


def _example(where: str, row: dict[str, Any], columns: _Columns, file_name: str, beside: Path) -> Example:
    prompt, answer = _cell(row, columns.prompt), _cell(row, columns.answer)
    if prompt in (None, "", []) or (isinstance(prompt, str) and prompt.isspace()):
        raise InputError(f"{where}: the column {columns.prompt!r} is missing or empty")
    pictures = _listed_in(row.pop(columns.images, None)) if columns.images else []  # a reward does not get them
    if isinstance(prompt, str) and prompt.startswith("[") and '"role"' in prompt:
        prompt = _listed_in(prompt) if all(isinstance(each, dict) for each in _listed_in(prompt)) else prompt
    if not isinstance(prompt, str):
        try:
            prompt = [_message(each, pictures) for each in prompt]
        except (TypeError, KeyError):
            raise InputError(
                f"{where}: {columns.prompt!r} must be a string, or messages with a role and content"
            ) from None
    stored = tuple(images.locate(each, beside, where) for each in pictures) if pictures else ()
    source = str(_cell(row, columns.source) or file_name) if columns.source else file_name
    return Example(where, prompt, answer if type(answer) is str else _as_typed(answer), row, source, stored, answer)


def _listed_in(cell: object) -> list[Any]:
    """A table's cell holds a list as JSON."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return list(cell) if isinstance(cell, list) else [cell] if cell else []


def _message(message: Any, pictures: list[Any]) -> dict[str, Any]:
    """Templates compare roles exactly, and most pass over a message whose role they do not know."""
    role, content = message["role"], message["content"]
    if isinstance(content, list):
        for part in content:
            if part["type"] not in ("text", "image", "image_url"):
                raise TypeError
            pictures += [part] if part["type"] != "text" and any(part[key] for key in part if key != "type") else []
        content = "".join(part["text"] if part["type"] == "text" else images.MARKER for part in content)
    if not isinstance(content, str) or not isinstance(role, str):
        raise TypeError
    if role not in ROLES and _plain(role) in ROLES:
        role = _plain(role)
    return (
        message
        if role is message["role"] and content is message["content"]
        else {**message, "role": role, "content": content}
    )


def _as_typed(answer: object) -> object:
    if isinstance(answer, bool):
        return str(answer).lower()
    if isinstance(answer, TypedFloat):
        return answer.text
    return answer if answer is None or isinstance(answer, str | list | dict) else str(answer)
