import argparse
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwise.cli.eval import run_values
from shardwise.cli.from_verl.arguments import OURS, Arguments
from shardwise.cli.from_verl.translate import translate
from shardwise.cli.train import run_config
from shardwise.config import checks, parsing, paths, schema
from shardwise.errors import InputError

_VERLS_CONFIGS = [f"ppo{kind}_trainer{suffix}" for kind in ("", "_megatron") for suffix in ("", ".yaml")]

log = logging.getLogger(__name__)


def add_to(commands: Any) -> None:
    summary = "train from the arguments of verl's main_ppo"
    parser = commands.add_parser("verl", help=summary, description=summary)
    parser.add_argument("--print-config", action="store_true", help="print the config for `shardwise train`, and stop")
    # Older scripts name verl's own files, whose defaults are those that are taken anyway.
    parser.add_argument("--config-name", choices=_VERLS_CONFIGS, help=argparse.SUPPRESS)
    parser.add_argument("--config-path", choices=("config", "./config"), help=argparse.SUPPRESS)
    parser.add_argument("settings", nargs="*", metavar="key=value", help=f"verl's keys; or ours, after `{OURS}`")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from shardwise.journal.checkpoints import has_checkpoints

    given = Arguments(options.settings)
    values = paths.resolve(parsing.read_mapping(translate(given)), Path())
    values = parsing.merged(values, parsing.read_arguments(given.native))
    config = parsing.build(values)
    only_validates = given.values.get("trainer.val_only")
    if options.print_config:
        if only_validates:
            log.info("for trainer.val_only, give this config to `shardwise eval`")
        print(schema.as_yaml(values), end="")
        return
    must_be_new = given.values.get("trainer.resume_mode") == "disable"
    folder = Path(config.run.dir)
    if only_validates:
        resumes = not must_be_new and has_checkpoints(config.checkpoint, folder)
        run_values(values | _for_this_machine(values), folder if resumes else None)
        return
    if must_be_new and has_checkpoints(config.checkpoint, folder):
        raise InputError(f"trainer.resume_mode=disable, but {config.run.dir} has checkpoints; choose another folder")
    config = parsing.build(values | _for_this_machine(values))
    checks.check_surroundings(config)
    run_config(config)


def _for_this_machine(values: dict[str, Any]) -> dict[str, Any]:
    """verl's scripts name an engine and trackers as a matter of course. What is missing here changes no result."""
    changes: dict[str, Any] = {"run.trackers": list(filter(find_spec, values["run.trackers"]))}
    for tracker in set(values["run.trackers"]) - set(changes["run.trackers"]):
        log.warning("nothing is logged to %s, which is not installed: pip install '.[%s]'", tracker, tracker)
    local = values.get("launch.backend") != "ray" and not values.get("generator.python")
    if values["generator.engine"] == "vllm" and local and not find_spec("vllm"):
        log.warning(
            "vLLM is not installed, so the built-in engine generates, and vLLM's settings have no effect. "
            "To use it: pip install '.[vllm]', or pass %sgenerator.python=PYTHON",
            OURS,
        )
        changes |= {"generator.engine": "builtin", "generator.tp": 1, "generator.engine_args": {}}
        changes["generator.replicas"] = values["generator.replicas"] * values["generator.tp"]
    return changes
