"""CSV and TSV, as spreadsheets and scripts write them. Every cell is text, exactly as it was typed."""

import contextlib
import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.errors import InputError
from shardwise.rl.data import limits
from shardwise.rl.data.columns import plain

_DELIMITERS = ",\t;|"
_MOST_LINES_ABOVE = 50
_SUMMARIES = ("total", "totals", "grand total", "sum")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

log = logging.getLogger(__name__)


class Expected(NamedTuple):
    """The plain names that a header may have for these two columns."""

    prompt: set[str]
    answer: set[str]


class _Reading(NamedTuple):
    """One line, split at one delimiter."""

    above: int  # lines
    delimiter: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def has(self, names: set[str]) -> bool:
        return not names.isdisjoint(map(plain, self.names))


def read(path: Path, text: str, expected: Expected) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    above, delimiter, header = _find_header(path, text, expected)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path}, line {above + 1}: two columns are called {repeated[0]!r}")
    width = max(at for at, name in enumerate(header, 1) if name)
    try:
        records = list(_records(path, text, above, delimiter, csv.QUOTE_MINIMAL))
    except InputError:
        if delimiter != "\t":
            raise
        records = list(_records(path, text, above, delimiter, csv.QUOTE_NONE))  # most scripts quote nothing in a TSV
        log.info("%s: its quotation marks are not paired as a spreadsheet's are, so they are read as text", path)
    if len(records) > 2 and plain(records[-1][1][0]) in _SUMMARIES:
        log.warning("%s, line %d looks like a spreadsheet's total, but is used as a row", path, records[-1][0])
    for line, cells in records[1:]:
        where = f"{path}, line {line}"
        if len(cells) > len(header) and "".join(cells[width:]).strip():
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {len(header)}; "
                f"put quotation marks around a cell that has a {delimiter!r} in it"
            )
        row = dict(zip(header, cells, strict=False))
        row.pop("", None)
        yield where, row


def _find_header(path: Path, text: str, expected: Expected) -> _Reading:
    """The first line that names the prompt's column and can be a header. With none, the first line is taken."""
    lines = [match[0] for match in islice(_LINE.finditer(text), _MOST_LINES_ABOVE)]
    readings = []
    for above, line in enumerate(lines):
        if len(line) > limits.MAX_ROW_BYTES:
            raise limits.too_large(f"{path}, line {above + 1}")
        for delimiter in _DELIMITERS:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line[:1_000_000]], delimiter=delimiter, skipinitialspace=True), [])
                if any(names := [cell.strip(" \t\xa0\ufeff") for cell in cells]):
                    readings.append(_Reading(above, delimiter, names))
    if not readings:
        raise InputError(f"{path} has no rows")
    readings.sort(key=lambda each: (each.above, -len(each.names)))
    likely = [
        each for each in readings if each.has(expected.prompt) and _can_be_header(each, readings, lines, expected)
    ]
    # A title may be one word that is also a column's name.
    found = next((each for each in likely if each.width > 1), (likely or readings)[0])
    if any(line.strip(" \n" + _DELIMITERS) for line in lines[: found.above]):
        log.info("%s: the header is on line %d, and what is above it is passed over", path, found.above + 1)
    return found


def _can_be_header(line: _Reading, readings: list[_Reading], lines: list[str], expected: Expected) -> bool:
    """Whether what is above the line is a title, and not a table in which the line is a row."""
    above = [each for each in readings if each.above < line.above and each.delimiter == line.delimiter]
    if not above:
        return True
    under_one_word = any(each.width == 1 and re.fullmatch(r"\w+", "".join(each.names)) for each in above)
    if line.width == 1:
        if any(each.width > 1 for each in readings if each.above < line.above):
            return False
        return not under_one_word or (len(above) == 1 and line.has({"prompt"}))
    following = []
    with contextlib.suppress(csv.Error):
        for cells in csv.reader(lines[line.above + 1 :], delimiter=line.delimiter, skipinitialspace=True):
            if "".join(cells).strip():
                following.append(len(cells) > 1)
    if 2 * sum(following) <= len(following):  # the rows below it do not have its delimiter
        return False
    if line.has(expected.answer):
        return True
    if any(each.width >= line.width for each in above):
        return False
    return not under_one_word or not any(" " in name for name in line.names)


def _records(path: Path, text: str, above: int, delimiter: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line on which it starts."""
    header = next(islice(_LINE.finditer(text), above, None))[0]
    spaced = f"{delimiter} " in header  # as in `prompt, answer`; otherwise a cell keeps its leading space
    lines = (match[0] for match in islice(_LINE.finditer(text), above, None))
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    line = above + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_large(f"{path}, line {line}") from None
        raise InputError(f"{path}, line {line}: a quotation mark is not closed or not doubled ({error})") from None
