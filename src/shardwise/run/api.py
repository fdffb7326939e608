"""Start a run: for the command line, and as `shardwise.train`."""

import errno
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from shardwise.base import plugins
from shardwise.config import checks, parsing, peft
from shardwise.config.objects import PassedObjects
from shardwise.config.sections import Config
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.journal import notices
from shardwise.rl.workers.preemption import Preemption
from shardwise.run.callback import Callback

if TYPE_CHECKING:  # it needs NumPy, which `--help` does without
    from shardwise.run.summary import Summary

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
    data: Iterable[Mapping[str, Any]] | None = None,
    val: Iterable[Mapping[str, Any]] | None = None,
    loss: Callable[..., Any] | None = None,
    lora: Any = None,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Train a model, or resume its run, as `shardwise train` does.

    The objects take the place of the config's keys, and a mapping may hold them under those keys too. Rewards and
    agents run in forked copies of this process, and the loss in the trainer's processes.

    Args:
        config: a YAML file, or a mapping whose keys are nested or dotted.
        reward: a function, or a list of them.
        tools: functions that the model may call.
        environment: a class with `reset` and `step`, or one written for TRL.
        rollout: an async function of a `Policy` and a row.
        data: the rows of `data.train`, as a `datasets.Dataset` or a list of mappings.
        val: those of `data.val`.
        loss: a function of `(tokens, settings)`, as `algorithm.loss` names one.
        lora: a peft `LoraConfig`, or `all-linear` for peft's rank and scale on every linear layer.
        callback: gets each step's metrics. If it returns True, the run is validated, saved and ended there.

    Returns:
        The summary that the command prints; `metrics` and `validation`, with a mapping of numbers for each step and
        each validation; and `stopped`, which says whether the callback ended the run early.
    """
    if callback is not None:
        if not callable(callback):
            raise InputError(f"callback= takes a function, not {callback!r:.80}")
        plugins.check_call(callback, "callback=", "a step's metrics", {})
    agent: dict[str, Any] = {"tools": tools, "environment": environment, "rollout": rollout}
    with configured(config, lora=lora, data=data, val=val, reward=reward, loss=loss, **agent) as parsed:
        summary = start(parsed, callback)
    return {} if summary is None else summary.as_mapping()


@contextmanager
def configured(config: GivenConfig, *, needs_data: bool = True, lora: Any = None, **arguments: Any) -> Iterator[Config]:
    """The checked config for the arguments of `train`. Until the block ends, workers can find the objects in it."""
    if not isinstance(config, Mapping | str | os.PathLike):
        raise InputError(f"a config is a mapping or a YAML file, not {type(config).__name__}")
    if not logging.getLogger("shardwise").hasHandlers():
        notices.show()
    with closing(PassedObjects()) as objects:
        passed = objects.values_for(arguments)
        if lora is not None:
            passed |= parsing.read_mapping(peft.lora_values(lora))
        if isinstance(config, Mapping):
            config = objects.with_names(config)
        yield parsing.parse_given(config, passed, needs_data=needs_data)


def start(config: Config, callback: Callback | None = None) -> "Summary | None":
    """A dry run prints its rows, and has no summary."""
    with as_our_errors(f"the run in {config.run.dir}"):
        return _start(config, callback)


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


def _start(config: Config, callback: Callback | None) -> "Summary | None":
    checks.check_run_dir(config.run.dir)
    notices.quieten_dependencies()
    preemption = Preemption()
    with preemption.listening(not config.run.dry):
        from shardwise.run.inputs import read_inputs

        inputs = read_inputs(config)
        from shardwise.run.driver import drive, dry_run

        if not config.run.dry:
            return drive(config, inputs, preemption, callback)
    for row in dry_run(config, inputs):
        notices.result(json.dumps(row, default=str))
    return None
