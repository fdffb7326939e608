# ruff: noqa: PTH111  (pathlib raises on an unknown user)

import argparse
import os
import shlex
import shutil
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.base.text import printable
from shardwise.errors import InputError, listed, refuse_url
from shardwise.journal import notices

_STARTERS = Path(__file__).with_name("starters")
_TRAIN = "shardwise train"


class Starter(NamedTuple):
    """A kind of project, whose files are in the folder of its name."""

    summary: str
    commands: tuple[tuple[str, str], ...] = ((_TRAIN, "config.yaml"),)  # that run it, each with the file it takes


KINDS = {
    "quickstart": Starter("GRPO on sums, with a built-in reward"),
    "reward": Starter("GRPO on a CSV file, with a reward function of your own"),
    "sft": Starter("supervised fine-tuning"),
    "ppo": Starter("PPO with a critic"),
    "distil": Starter("on-policy distillation from a larger model"),
    "mixture": Starter("two tasks at once, each with its rewards", ((_TRAIN, "tasks/mix.yaml"),)),
    "tools": Starter("an agent that calls a Python function", ((_TRAIN, "sft.yaml"), (_TRAIN, "rl.yaml"))),
    "environment": Starter("an agent in an environment with reset and step"),
    "rollout": Starter("an agent that is an async function of your own"),
    "loop": Starter("a training loop of your own, on a Session", (("python", "own_loop.py"),)),
}


def add_to(commands: Any) -> None:
    summary = "write a small project that works, to start from"
    parser = commands.add_parser(
        "init",
        help=summary,
        description=summary,
        usage="shardwise init [KIND] FOLDER",
        epilog="kinds:\n" + "\n".join(f"  {name:<12} {starter.summary}" for name, starter in KINDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("kind", nargs="?", default="quickstart", metavar="KIND", help="by default %(default)s")
    parser.add_argument("folder", metavar="FOLDER", help="it is made if need be, and no file in it is replaced")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.kind not in KINDS:
        nearest = get_close_matches(options.kind.lower(), KINDS, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the kinds are {', '.join(KINDS)}"
        raise InputError(f"there is no kind of project {options.kind!r}; {hint}")
    refuse_url(options.folder, "FOLDER")
    source, folder = _STARTERS / options.kind, Path(os.path.expanduser(options.folder))
    files = sorted(each.relative_to(source) for each in source.rglob("*.*") if "__pycache__" not in each.parts)
    if taken := [str(file) for file in files if os.path.lexists(folder / file)]:
        raise InputError(f"{folder} already has {listed(taken)}; choose another folder")
    try:
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, folder / file)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    starter = KINDS[options.kind]
    notices.result(printable(f"{folder} has {', '.join(map(str, files))}: {starter.summary}. To run it:"))
    for program, file in starter.commands:
        notices.result(printable(f"  {program} {shlex.quote(str(folder / file))}"))
