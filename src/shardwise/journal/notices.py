"""What reaches standard error: the package's log messages as lines, and little from its dependencies."""

import contextlib
import logging
import os
import sys

from shardwise.base.text import printable
from shardwise.errors import RunError


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def say(text: str) -> None:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    with contextlib.suppress(OSError):  # a full or closed log cannot be told so, and must not cost the run
        print(printable(text), file=sys.stderr, flush=True)


def result(line: str) -> None:
    """Write a line to standard output."""
    try:
        print(line, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write to standard output: {error.strerror}") from None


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
