"""The faults of a config that no single value shows. All of it runs before any heavy import."""

import contextlib
import importlib.metadata
import logging
import os
import re
from collections.abc import Collection
from difflib import get_close_matches

from shardwise.base import extras
from shardwise.base.plugins import passed_from_python
from shardwise.config.paths import BASE_MODEL
from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.agents.settings import VERL
from shardwise.rl.algorithms.settings import ADVANTAGES, LOSSES, SFT
from shardwise.rl.data.settings import DATASET_PREFIX
from shardwise.rl.rewards import verl
from shardwise.rl.rewards.builtin import BUILT_IN
from shardwise.rl.trainer.megatron import checks as megatron_checks
from shardwise.serving import checks as vllm_checks
from shardwise.weights.store import is_url

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

log = logging.getLogger(__name__)


def check_settings(config: Config) -> None:
    """What needs no file and no package."""
    trainer, generator, algorithm, rollout = config.trainer, config.generator, config.algorithm, config.rollout
    faults = {
        "algorithm.mini_batches cannot be more than rollout.prompts: a group is never divided": algorithm.mini_batches
        > rollout.prompts,
        "algorithm.overlong_buffer cannot be more than rollout.max_new_tokens": algorithm.overlong_buffer
        > rollout.max_new_tokens,
        "algorithm.filter_by needs a rollout.n above 1, as a group of one never varies": algorithm.filter_by
        and rollout.n == 1,
        f"{' and '.join(config.agent.named)} exclude each other; set only one": len(config.agent.named) > 1,
        "agent.kwargs needs agent.environment, agent.rollout or agent.tools=verl": config.agent.kwargs
        and not (config.agent.environment or config.agent.rollout or config.agent.tools == [VERL]),
        "algorithm.loss=sft samples nothing, so it takes no agent": algorithm.loss == SFT and config.agent.named,
        "algorithm.loss=sft samples nothing, so it takes no teacher or critic": algorithm.loss == SFT
        and (config.teacher.path or config.has_critic),
        "critic.warmup needs algorithm.advantage=gae": config.critic.warmup and algorithm.advantage != "gae",
        "val.every is set, but data.val is not": config.val.every and not config.data.val,
        "trainer.ranks must be a multiple of trainer.tp times trainer.replicas": trainer.ranks
        % (trainer.tp * trainer.replicas),
        "trainer.ranks must be a multiple of trainer.tp times trainer.cp": trainer.ranks % (trainer.tp * trainer.cp),
        "trainer.ranks must be a multiple of trainer.ep times trainer.replicas": trainer.ranks
        % (trainer.ep * trainer.replicas),
        "trainer.cp shares packed rows, so it needs model.packing": trainer.cp > 1 and not config.model.packing,
        "generator.tp and generator.engine_args need generator.engine=vllm": generator.engine != "vllm"
        and (generator.tp > 1 or generator.engine_args),
        "sync.mode=direct moves host weights into shared memory, undoing trainer.offload.params": config.sync.mode
        == "direct"
        and trainer.offload.params != "none",
        "sync.url makes no connection, so it excludes sync.mode=direct, sync.relay and sync.transport": config.sync.url
        and (config.sync.mode == "direct" or config.sync.relay or config.sync.transport != "auto"),
        "sync.delta needs sync.mode=staged, which keeps the version before": config.sync.delta
        and config.sync.mode == "direct",
        "rollout.ahead needs sync.mode=staged, as the generator pulls while the weights change": rollout.ahead
        and config.sync.mode == "direct",
        "rollout.ahead cannot be combined with launch.colocate, where the two sides take turns": rollout.ahead
        and config.launch.colocate,
        "launch.accelerators, launch.address and launch.nodes need launch.backend=ray": config.launch.backend != "ray"
        and (config.launch.address or config.launch.nodes or config.launch.accelerators is not None),
    }
    if fault := next((message for message, found in faults.items() if found), None):
        raise InputError(fault)
    megatron_checks.check_settings(trainer, config.lora)
    if generator.engine == "vllm":
        vllm_checks.check_settings(generator.engine_args, rollout.temperature, config.val.temperature)
    _check_function("algorithm.advantage", algorithm.advantage, ADVANTAGES)
    _check_function("algorithm.loss", algorithm.loss, (*LOSSES, SFT))
    for key, references in config.agent.named.items():
        if key == "agent.tools" and references == [VERL]:
            continue
        for reference in references:
            if ":" not in reference and not reference.startswith("<"):
                form = "file.py:Class" if key == "agent.environment" else "file.py:function"
                raise InputError(f"{key}: {reference!r} is not of the form {form}")
    if rollout.n == 1 and algorithm.advantage in ("grpo", "dr_grpo") and config.reward != "none":
        log.warning("with rollout.n=1 every advantage is 0, so rewards cannot teach the model anything")


def check_model_path(config: Config) -> None:
    path = config.model.path
    if os.path.isdir(os.path.join(config.run.dir, BASE_MODEL)):  # the run that it names may have been deleted
        return
    if not (is_url(path) or os.path.isdir(path) or _HUB_NAME.fullmatch(path)):
        raise InputError(f"model.path: there is no folder {path}")


def check_run_dir(path: str) -> None:
    """That it can be made and written, without doing either."""
    nearest = os.path.abspath(path)
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        raise InputError(f"run.dir: cannot write to {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"run.dir: cannot write to {path}: {nearest} may not be written")


def check_surroundings(config: Config) -> None:
    """That the files are there, and the extras installed."""
    files = []
    for key, references in config.functions.items():
        for reference in references:
            if reference in passed_from_python:
                continue
            if reference.startswith("<"):
                raise InputError(
                    f"{key}: {reference} was passed from Python; pass it again, or name a file.py:function"
                )
            files.append((key, reference.rpartition(":")[0]))
    if config.reward not in passed_from_python:
        _check_function("reward", config.reward, [*BUILT_IN, verl.NAME])
    if config.data.template not in ("model", "raw"):
        files.append(("data.template", config.data.template))
    if config.generator.python and config.launch.backend == "local":
        files.append(("generator.python", config.generator.python))
    for key, file in files:
        if file and not os.path.isfile(file):
            raise InputError(f"{key}: there is no file {file}")
    for key, sources in (("data.train", config.data.train), ("data.val", config.data.val)):
        for source in sources:
            if not source.startswith(DATASET_PREFIX) and not os.path.exists(source):
                hint = (
                    f"; for a Hugging Face dataset, write hf:{source}:train"
                    if re.fullmatch(r"[\w-]+/[\w-]+", source)
                    else ""
                )
                raise InputError(f"{key}: there is no file {source}{hint}")
            if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
                raise InputError(f"{key}: {source} is a pipe or a device; a run reads its prompts from a file")
    check_model_path(config)
    for key, path in (("teacher.path", config.teacher.path), ("critic.path", config.critic.path)):
        if path and not (os.path.isdir(path) or _HUB_NAME.fullmatch(path)):
            raise InputError(f"{key}: there is no folder {path}")
    if config.trainer.offload.dir and not os.path.isdir(config.trainer.offload.dir):
        raise InputError(f"trainer.offload.dir: there is no folder {config.trainer.offload.dir}")
    if config.scoring.kwargs and config.reward in BUILT_IN:
        raise InputError(f"scoring.kwargs: the reward {config.reward} takes no arguments")
    for tracker in config.run.trackers:
        extras.require(tracker, tracker, "run.trackers")
    if config.reward == "math_verify":
        extras.require("math_verify", "math", "reward=math_verify")
    if config.lora.rank:
        extras.require("peft", "lora", "lora.rank")
    if config.trainer.backend == "megatron":
        extras.require("megatron", "megatron", "trainer.backend=megatron")
    if config.launch.backend == "ray":
        extras.require("ray", "ray", "launch.backend=ray")
    elif config.generator.engine == "vllm" and not config.generator.python:
        extras.require("vllm", "vllm", "generator.engine=vllm, with no generator.python,")
        # A build under another name is checked when it starts.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            vllm_checks.check_version(importlib.metadata.version("vllm"))


def _check_function(key: str, value: str, built_in: Collection[str]) -> None:
    if ":" not in value and value not in built_in:
        nearest = get_close_matches(value.lower(), built_in, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the built-in ones are {', '.join(built_in)}"
        raise InputError(f"{key}: {value!r} is neither built in nor of the form file.py:function; {hint}")
