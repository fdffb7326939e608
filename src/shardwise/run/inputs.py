"""Read and check all that a run is given, cheapest first, before any weights are loaded."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from shardwise.config.sections import Config
from shardwise.config.sources import DataSource, sources_of
from shardwise.errors import InputError
from shardwise.journal.checkpoints import fetch_run_folder
from shardwise.rl.algorithms.settings import SFT
from shardwise.rl.data.examples import Example, Examples, read_examples
from shardwise.rl.data.lengths import Limit, fit
from shardwise.rl.data.prompts import Prompt, Renderer
from shardwise.rl.model import files
from shardwise.rl.model.prompting import make_renderer
from shardwise.rl.records.requests import Sampling
from shardwise.rl.rewards import verl
from shardwise.rl.rewards.builtin import BUILT_IN, check_answer
from shardwise.run import fingerprints, origin

Purpose = Literal["train", "own loop", "eval"]

_NO_LIMIT = 1 << 40
_ROOM_WITHOUT_A_CONTEXT = 32768  # for a model that names no limit, such as a recurrent one


@dataclass(frozen=True)
class Inputs:
    config: Config
    purpose: Purpose
    train: list[Example]
    val: list[Example]
    sources: dict[str, DataSource]  # that have rows, or may be given some
    data_files: dict[str, list[Path | str]]  # by config key
    model_folder: Path
    facts: files.ModelFacts
    renderer: Renderer
    sampling: Sampling
    val_sampling: Sampling
    longest: int  # no prompt and response together have more tokens
    columns: frozenset[str] | None  # that a reward finds in any row; None if rows may yet come

    @property
    def samples(self) -> bool:
        """Whether there is a generator. `shardwise train` needs none for SFT."""
        return _samples(self.config, self.purpose)

    @property
    def room(self) -> int:
        """The most tokens in one context."""
        return _room(self.config, self.facts)

    @property
    def rows_a_step(self) -> int:
        return self.config.rollout.prompts if self.samples else self.config.sft.rows

    @property
    def epoch_length(self) -> int:
        left_out = len(self.train) % self.rows_a_step if self.config.data.drop_last else 0
        return len(self.train) - left_out

    @property
    def steps(self) -> int:
        if self.config.run.epochs and self.train:
            return math.ceil(self.config.run.epochs * self.epoch_length / self.rows_a_step)
        return self.config.run.steps

    @property
    def has_agents(self) -> bool:
        """Whether any training row starts an episode, and not a single reply."""
        return any(source.config.agent.named and source.config.data.train for source in self.sources.values())

    @cached_property
    def is_mixed(self) -> bool:
        """Whether its metrics tell sources apart."""
        return bool(self.config.sources) or len({example.label for example in self.train}) > 1

    @cached_property
    def data_fingerprints(self) -> dict[str, str]:
        """By config key."""
        return {key: fingerprints.of_data(files) for key, files in self.data_files.items() if files}

    def config_of(self, example: Example) -> Config:
        """With the keys that the row's source sets for itself."""
        return self.sources[example.source_key].config

    def prompts(self, examples: list[Example], sampling: Sampling) -> list[Prompt]:
        """Their tokens, truncated if the config says so."""
        limit = _limit(self.config, self.facts, sampling.max_new_tokens, trained=sampling is not self.val_sampling)
        prompts = self.renderer.render(examples) if examples else []
        if self.config.data.overlong.startswith("truncate"):
            return [self.renderer.truncated(prompt, limit.tokens) for prompt in prompts]
        for example, prompt in zip(examples, prompts, strict=True):
            if len(prompt.tokens) > limit.tokens:
                raise InputError(f"{example.where}: the prompt is longer than {limit.reason} allows")
        return prompts

    def texts(self, examples: list[Example]) -> list[str | None]:
        """What the model first reads of each; None where an agent decides that."""
        return [self._text(example) if needs_prompts(self.config_of(example)) else None for example in examples]

    def _text(self, example: Example) -> str:
        if self.config.data.overlong.startswith("truncate"):
            return self.prompts([example], self.sampling)[0].text
        return self.renderer.text(example)


class _SourceRows(NamedTuple):
    source: DataSource
    train: Examples
    val: Examples


def needs_prompts(config: Config) -> bool:
    """Whether a row's prompt begins its episode and `reward` ends it. An environment or a function does both itself."""
    return not (config.agent.environment or config.agent.rollout)


def check_answers(config: Config, examples: list[Example]) -> None:
    """Raise if the reward could not score one of these rows."""
    for reward in (each for each in config.rewards if each in BUILT_IN):
        for example in examples:
            check_answer(reward, example.answer, example.where)
    if verl.NAME in config.rewards:
        first_of_each = {example.source: example.where for example in reversed(examples)}
        for source, where in first_of_each.items():
            verl.check_source(source, where)


def read_inputs(config: Config, purpose: Purpose = "train", *, weights: bool = True) -> Inputs:
    """`shardwise eval` reads only `data.val`. Without `weights`, a model's are not downloaded."""
    samples = _samples(config, purpose)
    read = [_read_source(source, purpose) for source in sources_of(config).values()]
    read = [each for each in read if each.train.examples or each.val.examples or purpose == "own loop"]
    parts = [part for each in read for part in (each.train, each.val)]

    if purpose != "eval" and not config.run.dry:
        fetch_run_folder(config.checkpoint, Path(config.run.dir))  # which may hold the model, or name its commit
    folder = origin.locate_model(config, weights=weights and not config.run.dry)
    facts = files.read_facts(folder, config.model.context)
    renderer = make_renderer(folder, facts, config.data, config.model.image_options)
    with_images = next((each for part in parts for each in part.examples if each.images), None)
    if with_images and facts.vision:
        _check_takes_images(config, folder, with_images.where)
    sampling, val_sampling = _samplings(config, facts)

    kept: dict[str, list[Example]] = defaultdict(list)
    data_files, longest = {}, 0
    for source, train, val in read:
        if renderer.is_raw and source.config.data.system is not None:
            raise InputError(f"{source.key('data.system')} needs a chat template; set data.template")
        for key, part, how in (("data.train", train, sampling), ("data.val", val, val_sampling)):
            examples, data_files[source.key(key)] = part.examples, part.files
            if examples and samples and needs_prompts(source.config):
                limit = _limit(config, facts, how.max_new_tokens, trained=how is sampling)
                examples, length, _ = fit(examples, renderer, limit, config.data.overlong)
                longest = max(longest, length + how.max_new_tokens)
            kept[key] += examples
        if source.config.agent.named or purpose == "own loop":
            longest = max(longest, _room(config, facts))
    inputs = Inputs(
        config,
        purpose,
        kept["data.train"],
        kept["data.val"],
        {each.source.name: each.source for each in read},
        data_files,
        folder,
        facts,
        renderer,
        sampling,
        val_sampling,
        longest,
        None if purpose == "own loop" else frozenset(name for part in parts for name in part.columns),
    )
    if not samples:
        from shardwise.run import sft  # which needs torch, and these inputs

        inputs = sft.check_rows(inputs)
    if purpose == "train" and not inputs.epoch_length:
        key = "rollout.prompts" if samples else "sft.rows"
        raise InputError(f"data.drop_last leaves nothing: {len(inputs.train)} prompts are fewer than {key}")
    return inputs


def _read_source(source: DataSource, purpose: Purpose) -> _SourceRows:
    config, prompted = source.config, needs_prompts(source.config)
    with source.named_in_errors():
        train, val = (
            read_examples(files, config.data, prompt_needed=prompted, source_key=source.name)
            for files in ([] if purpose == "eval" else config.data.train, config.data.val)
        )
        if _samples(config, purpose) and prompted and purpose != "own loop":
            check_answers(config, [*train.examples, *val.examples])
    return _SourceRows(source, train, val)


def _samples(config: Config, purpose: Purpose) -> bool:
    return purpose != "train" or config.algorithm.loss != SFT


def _room(config: Config, facts: files.ModelFacts) -> int:
    return min(filter(None, (facts.context, config.trainer.micro_batch_tokens)), default=_ROOM_WITHOUT_A_CONTEXT)


def _samplings(config: Config, facts: files.ModelFacts) -> tuple[Sampling, Sampling]:
    """For training, and for validation."""
    rollout, val = config.rollout, config.val
    training = Sampling(
        rollout.temperature,
        rollout.max_new_tokens,
        facts.vocabulary,
        facts.eos_ids,
        tuple(rollout.stop),
        facts.placeholder_ids,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        trained=True,
    )
    new_tokens = val.max_new_tokens or rollout.max_new_tokens
    return training, replace(
        training,
        temperature=val.temperature,
        max_new_tokens=new_tokens,
        top_p=val.top_p,
        top_k=val.top_k,
        trained=False,
    )


def _check_takes_images(config: Config, folder: Path, where: str) -> None:
    import torch

    from shardwise.rl.model import build, packed, vision

    obstacle = packed.obstacle(build.on_meta(folder, torch.float32)) if config.model.packing else "model.packing is off"
    if obstacle:
        raise InputError(f"{where}: images need packed sequences, which this model cannot take: {obstacle}")
    if config.generator.engine == "vllm":
        vision.Vision(folder, {}).check_for_vllm(where)


def _limit(config: Config, facts: files.ModelFacts, new_tokens: int, *, trained: bool) -> Limit:
    wholes = {
        "the model's context": facts.context,
        "trainer.micro_batch_tokens": config.trainer.micro_batch_tokens if trained else None,
    }
    limits = [Limit(config.data.max_prompt_tokens or _NO_LIMIT, "data.max_prompt_tokens")]
    for name, tokens in wholes.items():
        if tokens and tokens <= new_tokens:
            raise InputError(f"{new_tokens} new tokens leave no room for a prompt in {name} of {tokens}")
        limits += [Limit(tokens - new_tokens, f"{name} of {tokens}, less {new_tokens} new tokens,")] if tokens else []
    return min(limits)
