"""What reaches standard error: the package's log messages as lines, and little from its dependencies."""

import logging
import os
import sys

from shardwise.text import printable


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def say(text: str) -> None:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    print(printable(text), file=sys.stderr, flush=True)


def show() -> None:
    logger = logging.getLogger("shardwise")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_Notices()], False


def quieten_dependencies() -> None:
    """Before they are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
