"""Start a run: for the command line, and as `shardwise.train`."""

import errno
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from shardwise.config import checks, parsing
from shardwise.config.objects import PassedObjects
from shardwise.config.sections import Config
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.journal import notices
from shardwise.rl.workers.preemption import Preemption

Functions = Callable[..., Any] | Sequence[Callable[..., Any]]
Factories = Callable[[], Any] | dict[str, Callable[[], Any]]
GivenConfig = Mapping[str, Any] | str | os.PathLike[str]


def train(
    config: GivenConfig,
    *,
    reward: Functions | None = None,
    tools: Functions | None = None,
    environment: Factories | None = None,
    rollout: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Train a model, or resume its run, as `shardwise train` does. Returns the summary that the command prints.

    The other arguments take the place of the config's `reward` and `agent.*` keys, and a mapping may hold such objects
    under those keys too. They run in forked copies of this process.

    Args:
        config: a YAML file, or a mapping whose keys are nested or dotted.
        reward: a function, or a list of them.
        tools: functions that the model may call.
        environment: a class with `reset` and `step`, or one written for TRL.
        rollout: an async function of a `Policy` and a row.
    """
    with configured(config, reward=reward, tools=tools, environment=environment, rollout=rollout) as parsed:
        return start(parsed)


@contextmanager
def configured(
    config: GivenConfig,
    *,
    reward: Functions | None = None,
    tools: Functions | None = None,
    environment: Factories | None = None,
    rollout: Callable[..., Any] | None = None,
    needs_data: bool = True,
) -> Iterator[Config]:
    """The checked config for the arguments of `train`. Until the block ends, workers can find the objects in it."""
    if not isinstance(config, Mapping | str | os.PathLike):
        raise InputError(f"a config is a mapping or a YAML file, not {type(config).__name__}")
    if not logging.getLogger("shardwise").hasHandlers():
        notices.show()
    arguments = {"reward": reward, "agent.tools": tools, "agent.environment": environment, "agent.rollout": rollout}
    with closing(PassedObjects()) as objects:
        passed = {key: objects.names_for(key, value) for key, value in arguments.items() if value is not None}
        if isinstance(config, Mapping):
            config = objects.with_names(config)
        yield parsing.parse_given(config, passed, needs_data=needs_data)


def start(config: Config) -> dict[str, Any]:
    """A dry run prints its rows, and has no summary."""
    with as_our_errors(f"the run in {config.run.dir}"):
        return _start(config)


@contextmanager
def as_our_errors(what: str) -> Iterator[None]:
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
