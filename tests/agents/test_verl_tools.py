"""`agent.tools=verl`, with tools that verl itself loads."""

import sys
from pathlib import Path

import pytest

from shardwise import InputError
from shardwise.rl.agents import agents
from shardwise.rl.agents.settings import AgentSettings
from shardwise.rl.rewards.forms import Caller, Samples
from shardwise.rl.rewards.messages import Completion, Moment
from shardwise.rl.rewards.trl import Logs
from tests.support import real_verl
from tests.support.episodes import ROW, call, save_chat_model, stage

TOOLS = Path(__file__).with_name("verl_job")
FILES = {"tool_config_path": str(TOOLS / "tools.yaml"), "function_tool_path": str(TOOLS / "functions.py")}
KWARGS = {"tools_kwargs": {"check": {"create_kwargs": {"ground_truth": "5"}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def play(folder, monkeypatch):
    """Plays an episode in this process, as a worker would. Gives its trajectory, and what the engine first read."""
    real_verl.module("tools.tool_registry")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(TOOLS)

    def run(*replies, columns=None, new_tokens=900, max_turns=16, **options):
        agent = agents.load(AgentSettings(tools=["verl"], kwargs=FILES | options))
        example = ROW._replace(row={"extra_info": KWARGS, **(columns or {})})
        with stage(folder, new_tokens=new_tokens, max_turns=max_turns) as set_up:
            played = set_up.play(lambda policy, _: agent.play(policy._episode), *replies, example=example)
            return played, set_up.read(0)

    return run


def results_in(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]


def test_tools_get_the_rows_arguments_and_the_reward_gets_what_verl_gives_it(play):
    played, prompt = play(call("check", answer="4"), call("check", answer="5"), "#### 5")
    assert prompt == "<bos><tool>check</tool><tool>repeat</tool>user: what is 2+3?<end>\nassistant: "
    assert results_in(played) == ["wrong, with 1 open", "right, with 1 open"]
    assert (played.turns, len(played.leaves), played.stop_reason, played.tool_errors) == (3, 1, "eos", 0)

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return solution_str, extra_info

    completion = Completion(played.completion, None, played.messages, played.state, of_agent=True)
    text, extra = Caller("reward", compute_score, {}, None).call(Samples([completion], {}, "", Moment(), Logs()))
    assert text.startswith(call("check", answer="4") + "\ntool: wrong") and text.endswith("assistant: #### 5")
    assert (extra["tool_rewards"], extra["num_turns"], extra["tried"]) == ([-0.5, 1.0], 6, ["4", "5"])


@pytest.mark.parametrize(
    ("side", "shown"),
    [("left", "(truncated)...cabc"), ("right", "abca...(truncated)"), ("middle", "ab...(truncated)...bc")],
)
def test_a_long_result_is_cut(play, side, shown):
    played, _ = play(call("repeat", text="abc"), "end", max_tool_response_length=4, tool_response_truncate_side=side)
    assert results_in(played) == [shown]


def test_faults_are_told_and_surplus_calls_are_not_run(play):
    calls = call("nothing") + call("check") + call("check", answer="5") + call("repeat", text="a")
    played, _ = play(calls, "end", max_parallel_calls=3)
    assert results_in(played) == [
        "Unknown function 'nothing'. Available tools: ['check', 'repeat']",
        "Error executing tool 'check': 'answer'",
        "right, with 1 open",
    ]
    assert played.tool_errors == 2


def test_turns_and_the_length_of_the_whole_response_end_an_episode(play):
    played, _ = play(call("check", answer="4"), max_turns=2)
    assert (played.turns, played.stop_reason, played.state["tool_rewards"]) == (2, "turns", [-0.5])
    played, _ = play(call("check", answer="4"), new_tokens=250)
    response = sum(len(span.tokens) for span in played.spans[1:])
    assert played.stop_reason == "length" and 250 <= response <= 250 + len("\ntool: \nassistant: ") + 1


def test_a_row_chooses_its_loop_and_its_tools(play):
    played, prompt = play(call("check", answer="4"), default_agent_loop="single_turn_agent")
    assert played.turns == 1 and "<tool>" not in prompt
    columns = {"agent_name": "tool_agent", "extra_info": {"tool_selection": ["repeat"]}}
    _, prompt = play("end", columns=columns, default_agent_loop="single_turn_agent")
    assert prompt.startswith("<bos><tool>repeat</tool>user")


def test_a_bad_tool_config_is_named(play):
    with pytest.raises(InputError, match=r"verl cannot load the tools of absent\.yaml"):
        play(tool_config_path="absent.yaml")
    with pytest.raises(InputError, match="tool_response_truncate_side"):
        play(tool_response_truncate_side="top")
