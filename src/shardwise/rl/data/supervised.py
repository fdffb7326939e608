"""Make datums of an example for supervised fine-tuning, with a weight on each token of its replies.

Each reply is rendered as the last of its conversation, so it follows what the model would read before writing it.
Replies that continue each other's text form one datum. A template that rewrites earlier turns gives several.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.errors import InputError
from shardwise.rl.data import conversations, images, values
from shardwise.rl.data.conversations import Message, Messages
from shardwise.rl.data.examples import Example
from shardwise.rl.data.prompts import Renderer
from shardwise.rl.records.datum import Datum

_STAND_IN = {"role": "assistant", "content": "\u2063"}  # no reply begins with this character


class Turn(NamedTuple):
    """A reply as text."""

    context: str  # what the model reads before it
    whole: str  # that and the reply, through the token that ends it
    end: str  # that token
    images: int  # how many of the example's it has

    def continues(self, before: "Turn") -> bool:
        return self.context.startswith(before.whole) and self.whole.startswith(before.whole)


class Supervision:
    """Turns examples into what is trained on. Every method raises an `InputError` that names a bad row."""

    def __init__(self, renderer: Renderer, tokenizer: Any, eos_ids: Sequence[int]) -> None:
        self._renderer = renderer
        self._ends: list[str] = list(filter(None, tokenizer.convert_ids_to_tokens(list(eos_ids))))
        self._usual_end = tokenizer.eos_token or next(iter(self._ends), None)
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def turns(self, example: Example) -> list[Turn]:
        """The example's answer, or without one every message of the assistant."""
        answer = _answer_of(example)
        if self._renderer.is_raw:
            return [self._raw_turn(example, answer)]
        messages = [*example.messages, *answer]
        self._check_control_tokens(messages, example.where)
        first = len(example.messages) if answer else 0
        replies = [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]
        if not replies:
            raise InputError(
                f"{example.where}: there is nothing to train on: no answer (data.answer_column), "
                "and no message of the assistant"
            )
        return [self._turn(example, messages[:at], messages[at]) for at in replies]

    def data(self, example: Example) -> list[Datum]:
        """The weights are 1 on the replies, and 0 elsewhere."""
        pictures = tuple(images.read(stored, example.where) for stored in example.images)
        branches: list[list[Turn]] = []
        for turn in self.turns(example):
            if branches and turn.continues(branches[-1][-1]):
                branches[-1].append(turn)
            else:
                branches.append([turn])
        return [self._datum(branch, pictures, example.where) for branch in branches]

    def _datum(self, branch: list[Turn], pictures: tuple[bytes, ...], where: str) -> Datum:
        tokens: list[int] = []
        weights: list[int] = []
        before = Turn("", "", "", 0)
        for turn in branch:
            context, whole = (
                self._tokens_after(before, text, pictures[before.images : turn.images], where)
                for text in (turn.context, turn.whole)
            )
            read = _common_length(context, whole)
            tokens += whole
            weights += [0] * read + [1] * (len(whole) - read)
            before = turn
        weights[0] = 0  # nothing predicts it
        return Datum(tokens, weights, images=pictures[: before.images])

    def _tokens_after(self, before: Turn, text: str, pictures: tuple[bytes, ...], where: str) -> list[int]:
        """Those of the part of a text that follows an earlier turn."""
        if not before.whole:
            return self._renderer.with_bos(self._renderer.tokens_of(text, pictures, where))
        # With the end token in front, the rest is tokenised as it is within the whole text.
        return self._renderer.tokens_of(before.end + text[len(before.whole) :], pictures, where)[1:]

    def _raw_turn(self, example: Example, answer: Messages) -> Turn:
        context = self._renderer.text(example)
        if len(answer) != 1 or not isinstance(reply := answer[0]["content"], str):
            raise InputError(
                f"{example.where}: with no template, a row needs a text as its answer (data.answer_column)"
            )
        end = self._added_end(example.where)
        return Turn(context, context + reply.removesuffix(end) + end, end, 0)

    def _turn(self, example: Example, earlier: Messages, reply: Message) -> Turn:
        count = _count_images(earlier)
        if _count_images([reply]) or count > len(example.images):
            raise InputError(f"{example.where}: a reply has an image, and only text can be trained on")

        context, head, text = self._split(example._replace(images=example.images[:count]), earlier, reply)
        text, end = self._through_the_end(text, reply, example.where)
        shown = _without_spaces(head + text)
        for said in (reply["content"], reply.get("reasoning_content")):
            if isinstance(said, str) and _without_spaces(said) not in shown:
                self._renderer.warn_once(example.where, "the chat template leaves out a part of a reply")
        return Turn(context, head + text, end, count)

    def _split(self, example: Example, earlier: Messages, reply: Message) -> tuple[str, str, str]:
        """A reply's prompt; the text that it is to follow, as a rule the same; and all from the reply on."""

        def closed(*last: Message) -> str:
            return self._renderer.closed_text(example._replace(in_parts=[*earlier, *last]))

        answered = closed(reply)
        if not earlier:
            start = _common_length(answered, closed(_STAND_IN))
            return answered[:start], answered[:start], answered[start:]
        prompt = self._renderer.text(example._replace(in_parts=earlier))
        if answered.startswith(prompt):
            return prompt, prompt, answered[len(prompt) :]
        common = _common_length(prompt, answered)
        if common >= _common_length(prompt, closed()):
            # The prompt opens the reply in a way that this one does not take, such as with `<think>`.
            return prompt, answered[:common], answered[common:]
        # Earlier messages look different once a reply follows: some templates move the system's to the last question.
        return prompt, prompt, answered[_common_length(answered, closed(_STAND_IN)) :]

    def _through_the_end(self, text: str, reply: Message, where: str) -> tuple[str, str]:
        """A reply's text through the token that ends its turn, and that token."""
        found = sorted((stop, end) for end in self._ends for stop in _stops_of(end, text))
        if found:
            spelled = sum(each.count(end) for each in values.texts_in(reply) for end in self._ends)
            stop, end = found[min(spelled, len(found) - 1)]
            return text[:stop], end
        for end in self._special:
            if text.rstrip().endswith(end):
                self._renderer.warn_once(where, f"a reply ends with {end}, which is no eos token of this model's")
                return text.rstrip(), end
        end = self._added_end(where)
        return text + end, end

    def _added_end(self, where: str) -> str:
        """For a reply that no template ends with a token, as the model must learn to stop."""
        if self._usual_end is None:
            raise InputError(f"{where}: nothing can end its reply, as the model has no eos token")
        return str(self._usual_end)

    def _check_control_tokens(self, messages: Messages, where: str) -> None:
        if self._renderer.sanitises and any(
            token in text for text in values.texts_in(messages) for token in self._special
        ):
            raise InputError(f"{where}: it spells out one of the model's control tokens, which SFT cannot sanitise")


def truncated(datum: Datum, limit: int, how: str) -> Datum:
    """With no more than `limit` tokens. `how` is a `data.overlong` that truncates."""
    if len(datum) <= limit:
        return datum
    start = {"truncate_left": 0, "truncate_middle": limit // 2, "truncate_right": limit}[how]
    cut = slice(start, start + len(datum) - limit)
    weights = np.delete(datum.weights, cut)
    weights[0] = 0
    return Datum(np.delete(datum.tokens, cut), weights)


def _answer_of(example: Example) -> Messages:
    """No messages if it has no answer."""
    answer = example.answer
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        return []
    found = conversations.read([answer] if isinstance(answer, dict) else answer, f"{example.where}: the answer")
    return [{"role": "assistant", "content": found}] if isinstance(found, str) else found


def _count_images(messages: Messages) -> int:
    parts = (part for message in messages for part in conversations.parts_of(message) or ())
    return sum(part["type"].startswith(conversations.IMAGE) for part in parts)


def _common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


def _stops_of(token: str, text: str) -> list[int]:
    """Where each occurrence ends."""
    return [match.end() for match in re.finditer(re.escape(token), text)]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
