"""Read and check all that a run is given, cheapest first, before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path

from shardwise.data.examples import Example, read_examples
from shardwise.data.prompts import Renderer
from shardwise.data.rollout import Rollout, Sampling
from shardwise.errors import InputError
from shardwise.model import files
from shardwise.rewards.builtin import BUILT_IN, check_answer
from shardwise.run.config import Config

_DEFAULT_MICRO_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Inputs:
    train: list[Example]
    val: list[Example]
    model_folder: Path
    facts: files.ModelFacts
    renderer: Renderer
    sampling: Sampling
    micro_batch_tokens: int

    def completion(self, rollout: Rollout) -> str:
        """What a reward function sees: no special tokens, and nothing from a stop string on."""
        tokens = rollout.response[:-1] if rollout.stop_reason == "eos" else rollout.response
        text: str = self.facts.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text[: min((text.index(stop) for stop in rollout.sampling.stop if stop in text), default=len(text))]


def read_inputs(config: Config) -> Inputs:
    train = read_examples(Path(config.data.train), config.data)
    val = read_examples(Path(config.data.val), config.data) if config.data.val else []
    if config.reward in BUILT_IN:
        for example in (*train, *val):
            check_answer(config.reward, example.answer, example.where)

    folder = files.locate(config.model.path)
    facts = files.read_facts(folder)
    renderer, new_tokens = Renderer(facts.tokenizer, config.data), config.rollout.max_new_tokens

    def longest(examples: list[Example], limits: dict[str, int | None]) -> int:
        length, example = renderer.longest(examples)
        for name, limit in limits.items():
            if limit and length + new_tokens > limit:
                raise InputError(
                    f"{example.where}: {length} tokens of prompt and rollout.max_new_tokens={new_tokens} "
                    f"do not fit in {name} of {limit}"
                )
        return length + new_tokens

    context = {"the model's context": facts.context}
    needed = longest(train, {**context, "trainer.micro_batch_tokens": config.trainer.micro_batch_tokens})
    if val:
        longest(val, context)
    sampling = Sampling(
        config.rollout.temperature, new_tokens, facts.vocabulary, facts.eos_ids, tuple(config.rollout.stop)
    )
    micro_batch_tokens = config.trainer.micro_batch_tokens or max(needed, _DEFAULT_MICRO_BATCH_TOKENS)
    return Inputs(train, val, folder, facts, renderer, sampling, micro_batch_tokens)
