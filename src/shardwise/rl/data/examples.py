"""Make an example of each row: its prompt, answer, source, images, and variables for the chat template."""

import copy
import gc
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from shardwise.base.plugins import passed_from_python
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
    listed: tuple[Stored, ...] = ()  # those of the images that the row's own column had
    number: int = 0  # among the rows that were read with it, from 0
    source_key: str = ""  # its name under the config's `sources`, if it has one
    system: str | None = None  # that source's `data.system`

    @property
    def label(self) -> str:
        """The source that the metrics and the samples name."""
        return self.source_key or self.source

    @property
    def messages(self) -> Messages:
        """The prompt, as a chat template takes it."""
        if self.in_parts is not None:
            return self.in_parts
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    def for_reward(self) -> dict[str, Any]:
        row = {**self.row, "prompt": self.prompt} if self.prompt else dict(self.row)
        if self.raw_answer is not None:
            row["answer"] = self.raw_answer
        return values.with_fields(self.row, row)

    def as_row(self, image_column: str) -> dict[str, Any]:
        """A copy of its row with its images, from which `RowReader` makes the same example."""
        row = copy.deepcopy(dict(self.row))
        if self.listed:
            row[image_column] = [each if isinstance(each, bytes) else str(each) for each in self.listed]
        return row


class Examples(NamedTuple):
    examples: list[Example]
    files: list[Path | str]  # as `Rows` has them
    columns: set[str]  # that a reward finds in any row


class RowReader:
    """Makes examples of rows that a program holds, by the rules for a JSON file's."""

    def __init__(self, settings: DataSettings, source_key: str = "") -> None:
        self._settings, self._source_key = settings, source_key
        self._chosen: dict[tuple[frozenset[str], bool], Columns] = {}  # so that each notice of a choice comes once

    def read(self, given: Mapping[int, object], *, prompt_needed: bool) -> list[Example]:
        """`given` has each row by its place in the program's list."""
        rows = [self._copied(row, f"rows[{at}]") for at, row in given.items()]
        if not rows:
            return []
        key = frozenset(name for row in rows for name in row), prompt_needed
        if key not in self._chosen:
            self._chosen[key] = choose("rows", rows, self._settings, prompt_needed=prompt_needed)
        columns, examples = self._chosen[key], []
        for at, row in zip(given, rows, strict=True):
            variables = _variables(f"rows[{at}]", row, columns, in_table=False)
            example = _example(f"rows[{at}]", row, columns, variables, "rows", Path.cwd(), prompt_needed)
            examples.append(_placed(example, at, self._source_key, self._settings))
        return examples

    def _copied(self, row: object, where: str) -> dict[str, Any]:
        if isinstance(row, str):
            return {self._settings.prompt_column: row}
        if not isinstance(row, Mapping):
            raise InputError(f"{where}: a row must be a mapping or a prompt's text, not {type(row).__name__}")
        return copy.deepcopy(dict(row))


def read_examples(
    sources: Sequence[str], settings: DataSettings, *, prompt_needed: bool = True, source_key: str = ""
) -> Examples:
    """Every row of these files. Unless `prompt_needed`, one with no prompt gets an empty one."""
    found = Examples([], [], set())
    collecting = gc.isenabled()
    gc.disable()  # it would walk all the rows again and again, and free none
    try:
        for source in sources:
            _add_source(found, source, settings, prompt_needed, source_key)
    except MemoryError:
        found.examples.clear()
        raise InputError(f"{source} does not fit in the memory that this process may use") from None
    finally:
        if collecting:
            gc.enable()
    return found


def _add_source(found: Examples, source: str, settings: DataSettings, prompt_needed: bool, source_key: str) -> None:
    rows = read_rows(source, Expected(names_for(settings.prompt_column), names_for(settings.answer_column)))
    columns = choose(source, [row for _, row in rows.rows], settings, prompt_needed=prompt_needed)
    if rows.format == "arrow":
        _restore_integers(source, rows, columns)
    columns = columns._replace(variables=_usable_variables(source, rows, columns))
    path = Path(source.removeprefix(DATASET_PREFIX))
    name = encodable(source.strip("<>") if source in passed_from_python else path.name.partition(".")[0])
    beside = path.parent
    for where, row in rows.rows:
        variables = _variables(where, row, columns, in_table=rows.format == "table") or _NO_VARIABLES
        example = _example(where, row, columns, variables, name, beside, prompt_needed)
        found.examples.append(_placed(example, len(found.examples), source_key, settings))
    found.files.extend(rows.files)
    if columns.prompt:
        found.columns.add("prompt")
    if columns.answer:
        found.columns.add("answer")
    for _, row in rows.rows:
        found.columns.update(row, getattr(row, "nulls", ()))


def _placed(example: Example, number: int, source_key: str, settings: DataSettings) -> Example:
    return example._replace(number=number, source_key=source_key, system=settings.system if source_key else None)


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


def _prompt(where: str, row: dict[str, Any], column: str | None, needed: bool) -> str | Messages:
    cell = values.look_up(row, column) if column else None
    if column is None or cell in (None, "", []) or (isinstance(cell, str) and cell.isspace()):
        if needed:
            raise InputError(f"{where}: the column {column!r} is missing or empty")
        return ""
    prompt = conversations.read(cell, f"{where}: {column!r}")
    if isinstance(cell, list):  # its null keys then do not depend on the file's format
        values.replace(row, column, prompt)
    return prompt


def _example(
    where: str,
    row: dict[str, Any],
    columns: Columns,
    variables: Mapping[str, Any],
    file_name: str,
    beside: Path,
    prompt_needed: bool,
) -> Example:
    prompt = _prompt(where, row, columns.prompt, prompt_needed)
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
    located = {id(each): images.locate(each, beside, where) for each in pictures}
    return example._replace(
        listed=tuple(located[id(each)] for each in listed),
        prompt=prompt if isinstance(prompt, str) else conversations.flattened(prompt),
        images=tuple(located[id(each)] for each in pictures),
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
