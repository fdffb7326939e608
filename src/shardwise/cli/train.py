import argparse
from typing import Any

from shardwise.base.text import printable
from shardwise.config import parsing, schema
from shardwise.config.sections import Config
from shardwise.journal import notices
from shardwise.run import api


def add_to(commands: Any) -> None:
    keys = (
        f"  {key.name} ({key.shown_default})\n      {key.description} [{key.expects}]" for key in schema.keys().values()
    )
    parser = commands.add_parser(
        "train",
        help="train a model, or resume its run",
        usage="shardwise train [CONFIG.yaml] [key=value ...]",
        description="Train a model with GRPO or one of its kin. Run it again on the same run.dir to resume.",
        epilog="keys, with their defaults:\n" + "\n".join(keys),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("settings", nargs="*", help="a YAML file, then keys that override it")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    run_config(parsing.parse(options.settings))


def run_config(config: Config) -> None:
    if summary := api.start(config):
        for name, value in summary.printed().items():
            notices.result(f"{name}: {printable(str(value))}")
