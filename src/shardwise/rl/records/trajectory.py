"""An episode as a tree of spans: exactly the tokens that the engine read and sampled."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from shardwise.errors import InputError
from shardwise.rl.records.arrays import Ids, Reals, as_ids, as_reals
from shardwise.rl.records.choices import Choices, Experts, Nuclei
from shardwise.rl.records.datum import ColumnParts, Datum, repeated
from shardwise.rl.records.requests import Response


class Span(msgspec.Struct, eq=False):
    """Consecutive tokens that were either given to the model, or sampled from one version of it."""

    parent: int | None  # the index of the span before it
    turn: int  # which of the episode's replies it is, or leads to, from 0
    tokens: Ids
    logprobs: Reals | None = None  # None unless it was sampled, as is the version
    version: int | None = None
    experts: Experts | None = None  # with `trainer.replay_routing`, those that predicted each token
    images: tuple[bytes, ...] = ()  # the files of those whose tokens are in it
    nuclei: Nuclei | None = None  # if it was sampled with top-p or top-k

    def __post_init__(self) -> None:
        self.tokens = as_ids(self.tokens)
        if self.logprobs is not None:
            self.logprobs = as_reals(self.logprobs)

    @property
    def sampled(self) -> bool:
        return self.logprobs is not None


class Trajectory(msgspec.Struct, eq=False):
    """One episode. A span's ancestors, joined, are what the engine had read when it came to that span."""

    spans: list[Span]  # each after its parent
    messages: list[dict[str, Any]]  # the conversation that ends with the last reply, in OpenAI's form
    reward: float | None  # None until it is scored
    stop_reason: str  # eos, stop or length, of the last reply; or turns
    completion: str = ""  # the text of the last reply
    parts: dict[str, float] = {}  # of the reward, by name
    tool_calls: int = 0
    tool_errors: int = 0
    state: dict[str, Any] | None = None  # the plain attributes of an environment of TRL's kind, for its rewards

    @property
    def tokens(self) -> Ids:
        """All the sampled ids, in order."""
        return np.concatenate([as_ids([]), *(span.tokens for span in self.spans if span.sampled)])

    @property
    def last_reply(self) -> Ids:
        """The ids of the reply that was asked for last."""
        sampled = [span for span in self.spans if span.sampled]
        turn = max((span.turn for span in sampled), default=0)
        parts = [span.tokens for span in sampled if span.turn == turn]
        return parts[0] if len(parts) == 1 else np.concatenate([as_ids([]), *parts])

    @property
    def length(self) -> int:
        """How many tokens were sampled."""
        return sum(len(span.tokens) for span in self.spans if span.sampled)

    @property
    def version(self) -> int | None:
        """The oldest weights that sampled any of it."""
        return min((span.version for span in self.spans if span.version is not None), default=None)

    @property
    def turns(self) -> int:
        return len({span.turn for span in self.spans if span.sampled})

    @property
    def leaves(self) -> list[int]:
        """The indices of the spans that nothing follows."""
        parents = {span.parent for span in self.spans}
        return [index for index in range(len(self.spans)) if index not in parents]

    def path(self, index: int) -> list[int]:
        """The indices of a span's ancestors, from the root, and then its own."""
        indices = [index]
        while (parent := self.spans[indices[-1]].parent) is not None:
            indices.append(parent)
        return indices[::-1]

    def data(self, advantage: ArrayLike = 0.0, *, weight: float = 1.0) -> list[Datum]:
        """A datum for each leaf, with the columns `advantages` and `rollout_logprobs`, and the generator's choices.

        Args:
            advantage: one number, or one for each sampled token, in the order of `tokens`.
            weight: of each sampled token. A span that several leaves share has it in the first only.
        """
        advantages = self._by_span(as_reals(advantage))
        data = []
        for leaf in self.leaves:
            path = self.path(leaf)
            trained = {index: advantages.pop(index) for index in path if index in advantages}
            data.append(self._datum(path, trained, weight))
        return data

    def _by_span(self, advantage: Reals) -> dict[int, Reals]:
        """The advantages of each sampled span, by its index."""
        if advantage.shape not in ((), (self.length,)):
            raise InputError(f"advantage must be a number, or one for each of the {self.length} sampled tokens")
        rest = np.broadcast_to(advantage, self.length)
        found = {}
        for index, span in enumerate(self.spans):
            if span.sampled:
                found[index], rest = rest[: len(span.tokens)], rest[len(span.tokens) :]
        return found

    def _datum(self, path: list[int], trained: dict[int, Reals], weight: float) -> Datum:
        tokens, weights, advantages, logprobs = ColumnParts(), ColumnParts(), ColumnParts(), ColumnParts()
        choices, start = [], 0
        for index in path:
            span = self.spans[index]
            if span.nuclei is not None or span.experts is not None:
                choices.append(Choices(start, span.nuclei, span.experts))
            start += len(span.tokens)
            zeros = repeated(0.0, len(span.tokens))
            tokens.append(span.tokens)
            weights.append(repeated(weight, len(span.tokens)) if index in trained else zeros)
            advantages.append(trained.get(index, zeros))
            logprobs.append(zeros if span.logprobs is None else span.logprobs)
        images = [image for index in path for image in self.spans[index].images]
        return Datum(tokens, weights, images=images, choices=choices, advantages=advantages, rollout_logprobs=logprobs)


class RoutedPrompt:
    """A prompt's span as each of its replies read it. Those that were routed alike get the same one."""

    def __init__(self, prompt: Span) -> None:
        self._prompt = prompt
        self._routed: list[Span] = []

    def before(self, response: Response) -> Span:
        experts = response.prompt_experts
        if experts is None:
            return self._prompt
        for span in self._routed:
            if span.experts is not None and np.array_equal(span.experts, experts):
                return span
        self._routed.append(msgspec.structs.replace(self._prompt, experts=experts))
        return self._routed[-1]


def add_reply(spans: list[Span], parent: int, turn: int, response: Response) -> None:
    """Append a span for each of a reply's parts, the first of them after `parent`."""
    for part in response.parts:
        spans.append(Span(parent, turn, part.tokens, part.logprobs, part.version, part.experts, nuclei=part.nuclei))
        parent = len(spans) - 1
