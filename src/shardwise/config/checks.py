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
from shardwise.config import reward_checks
from shardwise.config.paths import BASE_MODEL
from shardwise.config.sections import Config
from shardwise.config.sources import sources_of
from shardwise.errors import InputError
from shardwise.rl.agents.settings import VERL
from shardwise.rl.algorithms.settings import ADVANTAGES, LOSSES, SFT
from shardwise.rl.data.settings import DATASET_PREFIX
from shardwise.rl.rewards.settings import JUDGE, MODEL_PREFIX
from shardwise.rl.trainer.megatron import checks as megatron_checks
from shardwise.serving import checks as vllm_checks
from shardwise.weights.store import is_url

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SOURCE_NAME = re.compile(r"[\w/+-]+")

log = logging.getLogger(__name__)


def check_settings(config: Config) -> None:
    """What needs no file and no package."""
    trainer, generator, algorithm, rollout = config.trainer, config.generator, config.algorithm, config.rollout
    by_source = [source.config for source in sources_of(config).values()]
    faults = {
        "algorithm.mini_batches cannot be more than rollout.prompts: a group is never divided": algorithm.mini_batches
        > rollout.prompts,
        "algorithm.overlong_buffer cannot be more than rollout.max_new_tokens": algorithm.overlong_buffer
        > rollout.max_new_tokens,
        "algorithm.filter_by needs a rollout.n above 1, as a group of one never varies": algorithm.filter_by
        and rollout.n == 1,
        "algorithm.loss=sft samples nothing, so it takes no teacher or critic": algorithm.loss == SFT
        and (config.teacher.path or config.has_critic),
        "critic.warmup needs algorithm.advantage=gae": config.critic.warmup and algorithm.advantage != "gae",
        "val.every is set, but data.val is not": config.val.every and not any(each.data.val for each in by_source),
        "data.train and sources exclude each other; give those files a source of their own": config.data.train
        and config.sources,
        "data.drop_last cannot be combined with sources, whose epochs end at different steps": config.data.drop_last
        and config.sources,
        "algorithm.loss=sft samples nothing, so data.retire_after could retire nothing": algorithm.loss == SFT
        and config.data.retire_after,
        "trainer.ranks must be a multiple of trainer.tp times trainer.replicas": trainer.ranks
        % (trainer.tp * trainer.replicas),
        "trainer.ranks must be a multiple of trainer.tp times trainer.cp": trainer.ranks % (trainer.tp * trainer.cp),
        "trainer.ranks must be a multiple of trainer.ep times trainer.replicas": trainer.ranks
        % (trainer.ep * trainer.replicas),
        "trainer.cp shares packed rows, so it needs model.packing": trainer.cp > 1 and not config.model.packing,
        "algorithm.loss=sft samples nothing, so trainer.replay_routing has nothing to replay": algorithm.loss == SFT
        and trainer.replay_routing,
        "trainer.replay_routing needs vLLM's prefix cache, beside which it keeps the experts": trainer.replay_routing
        and generator.engine_args.get("enable_prefix_caching") is False,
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
    _check_sources(config)
    if rollout.top_k == 1 or rollout.top_p == 0:
        log.warning("rollout.top_k=1 and rollout.top_p=0 leave one token to draw, so it has no gradient")
    if rollout.n == 1 and algorithm.advantage in ("grpo", "dr_grpo") and config.reward != "none":
        log.warning("with rollout.n=1 every advantage is 0, so rewards cannot teach the model anything")


def check_sources_have_data(config: Config) -> None:
    for name, own in config.sources.items():
        if not (own.get("data.train") or own.get("data.val")):
            raise InputError(f"sources.{name} has neither data.train nor data.val")


def _check_sources(config: Config) -> None:
    if odd := [name for name in config.sources if not _SOURCE_NAME.fullmatch(name)]:
        raise InputError(f"sources: a name has only letters, digits and any of _ - + /, unlike {odd[0]!r:.80}")
    sources = sources_of(config).values()
    for source in sources:
        with source.named_in_errors():
            _check_agent(source.config)
            reward_checks.check_settings(source.config)
    if config.judge.url and not any(JUDGE in source.config.rewards for source in sources):
        log.warning("judge.url is set, but no reward is `judge`")


def _check_agent(config: Config) -> None:
    agent = config.agent
    if len(agent.named) > 1:
        raise InputError(f"{' and '.join(agent.named)} exclude each other; set only one")
    if agent.kwargs and not (agent.environment or agent.rollout or agent.tools == [VERL]):
        raise InputError("agent.kwargs needs agent.environment, agent.rollout or agent.tools=verl")
    if agent.named and config.algorithm.loss == SFT:
        raise InputError("algorithm.loss=sft samples nothing, so it takes no agent")
    for key, references in agent.named.items():
        if key == "agent.tools" and references == [VERL]:
            continue
        for reference in references:
            if ":" not in reference and not reference.startswith("<"):
                form = "file.py:Class" if key == "agent.environment" else "file.py:function"
                raise InputError(f"{key}: {reference!r} is not of the form {form}")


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
    for source in sources_of(config).values():
        with source.named_in_errors():
            _check_own_code(source.config)
            _check_data_files(source.config)
            reward_checks.check_surroundings(source.config)
    if config.data.template not in ("model", "raw"):
        _check_file("data.template", config.data.template)
    if config.generator.python and config.launch.backend == "local":
        _check_file("generator.python", config.generator.python)
    check_model_path(config)
    for key, path in (("teacher.path", config.teacher.path), ("critic.path", config.critic.path)):
        if path and not (os.path.isdir(path) or _HUB_NAME.fullmatch(path)):
            raise InputError(f"{key}: there is no folder {path}")
    if config.trainer.offload.dir and not os.path.isdir(config.trainer.offload.dir):
        raise InputError(f"trainer.offload.dir: there is no folder {config.trainer.offload.dir}")
    for tracker in config.run.trackers:
        extras.require(tracker, tracker, "run.trackers")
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


def _check_own_code(config: Config) -> None:
    """The user's functions, classes, judge's prompt and reward models."""
    for key, references in config.functions.items():
        for reference in references:
            if reference in passed_from_python:
                continue
            if reference.startswith("<"):
                raise InputError(
                    f"{key}: {reference} was passed from Python; pass it again, or name a file.py:function"
                )
            if key == "reward":
                _check_function(key, reference, reward_checks.NAMES)
            if file := reference.rpartition(":")[0]:
                _check_file(key, file)
    if JUDGE in config.rewards and config.judge.prompt:
        _check_file("judge.prompt", config.judge.prompt)
    for reward in config.rewards:
        path = reward.removeprefix(MODEL_PREFIX)
        if path != reward and not (os.path.isdir(path) or _HUB_NAME.fullmatch(path)):
            raise InputError(f"reward: there is no folder {path}")


def _check_data_files(config: Config) -> None:
    for key, files in (("data.train", config.data.train), ("data.val", config.data.val)):
        for file in files:
            if file.startswith(DATASET_PREFIX) or file in passed_from_python:
                continue
            if file.startswith("<") and not os.path.exists(file):
                raise InputError(f"{key}: {file} was passed from Python; pass it again, or name a file")
            if not os.path.exists(file):
                is_hub_name = re.fullmatch(r"[\w-]+/[\w-]+", file)
                hint = f"; for a Hugging Face dataset, write hf:{file}:train" if is_hub_name else ""
                raise InputError(f"{key}: there is no file {file}{hint}")
            if not (os.path.isfile(file) or os.path.isdir(file)):
                raise InputError(f"{key}: {file} is a pipe or a device; a run reads its prompts from a file")


def _check_file(key: str, file: str) -> None:
    if not os.path.isfile(file):
        raise InputError(f"{key}: there is no file {file}")


def _check_function(key: str, value: str, built_in: Collection[str]) -> None:
    if ":" not in value and value not in built_in and not value.startswith("<"):
        nearest = get_close_matches(value.lower(), built_in, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the built-in ones are {', '.join(built_in)}"
        raise InputError(f"{key}: {value!r} is neither built in nor of the form file.py:function; {hint}")
