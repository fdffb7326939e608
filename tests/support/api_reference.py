"""The manual's page of the Python API, made from the public names' signatures and docstrings."""

import inspect
import re
from functools import cached_property

import shardwise

OPENING = """# Python API

Every name that `import shardwise` offers, as its docstring has it. [Train from Python](python.md),
[your own loop](session.md) and [sync from your own trainer](sync.md) show them at work.
"""
# Other modules of ours call these, and users are promised nothing of them.
INTERNAL = {
    "Datum": "names read pieces only with_choices to_wire",
    "MegatronModel": "counterpart logical_state state_to_fill prepare_to_fill",
    "Policy": "sampling",
    "Publisher": "own_address",
    "Session": "begin_saving",
}


def page():
    parts = [OPENING]
    is_error = {name: name.endswith("Error") for name in shardwise.__all__}
    for name in sorted(shardwise.__all__, key=lambda name: (is_error[name], name.lower())):
        value = getattr(shardwise, name)
        parts += [f"## {name}\n", _heading(name, value), _text(value)]
        if inspect.isclass(value) and not is_error[name]:
            parts += [_member(name, attribute, member) for attribute, member in _public_members(value)]
    return "\n".join(part for part in parts if part)


def _public_members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shardwise.")]
    members = {name: each for base in reversed(ours) for name, each in vars(base).items() if not name.startswith("_")}
    for name in INTERNAL.get(kind.__name__, "").split():
        del members[name]
    callable_or_read = (property, cached_property, type(_public_members))
    return [(name, each) for name, each in members.items() if isinstance(each, callable_or_read) and each.__doc__]


def _heading(name, value):
    if name.endswith("Error"):
        return f"Derives from {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}.\n"
    if name == "Policy":  # a run makes it
        return ""
    return f"```text\n{name}{_parameters(value)}\n```\n"


def _member(owner, name, member):
    waits = "await " if inspect.iscoroutinefunction(member) else ""
    called = _parameters(member) if inspect.isfunction(member) else ""
    return f"### `{waits}{owner}.{name}{called}`\n\n{_text(member)}"


def _parameters(function):
    """Without annotations, whose aliases mean nothing outside the source."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return str(bare).replace("<factory>", "...")


def _text(value):
    """The docstring, with its `Args:` as a list."""
    assert value.__doc__, f"{value} has no docstring"
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(value.__doc__))
    text = re.sub(r"^ {4}(\*{0,2}[\w, ]+): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.M)
    return re.sub(r"\n {4}", " ", text) + "\n"
