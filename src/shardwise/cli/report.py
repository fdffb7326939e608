# ruff: noqa: PTH110, PTH111, PTH118  (pathlib raises on an unknown user or an overlong name)

import argparse
import os
from pathlib import Path
from typing import Any

from shardwise.base.text import printable
from shardwise.errors import InputError, refuse_url
from shardwise.journal import notices


def add_to(commands: Any) -> None:
    summary = "write a page that shows one run, or several side by side"
    parser = commands.add_parser("report", help=summary, description=f"{summary}. The runs may still be going on.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", metavar="FILE", default="shardwise-report.html", help="by default %(default)s")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from shardwise.journal.folder import ORIGIN, FolderReader, naming_failures
    from shardwise.journal.report.page import comparison_of, page_of

    folders = {}
    for given in options.runs:
        refuse_url(given, "RUN")
        path = os.path.expanduser(given)
        if not os.path.exists(os.path.join(path, ORIGIN)):
            raise InputError(f"{given} is not a run's folder: it has no {ORIGIN}")
        folders[os.path.normpath(given)] = FolderReader(Path(path).resolve())
    refuse_url(options.out, "--out")
    out = Path(os.path.expanduser(options.out))
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"--out: {out} must end in .html")
    page = comparison_of(folders) if len(folders) > 1 else page_of(*folders.values())
    with naming_failures("write", out):
        out.write_bytes(page.encode(errors="backslashreplace"))
    notices.result(printable(str(out)))
