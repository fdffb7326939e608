"""`reward=model:PATH`, as the driver sees it: its checks, and a conversation's tokens. The trainer's ranks run it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from shardwise.errors import InputError
from shardwise.rl.data import conversations
from shardwise.rl.data.conversations import Messages
from shardwise.rl.data.examples import Example
from shardwise.rl.data.templates import Template
from shardwise.rl.model import audit, files
from shardwise.rl.model.classifier import classifier_on_meta
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.rewards.scorer import RewardFailedError
from shardwise.rl.rewards.settings import MODEL_PREFIX
from shardwise.rl.rewards.tray import Tokenised
from shardwise.rl.rewards.trl import with_arguments_as_objects
from shardwise.weights.checkpoint import quantised, safetensors

_TRIED_AT_THE_START = 1024  # rows
_FEWEST_TOKENS = 2

log = logging.getLogger(__name__)


class RewardModel:
    """Making it refuses a model that could give no score. Without `weights`, they are not downloaded."""

    def __init__(self, name: str, *, weights: bool) -> None:
        self._name = name
        try:
            self.folder = files.locate(name.removeprefix(MODEL_PREFIX), weights=weights)
            config = _read_config(self.folder)
            self._tokenizer = _read_tokenizer(self.folder, config)
            audit.refuse_other_models(self.folder)
            model = classifier_on_meta(self.folder, torch.float32)
            if weights or safetensors.has_weights(self.folder):
                audit.open_original(self.folder, model)
        except InputError as error:
            raise InputError(f"reward: {str(error).removeprefix('model.path: ').removeprefix('reward: ')}") from None
        self._context = _context_of(config, self._tokenizer)
        self._template = Template(self._tokenizer, None, name) if self._tokenizer.chat_template else None
        if self._template is None:
            log.info("the reward %s has no chat template, so it reads the prompt and the reply as they are", name)

    def tokenise(self, messages: Messages, where: str) -> Tokenised:
        """The whole conversation. One that the model cannot read is a failure, as a part would get another score."""
        try:
            tokens, types = self._encoded(messages, where)
        except InputError as error:
            raise RewardFailedError(f"the reward {self._name} failed on {error}") from None
        if len(tokens) < _FEWEST_TOKENS:
            raise RewardFailedError.after(1, self._name, where, "the conversation is empty")
        if self._context and len(tokens) > self._context:
            cause = f"the conversation has {len(tokens)} tokens, and the model reads {self._context}"
            remedies = "lower rollout.max_new_tokens, or let scoring.drop_rate drop such groups"
            raise RewardFailedError.after(1, self._name, where, f"{cause}; {remedies}")
        return Tokenised(tokens, types)

    def check(self, prompts: Sequence[tuple[Example, Messages]], new_tokens: int) -> None:
        """Raise for a row that it could never score. The first rows are tried, and the longest."""
        if with_images := next((example for example, _ in prompts if example.images), None):
            raise InputError(f"{with_images.where} has images, but the reward {self._name} is given only text")
        longest = max(prompts, key=lambda prompt: len(str(prompt[1])))
        lengths = {
            example.where: len(self._encoded([*messages, {"role": "assistant", "content": ""}], example.where).tokens)
            for example, messages in (*prompts[:_TRIED_AT_THE_START], longest)
        }
        where, length = max(lengths.items(), key=lambda item: item[1])
        if not self._context or length + new_tokens <= self._context:
            return
        fault = f"{where}: the prompt takes {length} of the {self._context} tokens that the reward {self._name} reads"
        if length >= self._context:
            raise InputError(f"{fault}; data.max_prompt_tokens and data.overlong=drop can leave such rows out")
        log.warning("%s, so a reply of %d may not fit. That is a failure: nothing is cut", fault, new_tokens)

    def _encoded(self, messages: Messages, where: str) -> Tokenised:
        if not messages:
            return Tokenised(as_ids([]), None)
        if any(conversations.has_images(message) for message in messages):
            raise InputError(f"{where}: the conversation has images, and a reward model is given only text")
        if self._template:
            text = self._template.text(with_arguments_as_objects(messages), {"add_generation_prompt": False}, where)
            return Tokenised(as_ids(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]), None)
        *earlier, reply = (message["content"] or "" for message in conversations.flattened(messages))
        prompt = "\n\n".join(earlier)
        # In a batch of one, as a lone pair with an empty reply would be taken for a single text.
        batch = ([prompt], [reply]) if self._tokenizer.sep_token else ([prompt + reply],)
        encoded = self._tokenizer(*batch, verbose=False)
        types = as_ids(encoded["token_type_ids"][0]) if "token_type_ids" in encoded else None
        return Tokenised(as_ids(encoded["input_ids"][0]), types)


def _read_config(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a damaged file can raise anything
        if "trust_remote_code" in str(error):
            raise InputError(
                f"transformers has no class for the model in {folder}, whose own code is not run"
            ) from None
        raise InputError(f"cannot read the config in {folder}: {error}") from None
    if config.architectures and not any(each.endswith("ForSequenceClassification") for each in config.architectures):
        raise InputError(f"{folder} holds a {config.architectures[0]}, and not a classifier of sequences")
    if config.num_labels != 1:
        raise InputError(f"the classifier in {folder} has {config.num_labels} labels, and a reward model has one")
    quantised.refuse_other_methods(folder)
    return config


def _read_tokenizer(folder: Path, config: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot read the tokenizer in {folder}: {error}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{folder} has no tokenizer files")
    if tokenizer.vocab_size > (rows := config.get_text_config().vocab_size):
        raise InputError(f"the tokenizer in {folder} has {tokenizer.vocab_size} tokens, and the model only {rows}")
    return tokenizer


def _context_of(config: Any, tokenizer: Any) -> int | None:
    """Some encoders keep a few positions for padding, which only their tokenizer's limit tells."""
    positions: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions and positions - 2 <= tokenizer.model_max_length < positions:
        return int(tokenizer.model_max_length)
    return positions
