import argparse
from typing import Any

from shardwise.config import parsing
from shardwise.errors import RunError


def add_to(commands: Any) -> None:
    summary = (
        "test a config on this hardware: sync, log-probabilities, gradients, resume, memory, and against transformers"
    )
    parser = commands.add_parser("check", help=summary, description=summary)
    parser.add_argument("settings", nargs="*", help="as for `shardwise train`; the run folder is not touched")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    config = parsing.parse(options.settings)
    from shardwise.cli.checking.trial import run_checks

    verdicts = run_checks(config)
    for number, verdict in enumerate(verdicts, 1):
        print(f"{verdict.word}  {number}. {verdict.claim}: {verdict.shown}")
    if failed := sum(verdict.passed is False for verdict in verdicts):
        raise RunError(f"{failed} of the {len(verdicts)} checks failed")
