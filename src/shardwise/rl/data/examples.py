"""Make an example of each row: its prompt, answer, source, images, and variables for the chat template."""

import gc
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from shardwise.base.text import encodable
from shardwise.errors import InputError
from shardwise.rl.data import arrow_values, conversations, images, values
from shardwise.rl.data.columns import Columns, choose, names_for
from shardwise.rl.data.conversations import Messages
from shardwise.rl.data.files import Rows, read_rows
from shardwise.rl.data.images import Stored
from shardwise.rl.data.json_rows import TypedFloat
from shardwise.rl.data.settings import DATASET_PREFIX, TEMPLATE_COLUMNS, DataSettings
from shardwise.rl.data.tables import Expected

_OPTIONS_COLUMN = "chat_template_kwargs"  # TRL's name for an object of variables
_LISTS_OF_OBJECTS = ("tools", "documents")
_WORDS = {"true": True, "false": False, "null": None}
_NO_VARIABLES: Mapping[str, Any] = MappingProxyType({})

log = logging.getLogger(__name__)


class Example(NamedTuple):
    where: str
    prompt: str | Messages  # as a reward sees it: parts are joined, and each image's place is marked in the text
    answer: Any  # a number is text here, as it was typed
    row: dict[str, Any]
    source: str = ""
    images: tuple[Stored, ...] = ()
    raw_answer: Any = None
    in_parts: Messages | None = None  # the prompt, if it has parts or images
    variables: Mapping[str, Any] = _NO_VARIABLES  # for the template

    @property
    def messages(self) -> Messages:
        """The prompt, as a chat template takes it."""
        if self.in_parts is not None:
            return self.in_parts
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    def for_reward(self) -> dict[str, Any]:
        row = {**self.row, "prompt": self.prompt}
        if self.raw_answer is not None:
            row["answer"] = self.raw_answer
        return values.with_fields(self.row, row)


class Examples(NamedTuple):
    examples: list[Example]
    files: list[Path]
    columns: set[str]  # that a reward finds in any row


def read_examples(sources: Sequence[str], settings: DataSettings) -> Examples:
    found = Examples([], [], set())
    collecting = gc.isenabled()
    gc.disable()  # it would walk all the rows again and again, and free none
    try:
        for source in sources:
            _add_source(found, source, settings)
    except MemoryError:
        found.examples.clear()
        raise InputError(f"{source} does not fit in the memory that this process may use") from None
    finally:
        if collecting:
            gc.enable()
    return found


def _add_source(found: Examples, source: str, settings: DataSettings) -> None:
    rows = read_rows(source, Expected(names_for(settings.prompt_column), names_for(settings.answer_column)))
    columns = choose(source, [row for _, row in rows.rows], settings)
    if rows.format == "arrow":
        _restore_integers(source, rows, columns)
    columns = columns._replace(variables=_usable_variables(source, rows, columns))
    path = Path(source.removeprefix(DATASET_PREFIX))
    name = encodable(path.name.partition(".")[0])
    beside = path.parent
    for where, row in rows.rows:
        variables = _variables(where, row, columns, in_table=rows.format == "table") or _NO_VARIABLES
        found.examples.append(_example(where, row, columns, variables, name, beside))
    found.files.extend(rows.files)
    found.columns.add("prompt")
    if columns.answer:
        found.columns.add("answer")
    for _, row in rows.rows:
        found.columns.update(row, getattr(row, "nulls", ()))


def _restore_integers(source: str, rows: Rows, columns: Columns) -> None:
    """Only in the columns whose numbers are spelled out, where 4.0 is not 4."""
    for column in filter(None, (columns.prompt, columns.answer, *columns.variables.values())):
        cells = arrow_values.narrowed([values.look_up(row, column) for _, row in rows.rows])
        if cells is None:
            continue
        log.info("%s: %r holds whole numbers among floats, and they are read as integers", source, column)
        for (_, row), cell in zip(rows.rows, cells, strict=True):
            if cell is not None:
                values.replace(row, column, cell)


def _usable_variables(source: str, rows: Rows, columns: Columns) -> dict[str, str]:
    """A column called `tools` or `documents` that holds no objects at all is about something else."""
    usable = {}
    for name, column in columns.variables.items():
        cells = [
            cell for _, row in rows.rows if (cell := values.look_up(row, column)) not in (None, "", [], "[]", "null")
        ]
        if name in _LISTS_OF_OBJECTS and cells and not any(map(_lists_objects, cells)):
            log.warning("%s: the column %r holds no lists of objects, so the template does not get it", source, column)
        else:
            usable[name] = column
    return usable


def _lists_objects(cell: object) -> bool:
    if isinstance(cell, list):
        return any(isinstance(values.structured(item), dict) for item in cell)
    return isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell) is not None


def _example(
    where: str, row: dict[str, Any], columns: Columns, variables: Mapping[str, Any], file_name: str, beside: Path
) -> Example:
    cell = values.look_up(row, columns.prompt)
    if cell in (None, "", []) or (isinstance(cell, str) and cell.isspace()):
        raise InputError(f"{where}: the column {columns.prompt!r} is missing or empty")
    prompt = conversations.read(cell, f"{where}: {columns.prompt!r}")
    if isinstance(cell, list):  # its null keys then do not depend on the file's format
        values.replace(row, columns.prompt, prompt)
    answer = values.look_up(row, columns.answer) if columns.answer else None
    source = str((columns.source and values.look_up(row, columns.source)) or file_name)
    values.check_unicode(prompt, "the prompt", where)
    values.check_unicode(answer, "the answer", where)
    values.check_unicode(source, "the source", where)
    example = Example(where, prompt, _as_typed(answer), row, source, (), answer, None, variables)

    listed = _take_images(row, columns.images) if columns.images else []
    if not listed and (isinstance(prompt, str) or all(conversations.parts_of(each) is None for each in prompt)):
        return example
    messages, pictures = conversations.place_images(example.messages, listed, where)
    return example._replace(
        prompt=prompt if isinstance(prompt, str) else conversations.flattened(prompt),
        images=tuple(images.locate(each, beside, where) for each in pictures),
        in_parts=messages,
    )


def _take_images(row: dict[str, Any], column: str) -> list[Any]:
    """They leave the row, as a reward does not get them."""
    cell = values.structured(values.look_up(row, column))
    values.replace(row, column, None)
    if isinstance(cell, list):
        return cell
    return [cell] if cell else []


def _variables(where: str, row: dict[str, Any], columns: Columns, *, in_table: bool) -> dict[str, Any]:
    variables = {}
    for name, column in columns.variables.items():
        cell = values.look_up(row, column)
        if in_table and isinstance(cell, str):  # to a template, the text `false` is true
            cell = _WORDS.get(cell.strip().lower(), cell)
        if in_table or name in TEMPLATE_COLUMNS:
            cell = values.structured(cell)
        if cell is None or cell == "":
            continue
        if name in _LISTS_OF_OBJECTS:
            cell = variables[name] = _list_of_objects(cell, f"{where}: {column!r}")
        elif name != _OPTIONS_COLUMN:
            variables[name] = cell
        elif isinstance(cell, dict):
            variables.update(cell)
        else:
            raise InputError(f"{where}: {column!r} must be an object, with a key for each variable")
        values.check_unicode(cell, "a variable for the template", where)
    return variables


def _list_of_objects(cell: object, what: str) -> list[dict[str, Any]]:
    items = list(map(values.structured, cell)) if isinstance(cell, list) else None
    if items is None or not all(isinstance(item, dict) for item in items):
        raise InputError(
            f"{what} must be a list of objects, or valid JSON for one; or take it out of data.template_columns"
        )
    return items


def _as_typed(answer: object) -> object:
    if isinstance(answer, bool):
        return str(answer).lower()
    if isinstance(answer, TypedFloat):
        return answer.text
    if isinstance(answer, float) and math.isnan(answer):  # as pandas writes a missing one
        return None
    return str(answer) if isinstance(answer, int | float) else answer
