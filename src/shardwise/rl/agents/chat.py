"""Tell from a conversation's text whether it goes on from an earlier reply, and tokenise only what is new."""

import os
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

from shardwise.errors import InputError
from shardwise.rl.agents.messages import Conversation
from shardwise.rl.data import conversations, images
from shardwise.rl.data.examples import Example
from shardwise.rl.data.prompts import Renderer

_MARK = "4096071"  # a template may change the case of letters


class Bookmark(NamedTuple):
    """Recognises a conversation that ends with a reply, at the start of a later one. It keeps no text of either."""

    characters: int
    images: int
    digest: bytes
    closing: str  # what the template ends the reply's turn with
    eos: int | None  # the id that the model ended it with

    def begins(self, text: str, pictures: tuple[bytes, ...]) -> bool:
        return len(text) >= self.characters and self.digest == _digest(text[: self.characters], pictures[: self.images])


class _Ending(NamedTuple):
    """What a template puts after a reply."""

    closing: str
    trailer: str  # and further, only if the conversation ends there


class ChatFormat:
    def __init__(self, renderer: Renderer, tokenizer: Any) -> None:
        self.renderer, self.tokenizer = renderer, tokenizer

    def example(self, row: Example, conversation: Conversation, tools: list[dict[str, Any]] | None) -> Example:
        """The conversation as a prompt with the row's variables. With no template, its texts follow each other."""
        variables = dict(row.variables)
        if tools is not None:
            variables["tools"] = tools or None  # some templates announce even an empty list
        prompt: Any = conversation.messages
        if self.renderer.is_raw:
            prompt = "".join(str(message["content"] or "") for message in conversations.flattened(prompt))
        return row._replace(prompt=prompt, in_parts=None, images=conversation.images, variables=variables)

    def bookmark(self, answered: Example, reply: dict[str, Any], eos: int | None) -> Bookmark | None:
        """For a conversation that ends with `reply`. None if the template does not show the reply whole."""
        try:
            text = self.renderer.closed_text(answered)
            closing, trailer = self._ending
        except InputError:  # if a later call has these messages, it reports the error
            return None
        shown = _without_spaces(text)
        if not all(
            _without_spaces(said) in shown for key, said in reply.items() if key != "role" and type(said) is str
        ):
            return None

        sampled_end = "" if eos is None else self.tokenizer.decode([eos])
        if sampled_end not in closing and text.rstrip().endswith(sampled_end):  # as after a tool call, in some
            closing = text[text.rindex(sampled_end) :]
        else:
            text, closing = text.removesuffix(trailer), closing[max(0, closing.find(sampled_end)) :]
        pictures = tuple(images.read(each, answered.where) for each in answered.images)
        return Bookmark(len(text), len(pictures), _digest(text, pictures), closing, eos)

    def tokens_after(self, bookmark: Bookmark, text: str, pictures: tuple[bytes, ...], where: str) -> list[int]:
        """What follows the reply's sampled ids. The end token is tokenised with it, as it bears on the next token."""
        rest = bookmark.closing + text[bookmark.characters :]
        tokens = self.renderer.tokens_of(rest, pictures[bookmark.images :], where)
        return tokens[1:] if tokens[:1] == [bookmark.eos] else tokens

    @cached_property
    def _ending(self) -> _Ending:
        if self.renderer.is_raw:
            return _Ending("", "")
        question, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": _MARK}
        at_the_end, within = (
            self.renderer.closed_text(Example("a trial conversation", messages, None, {})).partition(_MARK)[2]
            for messages in ([question, reply], [question, reply, question])
        )
        closing = os.path.commonprefix([at_the_end, within])  # noqa: RUF071 (they are texts, not paths)
        return _Ending(closing, at_the_end[len(closing) :])


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _digest(text: str, pictures: tuple[bytes, ...]) -> bytes:
    digest = xxhash.xxh3_128(text.encode())
    for picture in pictures:
        digest.update(picture)
    return digest.digest()
