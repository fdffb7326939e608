"""verl itself, as an oracle. The Makefile installs it aside, because its wheel has packages of very common names."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

FOLDER = Path(sys.prefix) / "verl"


@cache
def module(name):
    with mock.patch.object(sys, "path", [*sys.path, str(FOLDER)]):
        return import_module(f"verl.{name}")
