"""Optional dependencies."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from shardwise.errors import InputError


def require(module: str, extra: str, purpose: str) -> None:
    """Say how to install `module` if it is missing, without paying for its import."""
    if find_spec(module.partition(".")[0]) is None:
        raise InputError(f"{purpose} needs {module}; in the shardwise checkout, run: pip install '.[{extra}]'")


def load(module: str, extra: str, purpose: str) -> Any:
    require(module, extra, purpose)
    return import_module(module)
