"""Carry a function to a process that is no fork of this one, as its source text and not as a pickle."""

import ast
import dis
import importlib
import inspect
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import msgspec

from shardwise.errors import InputError

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Scalar(msgspec.Struct, tag=True):
    value: bool | int | float | str | None


class Container(msgspec.Struct, tag=True):
    kind: str  # `dict`, whose items are pairs, or one of `_CONTAINERS`
    items: list["Described"]


class Imported(msgspec.Struct, tag=True):
    module: str
    name: str | None  # of the thing in it, or None for the module itself


class Bound(msgspec.Struct, tag=True):
    """A `functools.partial`."""

    function: "Described"
    arguments: "Described"
    keywords: "Described"


class Defined(msgspec.Struct, tag=True):
    index: int  # among `Portable.definitions`


Described = Scalar | Container | Imported | Bound | Defined


class Definition(msgspec.Struct):
    """A function that no other process can import."""

    file: str
    source: str  # of that whole file or notebook cell, so that an error has the right line
    line: int
    name: str
    uses: dict[str, Described] = {}  # its globals, and the variables of its closure
    defaults: Described = msgspec.field(default_factory=lambda: Scalar(None))
    keyword_defaults: Described = msgspec.field(default_factory=lambda: Scalar(None))


class Portable(msgspec.Struct):
    """A function, with all that it uses as it is now."""

    function: Described
    definitions: list[Definition]
    module_folders: list[str]  # those of `sys.path` that are no part of the Python installation


def describe(argument: str, function: object) -> Portable:
    """Raises if it uses something that has neither a source nor a plain value. `argument` is named in that error."""
    describer = _Describer(argument)
    installed = sys.prefix, sys.base_prefix
    folders = [str(Path(each).absolute()) for each in sys.path if not each.startswith(installed)]
    return Portable(describer.of(function, "it is"), describer.definitions, folders)


def rebuild(portable: Portable) -> Any:
    """The function that was described."""
    sys.path += [folder for folder in portable.module_folders if folder not in sys.path]
    functions = list(map(_define, portable.definitions))
    for function, definition in zip(functions, portable.definitions, strict=True):
        function.__globals__.update({name: _value(each, functions) for name, each in definition.uses.items()})
        function.__defaults__ = _value(definition.defaults, functions)
        function.__kwdefaults__ = _value(definition.keyword_defaults, functions)
    return _value(portable.function, functions)


class _Describer:
    def __init__(self, argument: str) -> None:
        self._argument = argument
        self._indices: dict[FunctionType, int] = {}
        self.definitions: list[Definition] = []

    def of(self, value: Any, role: str) -> Described:
        """`role` says how the function came by the value, and leads up to its kind in an error."""
        if type(value) in _SCALARS:
            return Scalar(value)
        if type(value) is dict:
            return Container("dict", [self.of(pair, role) for pair in value.items()])
        if type(value) in _CONTAINERS.values():
            return Container(type(value).__name__, [self.of(item, role) for item in value])
        if isinstance(value, partial):
            return Bound(self.of(value.func, role), self.of(value.args, role), self.of(value.keywords, role))
        if imported := _as_import(value):
            return imported
        if isinstance(value, FunctionType):
            return self._defined(value)
        raise self._refusal(f"{role} a value of type {type(value).__name__}")

    def _defined(self, function: FunctionType) -> Defined:
        if function not in self._indices:
            self._indices[function] = len(self.definitions)
            definition = self._source_of(function.__code__)
            self.definitions.append(definition)
            name = definition.name
            for variable, value in _variables_of(function).items():
                definition.uses[variable] = self.of(value, f"{name} uses {variable}, which is or holds")
            definition.defaults = self.of(function.__defaults__, f"{name} has as a default")
            definition.keyword_defaults = self.of(function.__kwdefaults__, f"{name} has as a default")
        return Defined(self._indices[function])

    def _source_of(self, code: CodeType) -> Definition:
        try:
            lines, _ = inspect.findsource(code)
        except OSError:
            raise self._refusal(f"Python has no source text of {code.co_name}") from None
        definition = Definition(code.co_filename, "".join(lines), code.co_firstlineno, code.co_name)
        nodes = _nodes_of(definition)
        if len(nodes) != 1:
            raise self._refusal(f"line {definition.line} of {definition.file} does not have just one {code.co_name}")
        if any(isinstance(node, ast.Nonlocal) for node in ast.walk(nodes[0])):
            raise self._refusal(f"{code.co_name} has a nonlocal statement")
        return definition

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._argument}= cannot be sent to the trainer's processes: {cause}. It may use modules, functions, "
            "numbers and text. Put anything else in a file with the function, and name that as file.py:function"
        )


def _as_import(value: Any) -> Imported | None:
    if isinstance(value, ModuleType):
        return Imported(value.__name__, None) if value.__name__ != "__main__" else None
    module, name = sys.modules.get(getattr(value, "__module__", None) or ""), getattr(value, "__name__", "")
    if module and module.__name__ != "__main__" and getattr(module, name, None) is value:
        return Imported(module.__name__, name)
    return None


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """The values of the names that it reads from outside itself."""
    names = [name for name in _global_names(function.__code__) if name in function.__globals__]
    return {name: function.__globals__[name] for name in names} | dict(inspect.getclosurevars(function).nonlocals)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _nodes_of(definition: Definition) -> list[ast.FunctionDef | ast.Lambda]:
    """The functions in its source that have its name and its line."""
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(ast.parse(definition.source)):
        if isinstance(node, ast.Lambda) and (definition.name, definition.line) == ("<lambda>", node.lineno):
            found.append(node)
        elif isinstance(node, ast.FunctionDef) and node.name == definition.name:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if first == definition.line:
                found.append(node)
    return found


def _define(definition: Definition) -> FunctionType:
    """The function with empty globals. Its definition is not run, so no decorator, default or annotation is."""
    (node,) = _nodes_of(definition)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    statement: ast.stmt
    if isinstance(node, ast.Lambda):
        statement = ast.copy_location(ast.Expr(node), node)
    else:
        node.decorator_list, statement = [], node
    module = compile(ast.Module([statement], []), definition.file, "exec")
    code = next(each for each in module.co_consts if isinstance(each, CodeType) and each.co_name == definition.name)
    return FunctionType(code, {})


def _value(described: Described, functions: list[FunctionType]) -> Any:
    match described:
        case Scalar(value):
            return value
        case Container(kind, items):
            values = [_value(item, functions) for item in items]
            return dict(values) if kind == "dict" else _CONTAINERS[kind](values)
        case Imported(module, name):
            return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)
        case Bound(function, arguments, keywords):
            return partial(_value(function, functions), *_value(arguments, functions), **_value(keywords, functions))
        case Defined(index):
            return functions[index]
