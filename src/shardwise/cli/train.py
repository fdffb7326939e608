import argparse
import json
from typing import Any

from shardwise.run import parsing, schema
from shardwise.run.preemption import Preemption


def add_to(commands: Any) -> None:
    keys = (
        f"  {key.name} ({key.shown_default})\n      {key.description} [{key.expects}]" for key in schema.keys().values()
    )
    parser = commands.add_parser(
        "train",
        help="train a model, or resume its run",
        usage="shardwise train [CONFIG.yaml] [key=value ...]",
        description="Train a model with GRPO. Run it again on the same run.dir to resume.",
        epilog="keys, with their defaults:\n" + "\n".join(keys),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("settings", nargs="*", help="a YAML file, then keys that override it")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    config, preemption = parsing.parse(options.settings), Preemption()
    from shardwise.run.inputs import read_inputs

    if config.run.dry:
        inputs = read_inputs(config)
        from shardwise.run.driver import dry_run

        for row in dry_run(config, inputs):
            print(json.dumps(row, default=str))
        return
    with preemption.listening():
        inputs = read_inputs(config)
        from shardwise.run.driver import drive

        for name, value in drive(config, inputs, preemption).items():
            print(f"{name}: {value}")
