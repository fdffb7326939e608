"""Choose the columns that hold the prompt, the answer, the images, the source and the template's variables."""

import logging
import unicodedata
from typing import Any, NamedTuple

from shardwise.errors import InputError, listed
from shardwise.rl.data.settings import TEMPLATE_COLUMNS, DataSettings
from shardwise.rl.data.values import look_up

_USUAL_NAMES = {
    "prompt": ("question", "problem", "messages"),
    "answer": ("solution", "reward_model.ground_truth"),
    "images": ("image",),
    "data_source": (),
}
_NEVER_SHOWN = ("system", "system_prompt", "video", "videos", "audio", "audios")  # though one might expect it

log = logging.getLogger(__name__)


class Columns(NamedTuple):
    prompt: str | None
    answer: str | None
    images: str | None
    source: str | None
    variables: dict[str, str]  # by the name that the template knows


def plain(name: str) -> str:
    """A name without what people vary in it."""
    return unicodedata.normalize("NFKC", name).strip(" .:").lower()


def names_for(wanted: str) -> set[str]:
    """The plain names that a column may have, if this one is asked for."""
    return {plain(wanted), plain(wanted.partition(".")[0]), *_USUAL_NAMES.get(wanted, ())}


def choose(source: str, rows: list[dict[str, Any]], settings: DataSettings, *, prompt_needed: bool = True) -> Columns:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    objects = ((name, value) for row in rows for name, value in row.items() if isinstance(value, dict))
    inner = list(dict.fromkeys(f"{name}.{key}" for name, value in objects for key in value))

    def find(what: str, key: str, wanted: str, others: tuple[str, ...], *, needed: bool) -> str | None:
        if wanted in columns or wanted in inner:
            return wanted
        if "." in wanted and any(look_up(row, wanted) is not None for row in rows):
            return wanted
        for names in ((wanted.lower(),), others):
            found = [column for column in (*columns, *inner) if plain(column) in names]
            if len(found) > 1:
                raise InputError(f"{source}: any of {listed(found)} could be the {what}; set {key}")
            if found:
                log.info("%s: the %s is taken from the column %r", source, what, found[0])
                return found[0]
        if needed and not any(_is_null_in(row, wanted) for row in rows):
            raise InputError(f"{source} has no column {wanted!r}, only {listed(columns):.500}; set {key}")
        return wanted if needed else None

    def find_one(what: str, usual: str) -> str | None:
        wanted: str = getattr(settings, f"{what}_column")
        others = _USUAL_NAMES[usual] if wanted == usual else ()
        return find(
            what, f"data.{what}_column", wanted, others, needed=wanted != usual or (what == "prompt" and prompt_needed)
        )

    prompt = find_one("prompt", "prompt")
    variables = {}
    for wanted in settings.template_columns:
        if column := find(wanted, "data.template_columns", wanted, (), needed=wanted not in TEMPLATE_COLUMNS):
            variables[wanted.rpartition(".")[2]] = column
    for column in columns:
        if plain(column) in _NEVER_SHOWN and column not in (prompt, *variables.values()):
            log.warning("%s: the model does not see the column %r; only the reward does", source, column)
    answer, images = find_one("answer", "answer"), find_one("image", "images")
    return Columns(prompt, answer, images, find_one("source", "data_source"), variables)


def _is_null_in(row: dict[str, Any], column: str) -> bool:
    """Whether Arrow knows the column, though the row has no value in it."""
    outer, _, inner = column.rpartition(".")
    holder = look_up(row, outer) if outer else row
    return inner in getattr(holder, "nulls", ())
