"""Turn examples into the text and the tokens that the model sees."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.base.text import read_text
from shardwise.errors import InputError
from shardwise.rl.data import images, values
from shardwise.rl.data.conversations import Messages
from shardwise.rl.data.examples import Example
from shardwise.rl.data.settings import DataSettings
from shardwise.rl.data.templates import Template

_MAX_TEMPLATE_BYTES = 1 << 20
# `apply_chat_template` would take these as its own arguments, and not pass them to the template.
_NOT_OPTIONS = {"tokenize", "chat_template", "conversation", "add_generation_prompt", "return_tensors", "return_dict"}
_IDLE_OPTIONS = {"padding", "truncation", "max_length", "tokenizer_kwargs"}
_CONTINUE, _SANITISE = "continue_final_message", "sanitize_control_tokens"

Expand = Callable[[str, Sequence[bytes]], list[int]]
"""A vision-language model's tokens for a text and its images."""

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    images: tuple[bytes, ...]


class Processor(NamedTuple):
    """What a renderer needs of a vision-language model's processor."""

    expand: Expand
    placeholder_ids: Sequence[int] = ()  # the tokens that stand for images
    adds_bos: bool = False  # to a template's text that has none, as a tokenizer by itself does not


class Renderer:
    def __init__(self, tokenizer: Any, settings: DataSettings, processor: Processor | None = None) -> None:
        self._tokenizer, self._settings, self._processor = tokenizer, settings, processor
        placeholder_ids = list(processor.placeholder_ids) if processor else []
        self._placeholders: list[str] = tokenizer.convert_ids_to_tokens(placeholder_ids)
        self.is_raw = settings.template == "raw"  # or the model has no template
        own = settings.template not in ("model", "raw")
        source = read_text(Path(settings.template), _MAX_TEMPLATE_BYTES) if own else None
        self._template = Template(tokenizer, source, settings.template)
        if settings.template == "model" and not tokenizer.chat_template:
            log.info("the model has no chat template, so prompts are used as they are")
            self.is_raw = True
        if self.is_raw and (settings.system is not None or settings.template_options):
            raise InputError("data.system and data.template_options need a chat template; set data.template")
        if reserved := _NOT_OPTIONS & settings.template_options.keys():
            raise InputError(f"data.template_options cannot set {min(reserved)}")
        if idle := _IDLE_OPTIONS & settings.template_options.keys():
            log.warning("data.template_options.%s has no effect; see data.max_prompt_tokens", min(idle))
        by_default = getattr(tokenizer, _SANITISE, False)
        self.sanitises = not self.is_raw and settings.template_options.get(_SANITISE, by_default)
        bos = tokenizer.bos_token_id
        wanted = self.is_raw or (processor is not None and processor.adds_bos)
        self._bos = bos if wanted and bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else None

    def messages(self, example: Example) -> Messages:
        """Its conversation as the template gets it: with `data.system`, and with only the places of its images."""
        messages = example.messages
        system = example.system if example.source_key else self._settings.system
        if system is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        return messages

    def text(self, example: Example) -> str:
        if example.images and not self._processor:
            raise InputError(f"{example.where} has images, but the model takes only text")
        if not self.is_raw:
            return self._template.text(*self._conversation(example), example.where)
        if example.images or not isinstance(example.prompt, str):
            what = "images" if example.images else "chat messages"
            raise InputError(f"{example.where}: {what} need a template; set data.template")
        if example.variables:
            self._template.warn_once(example.where, f"with no template, {min(example.variables)} is left out")
        return example.prompt

    def closed_text(self, example: Example) -> str:
        """The text of a conversation that is over, so with no prompt for a further reply."""
        if self.is_raw:
            return self.text(example)
        options = {**self._options(example), "add_generation_prompt": False}
        options.pop(_CONTINUE, None)
        return self._template.text(self.messages(example), options, example.where)

    def tokens_of(self, text: str, pictures: Sequence[bytes], where: str) -> list[int]:
        """Of a piece of rendered text, with the images that it has places for."""
        if not self._processor:
            return self._encoded(text)
        try:
            return self._processor.expand(text, pictures)
        except Exception as error:  # processors share no kind of error
            raise InputError(f"{where}: the model's processor refused the prompt: {error}") from None

    def spells_a_control_token(self, example: Example, text: str) -> bool:
        """Whether its `text` alone does not tell its tokens, because such a token is to be encoded as text."""
        if not self.sanitises:
            return False
        return self._sanitised(example) != self._encoded(text)

    def check(self, example: Example) -> None:
        """Raise what rendering it would, at less cost: it is tokenised only if that could fail."""
        if self.spells_a_placeholder(example):
            self.render([example])
        else:
            self.text(example)

    def spells_a_placeholder(self, example: Example) -> bool:
        if not self._placeholders:
            return False
        texts = values.texts_in([example.messages, dict(example.variables)])
        return any(token in text for text in texts for token in self._placeholders)

    def render(self, examples: Sequence[Example]) -> list[Prompt]:
        """A template places its own special tokens. Raw text gets a BOS if the tokenizer adds one, and never two."""
        texts = [self.text(example) for example in examples]
        encoded: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        prompts = []
        for example, text, tokens in zip(examples, texts, encoded, strict=True):
            pictures = tuple(images.read(stored, example.where) for stored in example.images)
            if self.sanitises and (sanitised := self._sanitised(example)) != tokens:
                if pictures:
                    raise InputError(
                        f"{example.where}: a prompt with images spells out one of the model's control tokens"
                    )
                tokens = sanitised
            elif self._processor:
                tokens = self.tokens_of(text, pictures, example.where)
            tokens = self.with_bos(tokens)
            if not tokens:
                raise InputError(f"{example.where}: the prompt has no tokens")
            prompts.append(Prompt(text, tokens, pictures))
        return prompts

    def with_bos(self, tokens: list[int]) -> list[int]:
        """The tokens of a whole text, after a BOS if they need one."""
        return tokens if self._bos is None or tokens[:1] == [self._bos] else [self._bos, *tokens]

    def warn_once(self, where: str, text: str) -> None:
        self._template.warn_once(where, text)

    def truncated(self, prompt: Prompt, limit: int) -> Prompt:
        if len(prompt.tokens) <= limit:
            return prompt
        start = {"truncate_left": 0, "truncate_middle": limit // 2, "truncate_right": limit}[self._settings.overlong]
        tokens = prompt.tokens[:start] + prompt.tokens[len(prompt.tokens) - (limit - start) :]
        return Prompt(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False), tokens, ())

    def _encoded(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _sanitised(self, example: Example) -> list[int]:
        return self._template.sanitised_tokens(*self._conversation(example), example.where)

    def _options(self, example: Example) -> dict[str, Any]:
        """The template's variables. A row's override the config's."""
        if reserved := _NOT_OPTIONS & example.variables.keys():
            raise InputError(f"{example.where}: a row cannot set the template's {min(reserved)}")
        given = {**self._settings.template_options, **example.variables}
        return {name: value for name, value in given.items() if name not in (*_IDLE_OPTIONS, _SANITISE)}

    def _conversation(self, example: Example) -> tuple[Messages, dict[str, Any]]:
        """The messages and the other arguments for `apply_chat_template`."""
        messages, options = self.messages(example), self._options(example)
        if messages[-1]["role"] != "assistant":
            options.pop(_CONTINUE, None)
        elif _CONTINUE not in options:
            self._template.warn_once(
                example.where,
                "the last message is the assistant's, so the model sees it and starts another. If it is the answer, "
                f"take it out; if the model is to go on with it, set data.template_options.{_CONTINUE}=true",
            )
        if self._processor and not example.images and images.MARKER in str(example.prompt):
            self._template.warn_once(example.where, f"it has {images.MARKER}, but no images (data.image_column)")
        return messages, {**options, "add_generation_prompt": not options.get(_CONTINUE)}
