"""Start a run: for the command line, and as `shardwise.train`."""

import errno
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardwise.base import plugins
from shardwise.config import checks, parsing
from shardwise.config.sections import Config
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.journal import notices
from shardwise.rl.workers.preemption import Preemption


def train(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
) -> dict[str, Any]:
    """Train a model, or resume its run, as `shardwise train` does. Returns the summary that the command prints.

    Args:
        config: a YAML file, or a mapping whose keys are nested or dotted. Its `reward` may be a function.
        reward: a function, or a list of them, that takes the place of the config's. It runs in forked copies of this
            process.
    """
    with _as_our_errors("shardwise.train"):
        from shardwise.rl.rewards.reward import name_of
        from shardwise.rl.rewards.worker import passed_from_python

    if isinstance(config, Mapping) and plugins.are_functions(config.get("reward")):
        config, reward = {key: value for key, value in config.items() if key != "reward"}, reward or config["reward"]
    elif not isinstance(config, Mapping | str | os.PathLike):
        raise InputError(f"a config is a mapping or a YAML file, not {type(config).__name__}")
    if reward is not None and not plugins.are_functions(reward):
        raise InputError(f"reward= takes a function, not {reward!r}; a built-in reward is named in the config")
    functions = [reward] if callable(reward) else reward or ()
    name = f"<{'+'.join(map(name_of, functions))}>"
    if not logging.getLogger("shardwise").hasHandlers():
        notices.show()
    try:
        passed_from_python.update({name: reward} if reward else {})
        return start(parsing.parse_given(config, name if reward else None))
    finally:
        passed_from_python.pop(name, None)


def start(config: Config) -> dict[str, Any]:
    """A dry run prints its rows, and has no summary."""
    with _as_our_errors(f"the run in {config.run.dir}"):
        return _start(config)


@contextmanager
def _as_our_errors(what: str) -> Iterator[None]:
    """Any step can meet a full disk, or find no memory or descriptor left. `what` is named if the error has no file."""
    try:
        yield
    except (ShardwiseError, BrokenPipeError):
        raise
    except MemoryError as error:
        raise RunError(f"{what}: the driver ran out of memory") from error
    except OSError as error:
        hint = "; raise the limit with `ulimit -n`" if error.errno == errno.EMFILE else ""
        raise RunError(f"{error.filename or what}: {error.strerror or error}{hint}") from error


def _start(config: Config) -> dict[str, Any]:
    checks.check_run_dir(config.run.dir)
    notices.quieten_dependencies()
    preemption = Preemption()
    with preemption.listening(not config.run.dry):
        from shardwise.run.inputs import read_inputs

        inputs = read_inputs(config)
        from shardwise.run.driver import drive, dry_run

        if not config.run.dry:
            return drive(config, inputs, preemption)
    for row in dry_run(config, inputs):
        notices.result(json.dumps(row, default=str))
    return {}
