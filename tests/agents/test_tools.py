"""Tools and environments, in real workers."""

import asyncio
import functools
import sqlite3
import sys
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from shardwise import InputError
from shardwise.rl.agents.pool import EpisodeFailedError
from shardwise.rl.agents.schemas import schema_of
from tests.support.episodes import ROW, call


def add(a: int, b: int) -> int:
    return a + b


async def search(query: str, kind: Literal["web", "news"] = "web") -> str:
    """Look something up.

    Args:
        query: what to look for,
            in words.
        kind: where.

    Returns:
        The first hit.
    """
    await asyncio.sleep(0)
    return f"no {kind} on {query}"


def misbehave(how: str):
    if how == "exit":
        sys.exit(3)
    if how == "exhaust":
        next(iter(()))
    return {"huge": "x" * 10**7, "surrogate": "\ud800", "image": [{"type": "image", "image": b"no"}]}[how]


def results_in(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]


def test_a_schema_is_transformers_own_but_needs_no_docstring():
    assert schema_of(search) == get_json_schema(search)
    number = {"type": "integer", "description": ""}
    assert schema_of(add)["function"]["parameters"]["properties"] == {"a": number, "b": number}
    assert schema_of(functools.partial(add, b=1))["function"]["parameters"]["properties"] == {"a": number}


def test_tools_are_called_until_a_reply_has_no_call(stage):
    on = stage(tools=[add, search], max_turns=3)
    trajectory = on.play(None, call("add", a=2, b=3) + call("search", query="5"), "it is 5")
    assert on.read().startswith("<bos><tool>add</tool><tool>search</tool>user: what is 2+3?")
    assert on.read(0) == on.renderer.text(on.pool.opening(ROW))
    assert results_in(trajectory) == ["5", "no web on 5"]
    assert trajectory.messages[2]["tool_call_id"] == trajectory.messages[1]["tool_calls"][0]["id"]
    assert (trajectory.reward, trajectory.completion, len(trajectory.leaves)) == (None, "it is 5", 1)
    assert (trajectory.tool_calls, trajectory.tool_errors) == (2, 0)
    endless = on.play(None, call("add", a=1, b=1))
    assert (endless.stop_reason, endless.turns, endless.reward) == ("turns", 3, None)


def test_whatever_goes_wrong_in_a_call_is_told_to_the_model(stage):
    on = stage(tools=[add, misbehave], room=900)
    for reply, told, errors in [
        ("<tool_call>{add}</tool_call>", "Error: the tool call is malformed: Expecting", 1),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "are a JSON object", 1),
        (call("sub"), "Error: there is no tool sub; the tools are add, misbehave", 1),
        (call("add", a=1), "Error: wrong arguments for add: missing a required argument: 'b'", 1),
        (call("add", a=1, b="x"), "Error: TypeError: unsupported operand", 1),
        (call("misbehave", how="exit"), "Error: SystemExit: 3", 1),
        (call("misbehave", how="exhaust"), "StopIteration", 1),
        (call("misbehave", how="huge"), "xx\n[cut: the result has 10000000 characters]", 1),
        (call("misbehave", how="image"), "not a whole image file", 1),
        (call("misbehave", how="surrogate"), "\\ud800", 0),
    ]:
        trajectory = on.play(None, reply, "done")
        assert told in on.read()
        assert (trajectory.turns, trajectory.tool_calls, trajectory.tool_errors) == (2, 1, errors)
        assert len(trajectory.leaves) == 1


class Game:
    def __init__(self, goal="c"):
        self.goal, self.store = goal, sqlite3.connect(":memory:")  # which only its own thread may use

    def reset(self, row):
        return [{"role": "system", "content": f"level {row['level']}"}, {"role": "user", "content": row["prompt"]}]

    def step(self, message):
        self.store.execute("select 1")
        if message["content"] == "break":
            return "no reward"
        return (
            f"not {message['content']}",
            {"tries": 0.25, "won": message["content"] == self.goal},
            message["content"] == self.goal,
        )


def test_an_environments_rewards_add_up(stage):
    on = stage(environment=Game, max_turns=3, kwargs={"goal": "b"})
    won = on.play(None, "a", "b")
    assert [message["content"] for message in won.messages] == ["level 1", "what is 2+3?", "a", "not a", "b"]
    assert (won.reward, won.parts, won.stop_reason) == (1.5, {"tries": 0.5, "won": 1}, "eos")
    lost = on.play(None, "a")
    assert (lost.reward, lost.stop_reason) == (0.75, "turns")
    with pytest.raises(EpisodeFailedError, match=r"step must return \(observation, reward, done\)"):
        on.play(None, "break")


class Counter:
    """As TRL defines one."""

    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, level, **row):
        self.count, self.instances = level, Counter.made
        return " Count."

    def step(self, by: int) -> int:
        """Add to the count.

        Args:
            by: how much.
        """
        self.count += by
        return self.count

    @property
    def doubled(self):
        return 2 * self.count


class Judged(Counter):
    async def get_reward(self):
        return self.count / 10


def test_an_environment_of_trls_kind_has_its_methods_as_tools(stage):
    on = stage(environment={"plain": Counter, "judged": Judged})

    def play(name):
        return on.play(None, call("step", by=4), "done", example=ROW._replace(row={"level": 1, "environment": name}))

    for trajectory in (play("plain"), play("plain")):
        assert on.read().startswith("<bos><tool>step</tool>user: what is 2+3? Count.<end>")
        assert (trajectory.reward, trajectory.state) == (None, {"count": 5, "instances": 1, "doubled": 10})
    assert play("judged").parts == {"Judged": 0.5}


class NoStep:
    def reset(self, row): ...


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"tools": [lambda a: a]}, "agent.tools: the tool <lambda> has no schema: Argument a is missing a type hint"),
        ({"tools": [add, functools.partial(add)]}, "two tools are called add"),
        ({"environment": NoStep}, "NoStep has no method step"),
        ({"environment": Game, "kwargs": {"gaol": 1}}, "Game cannot be called with only agent.kwargs"),
        ({"rollout": NoStep}, r"agent.rollout: NoStep cannot be called with \(policy, row\)"),
    ],
)
def test_an_agent_that_could_never_run_is_refused_at_the_start(stage, agent, message):
    with pytest.raises(InputError, match=message):
        stage(**agent)
