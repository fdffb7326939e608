"""One episode's record: the replies that it has asked for, and the trajectory that they make."""

import asyncio
import bisect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from shardwise.errors import InputError, LimitError, RunError
from shardwise.rl.agents import messages
from shardwise.rl.agents.chat import Bookmark, ChatFormat
from shardwise.rl.agents.messages import Conversation
from shardwise.rl.agents.orders import Rules
from shardwise.rl.agents.replies import Parsed, ReplyParser, Sampled
from shardwise.rl.agents.tree import Node, Tree
from shardwise.rl.data import images
from shardwise.rl.data.conversations import Message, Messages
from shardwise.rl.data.examples import Example
from shardwise.rl.data.prompts import Renderer
from shardwise.rl.records.arrays import Ids, as_ids
from shardwise.rl.records.requests import Request, Response, Sampling
from shardwise.rl.records.results import Score
from shardwise.rl.records.trajectory import Trajectory

Generate = Callable[[int, Request], Awaitable[Response]]
"""Samples the reply of a turn."""


@dataclass(frozen=True)
class Reply:
    """What the model answered. `tokens`, `logprobs` and `versions` have an entry for each sampled token."""

    message: dict[str, Any]  # the assistant's, in OpenAI's form, to append to the conversation
    text: str  # without special tokens, and without anything from a stop string on
    stop_reason: str  # eos, stop or length
    tokens: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    versions: list[int] = field(repr=False)
    prompt_tokens: int  # how many the engine read before it
    malformed_calls: list[str]  # what is wrong with each tool call that could not be read


class Model(NamedTuple):
    """What all episodes in a process share."""

    rules: Rules
    format: ChatFormat
    parser: ReplyParser

    @staticmethod
    def of(rules: Rules, renderer: Renderer, tokenizer: Any) -> "Model":
        return Model(rules, ChatFormat(renderer, tokenizer), ReplyParser(tokenizer))


class _Answer(NamedTuple):
    turn: int
    node: Node
    sampled: Sampled


class _Last(NamedTuple):
    turn: int
    messages: Messages
    text: str
    stop_reason: str


class Episode:
    def __init__(self, model: Model, example: Example, seed: int, sampling: Sampling, generate: Generate) -> None:
        self.model, self.example, self.sampling = model, example, sampling
        self.loop = asyncio.get_running_loop()
        self.tool_calls = self.tool_errors = 0
        self.limit: str | None = None  # as a stop reason, once a call has met one
        self.state: dict[str, Any] | None = None  # of an environment of TRL's kind, or of verl's tools, at its end
        self.completion: str | None = None  # what the reward scores, if that is not the last reply
        self.ended = False
        self._seed, self._generate = seed, generate
        self._tree, self._turns = Tree(), 0
        self._bookmarks: list[tuple[Bookmark, Node]] = []  # the deepest first, and among equals the latest
        self._last: _Last | None = None

    async def chat(self, given: Any, tools: list[dict[str, Any]] | None, sampling: Sampling) -> Reply:
        self._check_open()
        chat, conversation = self.model.format, messages.read(given, self.example)
        example = chat.example(self.example, conversation, tools)
        text = chat.renderer.text(example)
        answer = await self._ask(*self._tokenised(example, conversation, text), sampling)

        parsed = self.model.parser.parse(answer.sampled, text, example.variables.get("tools"))
        (message,) = messages.checked(parsed.message).messages
        answered = Conversation([*conversation.messages, message], conversation.images)
        example = chat.example(self.example, answered, tools)
        if bookmark := chat.bookmark(example, message, answer.sampled.eos):
            bisect.insort_left(self._bookmarks, (bookmark, answer.node), key=lambda each: -each[0].characters)
        return self._reply(answer, parsed, chat.renderer.messages(example._replace(in_parts=answered.messages)))

    async def sample(self, tokens: Ids, sampling: Sampling) -> Reply:
        self._check_open()
        after = self._tree.deepest(tokens)
        if np.isin(tokens[after.end :], sampling.banned).any():
            raise InputError("token_ids has a token that stands for an image; only `chat` takes images")
        answer = await self._ask(after, tokens[after.end :], (), sampling)
        prompt = self.model.format.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        parsed = self.model.parser.parse(answer.sampled, prompt, None)
        return self._reply(answer, parsed, [{"role": "user", "content": prompt}, dict(parsed.message)])

    def trajectory(self, score: Score | None) -> Trajectory:
        last = self._last or _Last(0, [], "", "eos")
        return Trajectory(
            self._tree.spans(),
            messages.for_record(last.messages),
            None if score is None else score.total,
            self.limit or last.stop_reason,
            last.text if self.completion is None else self.completion,
            {} if score is None else score.parts,
            self.tool_calls,
            self.tool_errors,
            state=self.state,
        )

    def _check_open(self) -> None:
        if self.ended:
            raise RunError("this policy's episode has ended")
        if self._turns >= (most := self.model.rules.agent.max_turns):
            self.limit = "turns"
            raise LimitError(f"the episode has had its {most} replies (agent.max_turns)")

    def _tokenised(
        self, example: Example, conversation: Conversation, text: str
    ) -> tuple[Node, Ids, tuple[bytes, ...]]:
        """The deepest earlier reply that the text goes on from, or the root; and the tokens and images after it."""
        chat, pictures, where = self.model.format, conversation.images, example.where
        found = next((each for each in self._bookmarks if each[0].begins(text, pictures)), None)
        for picture in pictures[found[0].images if found else 0 :]:
            images.check(picture, where)
        if found and not chat.renderer.spells_a_control_token(example, text):
            bookmark, earlier = found
            return earlier, as_ids(chat.tokens_after(bookmark, text, pictures, where)), pictures[bookmark.images :]

        (prompt,) = chat.renderer.render([example])
        data = self.model.rules.data
        if data.overlong.startswith("truncate") and not pictures and conversation.messages == self.example.messages:
            room = self.model.rules.room - self.sampling.max_new_tokens
            prompt = chat.renderer.truncated(prompt, min(room, data.max_prompt_tokens or room))
        return self._tree.root, as_ids(prompt.tokens), pictures

    async def _ask(self, after: Node, tokens: Ids, pictures: tuple[bytes, ...], sampling: Sampling) -> _Answer:
        room, length = self.model.rules.room, after.end + len(tokens)
        if length >= room:
            self.limit = "length"
            raise LimitError(f"{length} tokens leave no room for a reply in the context of {room}")
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room - length))
        turn, self._turns = self._turns, self._turns + 1
        seed = xxhash.xxh3_64_intdigest(f"{self._seed} turn {turn}".encode()) if turn else self._seed
        prompt = self._tree.add_prompt(after, tokens, pictures)
        response = await self._generate(turn, _request(prompt, seed, sampling))

        node = self._tree.add_reply(prompt, turn, response)
        sampled = node.tokens.tolist()
        eos = sampled.pop() if response.stop_reason == "eos" else None
        return _Answer(turn, node, Sampled(sampled, eos, response.text, sampling.stop, seed))

    def _reply(self, answer: _Answer, parsed: Parsed, conversation: list[Message]) -> Reply:
        node, response = answer.node, answer.node.response
        assert response
        self.tool_calls += len(parsed.message.get("tool_calls", ())) + len(parsed.faults)
        self.tool_errors += len(parsed.faults)
        if self._last is None or answer.turn > self._last.turn:
            self._last = _Last(answer.turn, conversation, response.text, response.stop_reason)
        return Reply(
            parsed.message,
            response.text,
            response.stop_reason,
            node.tokens.tolist(),
            [logprob for part in response.parts for logprob in part.logprobs.tolist()],
            [part.version for part in response.parts for _ in range(len(part.tokens))],
            node.end - len(node.tokens),
            parsed.faults,
        )


def _request(prompt: Node, seed: int, sampling: Sampling) -> Request:
    path = prompt.path()
    pictures = tuple(picture for node in path for picture in node.images)
    return Request(np.concatenate([node.tokens for node in path]), seed, sampling, pictures, prompt.replied_up_to())
