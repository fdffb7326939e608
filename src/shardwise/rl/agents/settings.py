"""The config's `agent` section."""

from typing import Annotated, Any

from shardwise.base.settings import Count, Positive, Section, Text, doc

VERL = "verl"  # for `agent.tools`: those of a verl job, which `agent.kwargs` names


class AgentSettings(Section, frozen=True):
    tools: Annotated[list[Text], doc("functions that the model may call, each a `file.py:function`; or `verl`")] = []  # noqa: RUF012
    environment: Annotated[Text | None, doc("a class with `reset` and `step`, as `file.py:Class`")] = None
    rollout: Annotated[Text | None, doc("an async function of a policy and a row, as `file.py:function`")] = None
    kwargs: Annotated[
        dict[str, Any], doc("further arguments for the rollout function, the environment's class or `verl`")
    ] = {}  # noqa: RUF012
    workers: Annotated[Count, doc("processes that run episodes")] = 1
    max_turns: Annotated[Count, doc("most replies in an episode")] = 16
    timeout: Annotated[Positive, doc("seconds before an episode fails")] = 600.0
    max_result_tokens: Annotated[
        Count, doc("longest result of a tool; the model is told that a longer one was cut")
    ] = 4096

    @property
    def named(self) -> dict[str, list[str]]:
        """By config key, the user's functions or class. It is empty in a single-turn run."""
        named = {"agent.tools": self.tools} if self.tools else {}
        if self.environment:
            named["agent.environment"] = [self.environment]
        if self.rollout:
            named["agent.rollout"] = [self.rollout]
        return named
