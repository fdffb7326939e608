"""The package's log messages, as lines on standard error."""

import logging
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
