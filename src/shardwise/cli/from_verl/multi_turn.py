"""verl's multi-turn settings, as those of `agent.tools=verl`."""

import logging
from pathlib import Path
from typing import Any

from shardwise.cli.from_verl.arguments import Arguments

_AGENT, _MULTI_TURN = "actor_rollout_ref.rollout.agent", "actor_rollout_ref.rollout.multi_turn"
_FILES = ("tool_config_path", "function_tool_path")
_OPTIONS = {
    "max_parallel_calls": int,
    "max_tool_response_length": int,
    "tool_response_truncate_side": str,
    "format": str,
}

log = logging.getLogger(__name__)


def translate_multi_turn(given: Arguments, response_length: int) -> dict[str, Any]:
    """By dotted key; empty for a job whose rollouts have one turn."""
    loops = {name: name for name in ("single_turn_agent", "tool_agent")}
    loop = given.choice(f"{_AGENT}.default_agent_loop", "single_turn_agent", loops)
    enabled = given.get(f"{_MULTI_TURN}.enable", default=False)
    if not enabled and loop != "tool_agent":
        return {}
    files = {name: given.get(f"{_MULTI_TURN}.{name}", kind=str) for name in _FILES}
    if not any(files.values()):
        log.info("rollouts have one turn, as %s names no tool_config_path or function_tool_path", _MULTI_TURN)
        return {}

    keywords = {name: str(Path(file).expanduser().absolute()) for name, file in files.items() if file}
    for name, kind in _OPTIONS.items():
        if (value := given.get(f"{_MULTI_TURN}.{name}", kind=kind)) is not None:
            keywords[name] = value
    replies = given.get(f"{_MULTI_TURN}.max_assistant_turns", kind=int) or response_length  # each has a token
    answered = given.get(f"{_MULTI_TURN}.max_user_turns", kind=int) or response_length
    return {
        "agent.tools": ["verl"],
        "agent.kwargs": {**keywords, "default_agent_loop": loop},
        "agent.max_turns": min(replies, answered + 1),
        "agent.workers": given.get(f"{_AGENT}.num_workers", kind=int),
    }
