"""Fill the report's templates."""

import functools
from typing import Any

import jinja2

from shardwise.base.text import printable


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.jinja").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    """Every value that it prints is escaped, and has its control characters written out."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
