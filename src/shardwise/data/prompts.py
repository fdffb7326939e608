"""Turn examples into the text and the tokens that the model sees."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from shardwise.data import images
from shardwise.data.examples import ROLES, Example, Messages
from shardwise.data.settings import DataSettings
from shardwise.errors import InputError
from shardwise.text import read_text

_MAX_TEMPLATE_BYTES = 1 << 20
# `apply_chat_template` would take these as its own arguments, and not pass them to the template.
_NOT_OPTIONS = {"tokenize", "chat_template", "conversation", "add_generation_prompt", "return_tensors", "return_dict"}

Expand = Callable[[str, Sequence[bytes]], list[int]]
"""A vision-language model's tokens for a text and its images."""

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    images: tuple[bytes, ...]


class Renderer:
    def __init__(self, tokenizer: Any, settings: DataSettings, expand: Expand | None = None) -> None:
        self._tokenizer, self._settings, self._expand = tokenizer, settings, expand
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
        if example.images and not self._expand:
            raise InputError(f"{example.where} has images, but the model takes only text")
        if self._raw:
            if example.images or not isinstance(example.prompt, str):
                what = "images" if example.images else "chat messages"
                raise InputError(f"{example.where}: {what} need a template; set data.template")
            return example.prompt
        messages = [{"role": "user", "content": example.prompt}] if isinstance(example.prompt, str) else example.prompt
        if self._settings.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        options = {"chat_template": self._template, "add_generation_prompt": True, **self._settings.template_options}
        conversation = _in_parts(messages, example) if self._expand else messages
        try:
            text = str(self._tokenizer.apply_chat_template(conversation, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"{example.where}: the chat template ({self._settings.template}) failed: {error}"
            ) from None
        for message in messages:
            if message["role"] not in ROLES and message["content"].strip() not in text:
                raise InputError(f"{example.where}: the chat template leaves out the role {message['role']!r}")
        return text

    def render(self, examples: Sequence[Example]) -> list[Prompt]:
        """A template places its own special tokens. Raw text gets a BOS if the tokenizer adds one, and never two."""
        texts = [self.text(example) for example in examples]
        encoded: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        prompts = []
        for example, text, tokens in zip(examples, texts, encoded, strict=True):
            pictures = tuple(images.read(stored, example.where)[0] for stored in example.images)
            if self._expand:
                try:
                    tokens = self._expand(text, pictures)
                except (OSError, ValueError) as error:
                    raise InputError(f"{example.where}: the model's processor refused the prompt: {error}") from None
            if self._raw and self._bos is not None and tokens[:1] != [self._bos]:
                tokens = [self._bos, *tokens]
            if not tokens:
                raise InputError(f"{example.where}: the prompt has no tokens")
            prompts.append(Prompt(text, tokens, pictures))
        return prompts

    def truncated(self, prompt: Prompt, limit: int) -> Prompt:
        if len(prompt.tokens) <= limit:
            return prompt
        start = {"truncate_left": 0, "truncate_middle": limit // 2, "truncate_right": limit}[self._settings.overlong]
        tokens = prompt.tokens[:start] + prompt.tokens[len(prompt.tokens) - (limit - start) :]
        return Prompt(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False), tokens, ())


def _in_parts(messages: Messages, example: Example) -> Messages:
    """As the templates of vision-language models want them. Images with no marked place open the first user message."""
    marked = sum(message["content"].count(images.MARKER) for message in messages) if example.images else 0
    if marked not in (0, len(example.images)):
        raise InputError(f"{example.where}: {images.MARKER} occurs {marked} times, for {len(example.images)} images")
    unplaced, result = len(example.images) - marked, []
    for message in messages:
        texts = message["content"].split(images.MARKER) if marked else [message["content"]]
        if message["role"] == "user":
            texts, unplaced = [""] * unplaced + texts, 0
        parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
        result.append({**message, "content": [part for part in parts if part.get("text") != ""]})
    return result
