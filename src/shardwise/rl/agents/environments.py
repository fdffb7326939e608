"""Episodes in an environment: ours, which has `reset` and `step`, or TRL's, whose methods are the model's tools."""

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from shardwise.base.plugins import check_call, name_of
from shardwise.errors import InputError, LimitError, listed
from shardwise.rl.agents import messages
from shardwise.rl.agents.blocking import OwnThread, Threads
from shardwise.rl.agents.episode import Episode
from shardwise.rl.agents.tools import Schema, Toolbox, schemas_of
from shardwise.rl.data import conversations
from shardwise.rl.data.conversations import Messages
from shardwise.rl.records import results
from shardwise.rl.records.results import Score

KEY = "agent.environment"
Factory = Callable[..., Any]


class Environments:
    """Makes an environment for each episode. Of several named ones, a row's `environment` chooses, as under TRL."""

    def __init__(self, factories: Factory | dict[str, Factory], keywords: dict[str, Any]) -> None:
        self._factories, self._keywords = factories, keywords
        self._idle: dict[int, list[tuple[Any, OwnThread]]] = defaultdict(list)  # TRL's, by the id of their factory
        self._schemas: dict[type, list[Schema]] = {}
        self.give_rewards = True
        for factory in factories.values() if isinstance(factories, dict) else [factories]:
            check_call(factory, f"{KEY}: {name_of(factory)}", "only agent.kwargs", **keywords)
            is_ours = isinstance(factory, type) and _is_ours(factory)
            if isinstance(factory, type) and not is_ours:
                self._tools_of(factory)
            self.give_rewards &= is_ours or hasattr(factory, "get_reward")

    async def play(self, episode: Episode, all_threads: Threads) -> Score | None:
        row = dict(episode.example.row)
        factory = self._factory_for(row)
        idle = self._idle[id(factory)]
        environment, thread = idle.pop() if idle else (None, OwnThread(all_threads))
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(thread.close)
            if environment is None:
                environment = await thread.call(factory, **self._keywords)
            if _is_ours(type(environment)):
                return await _play_ours(episode, environment, thread)
            score = await self._play_trls(episode, environment, thread, row)
            idle.append((environment, thread))  # TRL makes one once and resets it often, so making may be costly
            unless_kept.pop_all()
            return score

    def _factory_for(self, row: dict[str, Any]) -> Factory:
        if not isinstance(self._factories, dict):
            return self._factories
        name = row.pop("environment", None)
        if not isinstance(name, str) or name not in self._factories:
            raise InputError(f"the row's environment is {name!r:.60}, and not one of {listed(list(self._factories))}")
        return self._factories[name]

    def _tools_of(self, kind: type) -> list[Schema]:
        if kind not in self._schemas:
            methods = [inspect.getattr_static(kind, name).__get__(kind, kind) for name in _tool_names(kind)]
            self._schemas[kind] = schemas_of(KEY, methods)
        return self._schemas[kind]

    async def _play_trls(
        self, episode: Episode, environment: Any, thread: OwnThread, row: dict[str, Any]
    ) -> Score | None:
        kind = type(environment)
        methods = [getattr(environment, name) for name in _tool_names(kind)]
        conversation = _with_observation(episode, await thread.call(environment.reset, **row))
        with contextlib.suppress(LimitError):
            await Toolbox(episode, methods, self._tools_of(kind), thread).converse(conversation)
        if hasattr(environment, "get_reward"):
            return results.summed({kind.__name__: await thread.call(environment.get_reward)})
        episode.state = _state_of(environment)
        return None


def _is_ours(kind: type) -> bool:
    """TRL's may have a tool called `step` too, but its `reset` takes the row's columns as keywords."""
    reset, step = getattr(kind, "reset", None), getattr(kind, "step", None)
    if not callable(reset):
        raise InputError(f"{KEY}: {kind.__name__} has no method reset")
    parameters = inspect.signature(reset).parameters.values()
    takes_row = any(each.name == "row" and each.kind != each.VAR_KEYWORD for each in parameters)
    takes_columns = any(each.kind == each.VAR_KEYWORD for each in parameters)
    if not takes_row and (takes_columns or step is None):
        return False
    for name, argument in (("reset", "row"), ("step", "message")):
        if not callable(getattr(kind, name, None)):
            raise InputError(f"{KEY}: {kind.__name__} has no method {name}")
        method = inspect.getattr_static(kind, name)
        if inspect.isfunction(method):
            check_call(method, f"{KEY}: {kind.__name__}.{name}", f"({argument})", None, None)
    return True


async def _play_ours(episode: Episode, environment: Any, thread: OwnThread) -> Score:
    try:
        opening = await thread.call(environment.reset, episode.example.row)
        conversation = list(episode.example.messages) if opening is None else messages.observed(opening)
        total, parts = 0.0, Counter[str]()
        while True:
            try:
                reply = await episode.chat(conversation, None, episode.sampling)
            except LimitError:
                break
            conversation.append(messages.plain(reply.message))
            outcome = await thread.call(environment.step, reply.message)
            if not isinstance(outcome, tuple | list) or len(outcome) != 3:
                raise InputError(f"step must return (observation, reward, done), not {outcome!r:.80}")
            observation, reward, done = outcome
            score = results.score(0 if reward is None else reward)
            total += score.total
            parts.update(score.parts)
            if done:
                break
            conversation += messages.observed(observation)
        return Score(results.finite(total, total), dict(parts))
    finally:
        if hasattr(environment, "close"):
            await thread.call(environment.close)


def _tool_names(kind: type) -> list[str]:
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def _with_observation(episode: Episode, observation: Any) -> Messages:
    """The row's prompt, with what TRL's `reset` returned at the end of its last message."""
    *earlier, last = episode.example.messages
    if observation is None:
        return [*earlier, last]
    if isinstance(observation, str) and isinstance(last["content"], str):
        return [*earlier, {**last, "content": last["content"] + observation}]
    if isinstance(observation, str):
        observation = [{"type": "text", "text": observation}]
    parts = conversations.in_parts(last)["content"]
    places = [at for at, part in enumerate(parts) if part["type"] == conversations.IMAGE]
    own = dict(zip(places[::-1], episode.example.images[::-1], strict=False))  # the prompt's last images are this one's
    parts = [{**part, "bytes": own[at]} if at in own else part for at, part in enumerate(parts)]
    return [*earlier, {**last, "content": [*parts, *messages.with_image_files(observation)]}]


def _state_of(environment: Any) -> dict[str, Any]:
    """Its attributes and properties that are plain data, for rewards that take `environments`."""
    properties = inspect.getmembers(type(environment), lambda member: isinstance(member, property))
    state = {}
    for name in [*getattr(environment, "__dict__", ()), *(name for name, _ in properties)]:
        with contextlib.suppress(Exception):  # a reward that needs such a one says that it is missing
            value = getattr(environment, name)
            value = value.item() if getattr(value, "shape", None) == () else value
            if value is None or isinstance(value, int | float | str | list | tuple | dict):
                state[name] = messages.plain(value)
    return state
