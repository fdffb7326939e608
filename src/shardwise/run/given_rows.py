"""The rows that a session hands out and takes back. A column tells which source each belongs to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.config.sources import UNNAMED
from shardwise.errors import InputError, listed
from shardwise.rl.data.examples import Example, RowReader
from shardwise.run.inputs import Inputs, check_answers, needs_prompts

SOURCE_COLUMN = "_source"


class GivenRows:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._readers = {name: RowReader(source.config.data, name) for name, source in inputs.sources.items()}

    def of_the_config(self) -> list[dict[str, Any]]:
        """A copy of each training row, from which `read` makes the same example."""
        rows = []
        for example in self._inputs.train:
            row = example.as_row(self._inputs.config_of(example).data.image_column)
            rows.append(row | {SOURCE_COLUMN: example.source_key} if example.source_key else row)
        return rows

    def read(self, given: Iterable[Mapping[str, Any] | str], *, for_own_function: bool) -> list[Example]:
        """Examples, each by its source's settings. Raises if a reward could not score one."""
        if isinstance(given, str | Mapping):
            raise InputError("rows must be a list of rows, not one row")
        by_source: dict[str, dict[int, object]] = defaultdict(dict)
        for at, row in enumerate(given):
            by_source[self._source_of(row, f"rows[{at}]")][at] = row
        examples = []
        for name, rows in by_source.items():
            config = self._inputs.sources[name].config
            prompted = not for_own_function and needs_prompts(config)
            own = self._readers[name].read(rows, prompt_needed=prompted)
            if prompted:
                check_answers(config, own)
            examples += own
        return sorted(examples, key=lambda example: example.number)

    def _source_of(self, row: object, where: str) -> str:
        named = list(self._inputs.config.sources)
        if not (named and isinstance(row, Mapping) and SOURCE_COLUMN in row):
            return UNNAMED
        if row[SOURCE_COLUMN] not in named:
            raise InputError(f"{where}: {SOURCE_COLUMN} is {row[SOURCE_COLUMN]!r:.60}, and not one of {listed(named)}")
        return str(row[SOURCE_COLUMN])
