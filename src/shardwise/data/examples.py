"""Find the prompt and the answer in each row."""

import logging
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.data.files import Row, TypedFloat, read_rows
from shardwise.data.settings import DataSettings
from shardwise.errors import InputError, listed

ROLES = ("system", "user", "assistant", "tool")
_USUAL_NAMES = {"prompt": ("question", "problem", "messages"), "answer": ("solution",)}

Messages = list[dict[str, Any]]

log = logging.getLogger(__name__)


class Example(NamedTuple):
    where: str
    prompt: str | Messages
    answer: Any  # a number is text here, as it was typed
    row: dict[str, Any]  # what a reward function gets


def read_examples(path: Path, settings: DataSettings) -> list[Example]:
    rows = read_rows(path)
    columns = list(dict.fromkeys(name for row in rows for name in row.columns))
    prompt = _find(path, columns, settings.prompt_column, "prompt")
    answer = _find(path, columns, settings.answer_column, "answer")
    if prompt is None or (answer is None and settings.answer_column != "answer"):
        role, wanted = ("answer", settings.answer_column) if prompt else ("prompt", settings.prompt_column)
        raise InputError(f"{path} has no column {wanted!r}, only {listed(columns)}; set data.{role}_column")
    return [_example(row, prompt, answer) for row in rows]


def _find(path: Path, columns: list[str], wanted: str, role: str) -> str | None:
    if wanted in columns:
        return wanted
    for names in ((wanted.lower(),), _USUAL_NAMES[role] if wanted == role else ()):
        found = [column for column in columns if column.strip().lower() in names]
        if len(found) > 1:
            raise InputError(f"{path}: any of {listed(found)} could be the {role}; set data.{role}_column")
        if found:
            log.info("%s: the %s is taken from the column %r", path, role, found[0])
            return found[0]
    return None


def _example(row: Row, prompt_column: str, answer_column: str | None) -> Example:
    prompt, answer = row.columns.get(prompt_column), row.columns.get(answer_column or "")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise InputError(f"{row.where}: the column {prompt_column!r} is missing or empty")
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(map(_is_message, prompt))):
        raise InputError(f"{row.where}: {prompt_column!r} must be a string, or messages with a role and text content")
    if not isinstance(prompt, str):
        prompt = [{**message, "role": _role(message["role"])} for message in prompt]
    for_reward = {**row.columns, "prompt": prompt, **({"answer": answer} if answer_column else {})}
    return Example(row.where, prompt, _as_typed(answer), for_reward)


def _role(typed: str) -> str:
    """Templates compare roles exactly, and most pass over a message whose role they do not know."""
    plain = unicodedata.normalize("NFKC", typed).strip(" .:").lower()
    return plain if plain in ROLES else typed


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _as_typed(answer: object) -> object:
    if isinstance(answer, bool):
        return str(answer).lower()
    if isinstance(answer, TypedFloat):
        return answer.text
    return answer if answer is None or isinstance(answer, str | list | dict) else str(answer)
