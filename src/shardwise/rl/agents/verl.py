"""`agent.tools=verl`: the tools of a verl job, loaded by verl and called by the rules of its `tool_agent`."""

import asyncio
import contextlib
import importlib
import io
import json
import logging
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from shardwise.base.plugins import describe_failure
from shardwise.base.settings import Count
from shardwise.errors import InputError, LimitError
from shardwise.rl.agents import messages
from shardwise.rl.agents.episode import Episode
from shardwise.rl.data import values

_WITH_TOOLS, _WITHOUT_TOOLS = "tool_agent", "single_turn_agent"

log = logging.getLogger(__name__)


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """`agent.kwargs`, with verl's names and defaults."""

    tool_config_path: str | None = None
    function_tool_path: str | None = None
    default_agent_loop: Literal["tool_agent", "single_turn_agent"] = "tool_agent"  # for rows that name none
    max_parallel_calls: Count = 1
    max_tool_response_length: Count = 256  # characters
    tool_response_truncate_side: Literal["left", "middle", "right"] = "middle"
    format: str = "hermes"


@dataclass
class _AgentData:
    """What verl shows a tool of its episode."""

    messages: list[dict[str, Any]]
    tools_kwargs: dict[str, Any]
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    image_data: list[Any] | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    extra_fields: dict[str, Any] = field(default_factory=dict)  # the reward finds them in `extra_info`
    turn_scores: list[float] = field(default_factory=list)
    tool_rewards: list[float] = field(default_factory=list)
    user_turns: int = 0
    assistant_turns: int = 0


class ToolLoop:
    def __init__(self, keywords: Mapping[str, Any]) -> None:
        try:
            self._options = msgspec.convert(keywords, _Options)
        except msgspec.ValidationError as error:
            raise InputError(f"agent.kwargs, for agent.tools=verl: {error}") from None
        self._tools = {tool.name: tool for tool in _load_tools(self._options)}
        self._function_tools = importlib.import_module("verl.tools.function_tool")
        self._warned = False
        self.schemas = _schemas(self._tools)

    async def play(self, episode: Episode) -> None:
        """Converse, and leave for the reward all that followed the prompt, and the tools' own rewards."""
        extra_info = values.structured(episode.example.row.get("extra_info")) or {}
        data = _AgentData(list(episode.example.messages), extra_info.get("tools_kwargs") or {})
        tools = self._tools_for(episode, extra_info.get("tool_selection"))
        prompt_tokens = await self._converse(episode, tools, data)

        trajectory = episode.trajectory(None)
        path = trajectory.path(len(trajectory.spans) - 1)
        tokens = [token for index in path for token in trajectory.spans[index].tokens.tolist()]
        episode.completion = episode.model.format.tokenizer.decode(tokens[prompt_tokens:], skip_special_tokens=True)
        scores = {"turn_scores": data.turn_scores, "tool_rewards": data.tool_rewards}
        episode.state = messages.plain(data.extra_fields | scores)

    def _tools_for(self, episode: Episode, selection: list[str] | None) -> dict[str, Any] | None:
        """None for a row that gets a single reply."""
        where = episode.example.where
        name = episode.example.row.get("agent_name") or self._options.default_agent_loop
        if name == _WITHOUT_TOOLS:
            if not self._warned:
                self._warned = True
                log.warning("%s, and perhaps others, get no tools, as in verl: agent_name is not tool_agent", where)
            return None
        if name != _WITH_TOOLS:
            raise InputError(f"verl's agent loop {name!r} is not here; write it as an agent.rollout function")
        if self._options.format != "hermes" and not getattr(episode.model.format.tokenizer, "response_template", None):
            raise InputError(f"calls in the format {self._options.format} need a tokenizer with a response_template")
        return {name: self._tools[name] for name in selection or self._tools if name in self._tools}

    async def _converse(self, episode: Episode, tools: dict[str, Any] | None, data: _AgentData) -> int:
        """Replies and results together have the room of one longest reply. Returns the length of the first prompt."""
        sampling, schemas = episode.sampling, _schemas(tools or {}) or None
        reply = await episode.chat(data.messages, schemas, sampling)
        prompt_tokens = reply.prompt_tokens
        room = min(prompt_tokens + sampling.max_new_tokens, episode.model.rules.room)
        while tools is not None and (calls := reply.message.get("tool_calls")):
            data.messages.append(reply.message)
            data.assistant_turns += 1
            left = room - reply.prompt_tokens - len(reply.tokens)
            if left <= 0 or data.assistant_turns >= episode.model.rules.agent.max_turns:
                episode.limit = "length" if left <= 0 else "turns"
                break
            texts = await self._answer(episode, tools, data, calls[: self._options.max_parallel_calls])
            left -= sum(len(episode.model.format.tokenizer.encode(text, add_special_tokens=False)) for text in texts)
            if left <= 0:
                episode.limit = "length"
                break
            data.user_turns += 1
            try:
                reply = await episode.chat(
                    data.messages, schemas, msgspec.structs.replace(sampling, max_new_tokens=left)
                )
            except LimitError:  # the template's own tokens filled the context
                break
        return prompt_tokens

    async def _answer(
        self, episode: Episode, tools: dict[str, Any], data: _AgentData, calls: list[dict[str, Any]]
    ) -> list[str]:
        """Run the calls side by side, and add a message for each. Returns their texts."""
        results = await asyncio.gather(*(self._call(episode, tools, data, call["function"]) for call in calls))
        for call, (text, images, reward) in zip(calls, results, strict=True):
            content: Any = text
            if images:
                content = [{"type": "image", "image": image} for image in images]
                content = messages.with_image_files([*content, {"type": "text", "text": text}])
                data.image_data = [*(data.image_data or []), *images]
            data.messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
            if reward is not None:
                data.tool_rewards.append(reward)
        return [text for text, _, _ in results]

    async def _call(
        self, episode: Episode, tools: dict[str, Any], data: _AgentData, call: dict[str, str]
    ) -> tuple[str, list[Any], float | None]:
        """A call's text, images and reward. The model is told of a fault in verl's words, which it may know."""
        name = call["name"]
        if name not in tools:
            episode.tool_errors += 1
            return f"Unknown function '{name}'. Available tools: {list(tools)}", [], 0.0
        try:
            response, reward, _ = await self._execute(tools[name], json.loads(call["arguments"]), data)
        except Exception as error:
            episode.tool_errors += 1
            return f"Error executing tool '{name}': {error}", [], 0.0
        if response.video:
            raise InputError(f"the tool {name} returned a video, and a model here takes only text and images")
        return self._cut(response.text or ""), [image for image in response.image or () if image is not None], reward

    async def _execute(self, tool: Any, arguments: dict[str, Any], data: _AgentData) -> Any:
        """A `BaseTool` has an instance made for each call."""
        if isinstance(tool, self._function_tools.FunctionTool):
            return self._function_tools.normalize_function_tool_return(await tool.call(arguments))
        of_row = data.tools_kwargs.get(tool.name) or {}
        instance, _ = await tool.create(create_kwargs=of_row.get("create_kwargs") or {})
        try:
            return await tool.execute(instance, arguments, agent_data=data)
        finally:
            await tool.release(instance)

    def _cut(self, text: str) -> str:
        most, side = self._options.max_tool_response_length, self._options.tool_response_truncate_side
        if len(text) <= most:
            return text
        if side == "left":
            return f"(truncated)...{text[-most:]}"
        if side == "right":
            return f"{text[:most]}...(truncated)"
        return f"{text[: most // 2]}...(truncated)...{text[len(text) - most // 2 :]}"


def _load_tools(options: _Options) -> list[Any]:
    files = [file for file in (options.tool_config_path, options.function_tool_path) if file]
    if not files:
        raise InputError("agent.tools=verl needs a tool_config_path or a function_tool_path in agent.kwargs")
    try:
        registry = importlib.import_module("verl.tools.tool_registry")
    except ImportError as error:
        raise InputError(f"verl's tools are built on its classes, so it must be installed: {error}") from None
    sys.path.append(str(Path.cwd()))  # where `python -m verl...` finds a tool's module
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # each tool prints its schema
            tools: list[Any] = registry.load_all_tools(options.tool_config_path, options.function_tool_path)
    except Exception as error:
        raise InputError(f"verl cannot load the tools of {' and '.join(files)}: {describe_failure(error)}") from None
    if not tools:
        raise InputError(f"there are no tools in {' or '.join(files)}")
    return tools


def _schemas(tools: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools.values()]
