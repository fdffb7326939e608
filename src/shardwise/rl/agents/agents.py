"""The three ways to write an agent, each made into a function that plays one episode."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from shardwise.base import plugins
from shardwise.rl.agents.blocking import OwnThread, Threads
from shardwise.rl.agents.environments import Environments
from shardwise.rl.agents.episode import Episode
from shardwise.rl.agents.orders import AgentFacts
from shardwise.rl.agents.policy import Policy
from shardwise.rl.agents.settings import VERL, AgentSettings
from shardwise.rl.agents.tools import Toolbox, schemas_of
from shardwise.rl.agents.verl import ToolLoop
from shardwise.rl.records import results
from shardwise.rl.records.results import Score


class Agent(NamedTuple):
    play: Callable[[Episode, Policy, Threads], Awaitable[Score | None]]  # None if the config's reward must score it
    description: AgentFacts = AgentFacts()


def load(settings: AgentSettings) -> Agent:
    """The config's agent. Whatever could never run is refused."""
    ((key, references),) = settings.named.items()
    if settings.tools == [VERL]:
        loop = ToolLoop(settings.kwargs)
        return Agent(lambda episode, *_: loop.play(episode), AgentFacts(loop.schemas))
    if settings.tools:
        found = plugins.load_each(key, references, "function", plugins.are_functions)
        return _with_tools([tool for each in found for tool in ([each] if callable(each) else each)])
    if settings.environment:
        (factories,) = plugins.load_each(key, references, "class", plugins.are_factories)
        environments = Environments(factories, settings.kwargs)
        description = AgentFacts(gives_rewards=environments.give_rewards)
        return Agent(lambda episode, _, all_threads: environments.play(episode, all_threads), description)
    (function,) = plugins.load_each(key, references, "function", callable)
    return of_function(function, key, settings.kwargs)


def of_function(function: Callable[..., Any], key: str, keywords: dict[str, Any]) -> Agent:
    """`key` is the config key or the argument that gave the function."""
    plugins.check_call(function, f"{key}: {plugins.name_of(function)}", "(policy, row)", None, None, **keywords)

    async def play(episode: Episode, policy: Policy, all_threads: Threads) -> Score | None:
        with contextlib.closing(OwnThread(all_threads)) as thread:
            result = await thread.call(function, policy, episode.example.row, **keywords)
        return None if result is None else results.score(result)

    return Agent(play)


def _with_tools(functions: list[Callable[..., Any]]) -> Agent:
    schemas = schemas_of("agent.tools", functions)

    async def play(episode: Episode, _: Policy, all_threads: Threads) -> None:
        with contextlib.closing(OwnThread(all_threads)) as thread:
            await Toolbox(episode, functions, schemas, thread).converse(list(episode.example.messages))

    return Agent(play, AgentFacts(schemas))
