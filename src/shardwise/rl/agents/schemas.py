"""A tool's JSON schema, from its type hints and its docstring."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from shardwise.base.plugins import name_of
from shardwise.errors import InputError
from shardwise.rl.agents.messages import plain

_UNDESCRIBED = "(undescribed)"


def schema_of(tool: object) -> dict[str, Any]:
    """In OpenAI's form. A tool may be such a schema already, or a function that has one as its `schema`."""
    written = getattr(tool, "schema", None) if callable(tool) else tool
    if isinstance(written, Mapping):
        schema: dict[str, Any] = plain(written)
        return schema
    if not callable(tool):
        raise InputError(f"a tool is a function or a schema, not {tool!r:.60}")
    try:
        return _described(tool)
    except Exception as error:  # evaluating hints can raise anything
        raise InputError(f"the tool {name_of(tool)} has no schema: {error}") from None


def name_in(schema: Mapping[str, Any]) -> str | None:
    function = schema.get("function", schema)
    return function.get("name") if isinstance(function, Mapping) else None


def _described(tool: Callable[..., Any]) -> dict[str, Any]:
    """transformers' schema, so that a model sees what it sees under TRL. That needs a description of every argument."""
    from transformers.utils import chat_template_utils

    inner, bound = tool, set[str]()
    while isinstance(inner, partial):
        bound.update(inner.keywords)
        inner = inner.func
    signature = inspect.signature(tool, eval_str=True)
    parameters = [
        each
        for each in signature.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in bound
    ]
    description, arguments, returns = chat_template_utils.parse_google_format_docstring(inspect.getdoc(inner) or "")
    lines = [description or _UNDESCRIBED, "", "Args:"]
    lines += [f"    {each.name}: {(arguments or {}).get(each.name) or _UNDESCRIBED}" for each in parameters]
    if returns:
        lines += ["", "Returns:", f"    {returns}"]

    def stand_in() -> None: ...

    hints = {each.name: each.annotation for each in parameters} | {"return": signature.return_annotation}
    stand_in.__name__, stand_in.__doc__ = name_of(tool), "\n".join(lines)
    stand_in.__annotations__ = {name: hint for name, hint in hints.items() if hint is not signature.empty}
    vars(stand_in)["__signature__"] = signature.replace(parameters=parameters)
    schema: dict[str, Any] = plain(chat_template_utils.get_json_schema(stand_in))
    for described in (schema["function"], *schema["function"]["parameters"]["properties"].values()):
        if described["description"] == _UNDESCRIBED:
            described["description"] = ""
    return schema
