"""Read and check all that a run is given, cheapest first, before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.data.examples import Example, read_examples
from shardwise.rl.data.lengths import Limit, fit
from shardwise.rl.data.prompts import Processor, Prompt, Renderer
from shardwise.rl.model import files
from shardwise.rl.records.rollout import Rollout, Sampling
from shardwise.rl.rewards import verl
from shardwise.rl.rewards.builtin import BUILT_IN, check_answer
from shardwise.run import origin

_NO_LIMIT = 1 << 40


@dataclass(frozen=True)
class Inputs:
    config: Config
    train: list[Example]
    val: list[Example]
    data_files: dict[str, list[Path]]  # by config key
    model_folder: Path
    facts: files.ModelFacts
    renderer: Renderer
    sampling: Sampling
    val_sampling: Sampling
    longest: int  # no prompt and response together have more tokens
    columns: frozenset[str]  # that a reward finds in any row

    @property
    def epoch_length(self) -> int:
        return len(self.train) - (len(self.train) % self.config.rollout.prompts if self.config.data.drop_last else 0)

    @property
    def steps(self) -> int:
        epochs = self.config.run.epochs
        return -(-epochs * self.epoch_length // self.config.rollout.prompts) if epochs else self.config.run.steps

    def prompts(self, examples: list[Example], sampling: Sampling) -> list[Prompt]:
        limit = _limit(self.config, self.facts, sampling.max_new_tokens, trained=sampling is not self.val_sampling)
        prompts = self.renderer.render(examples)
        if self.config.data.overlong.startswith("truncate"):
            return [self.renderer.truncated(prompt, limit.tokens) for prompt in prompts]
        for example, prompt in zip(examples, prompts, strict=True):
            if len(prompt.tokens) > limit.tokens:  # only a tokenizer that makes more tokens than bytes gets here
                raise InputError(f"{example.where}: the prompt is longer than {limit.reason} allows")
        return prompts

    def completion(self, rollout: Rollout) -> str:
        """What a reward function sees: no special tokens, and nothing from a stop string on."""
        tokens = rollout.response[:-1] if rollout.stop_reason == "eos" else rollout.response
        text: str = self.facts.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text[: min((text.index(stop) for stop in rollout.sampling.stop if stop in text), default=len(text))]


def read_inputs(config: Config, *, weights: bool = True) -> Inputs:
    train, val = read_examples(config.data.train, config.data), read_examples(config.data.val, config.data)
    for example in (*train.examples, *val.examples):
        if config.reward in BUILT_IN:
            check_answer(config.reward, example.answer, example.where)
    if config.reward == verl.NAME:
        for source, where in {each.source: each.where for each in (*train.examples, *val.examples)[::-1]}.items():
            verl.check_source(source, where)

    folder = origin.locate_model(config, weights=weights and not config.run.dry)
    facts = files.read_facts(folder, config.model.context)
    renderer, rollout = _renderer(config, folder, facts), config.rollout
    with_images = next((each for each in (*train.examples, *val.examples) if each.images), None)
    if with_images and facts.vision:
        _check_takes_images(config, folder, with_images.where)
    sampling = Sampling(
        rollout.temperature,
        rollout.max_new_tokens,
        facts.vocabulary,
        facts.eos_ids,
        tuple(rollout.stop),
        facts.placeholder_ids,
    )
    val_sampling = replace(
        sampling,
        temperature=config.val.temperature,
        max_new_tokens=config.val.max_new_tokens or rollout.max_new_tokens,
        top_p=config.val.top_p,
        top_k=config.val.top_k,
    )
    kept, longest = [], 0
    for examples, each in ((train.examples, sampling), (val.examples, val_sampling)):
        if examples:
            limit = _limit(config, facts, each.max_new_tokens, trained=each is sampling)
            examples, length, _ = fit(examples, renderer, limit, config.data.overlong)
            longest = max(longest, length + each.max_new_tokens)
        kept.append(examples)
    if config.data.drop_last and len(kept[0]) < rollout.prompts:
        raise InputError(f"data.drop_last leaves nothing: {len(kept[0])} prompts are fewer than rollout.prompts")
    data_files = {"data.train": train.files, "data.val": val.files}
    columns = frozenset(train.columns | val.columns)
    return Inputs(
        config, kept[0], kept[1], data_files, folder, facts, renderer, sampling, val_sampling, longest, columns
    )


def _check_takes_images(config: Config, folder: Path, where: str) -> None:
    import torch

    from shardwise.rl.model import build, packed

    obstacle = packed.obstacle(build.on_meta(folder, torch.float32)) if config.model.packing else "model.packing is off"
    if obstacle:
        raise InputError(f"{where}: images need packed sequences, which this model cannot take: {obstacle}")


def _renderer(config: Config, folder: Path, facts: files.ModelFacts) -> Renderer:
    if not facts.vision:
        return Renderer(facts.tokenizer, config.data)
    from shardwise.rl.model.vision import Vision

    vision = Vision(folder, config.model.image_options)
    template = vision.processor.chat_template
    if isinstance(template, dict):  # unlike a tokenizer, a processor takes no other for a row with tools
        template = template.get("default")
    facts.tokenizer.chat_template = template or facts.tokenizer.chat_template
    processor = Processor(vision.expand, facts.placeholder_ids, _adds_bos(vision.processor))
    return Renderer(facts.tokenizer, config.data, processor)


def _adds_bos(processor: Any) -> bool:
    try:
        tokens = processor(text=["a"])["input_ids"][0]
    except Exception:  # it takes no text without an image; most leave the choice to their tokenizer
        return True
    return bool(tokens[0] == processor.tokenizer.bos_token_id)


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
