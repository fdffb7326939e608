"""Turn examples into the text and the tokens that the model sees, and choose each step's."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from shardwise.data.examples import ROLES, Example
from shardwise.data.settings import DataSettings
from shardwise.errors import InputError
from shardwise.text import read_text

_MAX_TEMPLATE_BYTES = 1 << 20
_TOKENISED_AT_ONCE = 4096
# `apply_chat_template` would take these as its own arguments, and not pass them to the template.
_NOT_OPTIONS = {"tokenize", "chat_template", "conversation", "add_generation_prompt", "return_tensors", "return_dict"}

log = logging.getLogger(__name__)


class Renderer:
    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._raw = settings.template == "raw"
        own = settings.template not in ("model", "raw")
        self._template = read_text(Path(settings.template), _MAX_TEMPLATE_BYTES) if own else None
        if settings.template == "model" and not tokenizer.chat_template:
            log.info("the model has no chat template, so prompts are used as they are")
            self._raw = True
        if self._raw and (settings.system is not None or settings.template_options):
            raise InputError("data.system and data.template_options need a chat template; set data.template")
        if reserved := _NOT_OPTIONS & settings.template_options.keys():
            raise InputError(f"data.template_options cannot set {min(reserved)}")
        bos = tokenizer.bos_token_id
        self._bos = bos if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else None

    def text(self, example: Example) -> str:
        if self._raw:
            if not isinstance(example.prompt, str):
                raise InputError(f"{example.where}: chat messages need a template; set data.template")
            return example.prompt
        messages = [{"role": "user", "content": example.prompt}] if isinstance(example.prompt, str) else example.prompt
        if self._settings.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        options = {"chat_template": self._template, "add_generation_prompt": True, **self._settings.template_options}
        try:
            text = str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"{example.where}: the chat template ({self._settings.template}) failed: {error}"
            ) from None
        for message in messages:
            if message["role"] not in ROLES and message["content"].strip() not in text:
                raise InputError(f"{example.where}: the chat template leaves out the role {message['role']!r}")
        return text

    def tokens(self, examples: Sequence[Example]) -> list[list[int]]:
        """A template places its own special tokens. Raw text gets a BOS if the tokenizer adds one, and never two."""
        texts = [self.text(example) for example in examples]
        for example, text in zip(examples, texts, strict=True):
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InputError(f"{example.where}: the prompt has half of a surrogate pair") from None
        encoded: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        if self._raw and self._bos is not None:
            return [ids if ids[:1] == [self._bos] else [self._bos, *ids] for ids in encoded]
        return encoded

    def longest(self, examples: Sequence[Example]) -> tuple[int, Example]:
        """Renders every example, so a bad one is found before the run starts."""
        lengths: list[int] = []
        for start in range(0, len(examples), _TOKENISED_AT_ONCE):
            lengths += map(len, self.tokens(examples[start : start + _TOKENISED_AT_ONCE]))
        if 0 in lengths:
            raise InputError(f"{examples[lengths.index(0)].where}: the prompt has no tokens")
        return max(lengths), examples[lengths.index(max(lengths))]


def take(examples: Sequence[Example], position: int, count: int, seed: int | None) -> list[Example]:
    """The examples from `position` on, in a stream of epochs. It has no state, so a resume cannot shift it."""
    places = (divmod(at, len(examples)) for at in range(position, position + count))
    return [examples[index if seed is None else _order(len(examples), seed, epoch)[index]] for epoch, index in places]


@lru_cache(maxsize=2)
def _order(length: int, seed: int, epoch: int) -> Any:
    return np.random.RandomState(np.random.PCG64([seed, epoch])).permutation(length)  # a frozen algorithm
