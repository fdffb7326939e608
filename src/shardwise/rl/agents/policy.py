"""The model under training, as an agent sees it."""

import asyncio
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from shardwise.base.text import encodable
from shardwise.errors import InputError
from shardwise.rl.agents.episode import Episode, Reply
from shardwise.rl.agents.schemas import schema_of
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Sampling

__all__ = ["Policy", "Reply"]

Admit = Callable[["Policy"], tuple[str, str]]
"""Gives the gateway's URL and a policy's key, which stays the same."""


class Policy:
    """Samples for one episode, and records every token for training. Calls may overlap, as those of sub-agents do."""

    def __init__(self, episode: Episode, admit: Admit) -> None:
        self._episode, self._admit = episode, admit

    async def chat(
        self,
        messages: str | Sequence[Any],
        tools: Sequence[Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Reply:
        """Sample the assistant's next message. Raises `LimitError` past `agent.max_turns` or the context.

        Args:
            messages: OpenAI's. Text becomes a message from the user.
            tools: OpenAI's schemas, or functions. By default the row's, if it has any.
            max_tokens: the longest reply, within `rollout.max_new_tokens`.
            stop: strings that end the reply, beside those of `rollout.stop`.
        """
        sampling = self._sampling_for(max_tokens, stop)
        if tools is not None and not isinstance(tools, list | tuple):
            raise InputError(f"tools must be a list of schemas or functions, not {tools!r:.60}")
        return await self._episode.chat(messages, None if tools is None else list(map(schema_of, tools)), sampling)

    async def sample(
        self, token_ids: ArrayLike, max_tokens: int | None = None, stop: str | Sequence[str] | None = None
    ) -> Reply:
        """As `chat`, but the engine reads exactly these ids."""
        sampling = self._sampling_for(max_tokens, stop)
        try:
            tokens = np.asarray(token_ids)
        except ValueError:  # lists of uneven lengths
            tokens = np.asarray(None)
        if tokens.ndim != 1 or not len(tokens) or tokens.dtype.kind not in "iu":
            raise InputError(f"token_ids must be one or more whole numbers, not {token_ids!r:.60}")
        if tokens.min() < 0 or tokens.max() >= sampling.vocabulary:
            raise InputError(f"token_ids must be from 0 to {sampling.vocabulary - 1}, the ids of the model's tokens")
        return await self._episode.sample(as_ids(tokens), sampling)

    @property
    def base_url(self) -> str:
        """For an OpenAI client, whose chat completions are then calls of `chat`."""
        return self._admit(self)[0]

    @property
    def api_key(self) -> str:
        """Names this episode to the server at `base_url`, until the episode ends."""
        return self._admit(self)[1]

    @property
    def model(self) -> str:
        """The config's `model.path`."""
        return self._episode.model.rules.model_name

    @property
    def sampling(self) -> Sampling:
        """The run's settings, for training or for validation."""
        return self._episode.sampling

    def _sampling_for(self, max_tokens: int | None, stop: str | Sequence[str] | None) -> Sampling:
        if asyncio.get_running_loop() is not self._episode.loop:
            raise InputError("a policy must be awaited on its episode's event loop; from another, use its base_url")
        sampling = self.sampling
        if max_tokens is not None:
            if not isinstance(max_tokens, numbers.Integral) or isinstance(max_tokens, bool) or max_tokens < 1:
                raise InputError(f"max_tokens must be a whole number from 1, not {max_tokens!r:.60}")
            sampling = replace(sampling, max_new_tokens=min(int(max_tokens), sampling.max_new_tokens))
        if stop is not None:
            strings = list(stop) if isinstance(stop, list | tuple) else [stop]
            if not all(isinstance(each, str) and each for each in strings):
                raise InputError(f"stop must be text that is not empty, or a list of it, not {stop!r:.60}")
            sampling = replace(sampling, stop=(*sampling.stop, *map(encodable, map(str, strings))))
        return sampling
