"""Let the model call Python functions until it answers without a call. Whatever goes wrong in one, it is told."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwise.base.text import encodable
from shardwise.errors import InputError, listed
from shardwise.rl.agents import messages
from shardwise.rl.agents.blocking import OwnThread
from shardwise.rl.agents.episode import Episode, Reply
from shardwise.rl.agents.schemas import name_in, schema_of
from shardwise.rl.data import images
from shardwise.rl.data.conversations import IMAGE, Message

Schema = dict[str, Any]

_NEVER_CUT = 64  # tokens
_MOST_CHARACTERS_A_TOKEN = 32  # of a result, no more is read than this times the tokens that it may have


class _RefusedCallError(Exception):
    """The model called a tool that there is not, or with arguments that it does not take."""


def schemas_of(key: str, functions: Sequence[Callable[..., Any]]) -> list[Schema]:
    """`key` is the config key that named the functions."""
    try:
        schemas = list(map(schema_of, functions))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    names = list(map(name_in, schemas))
    for schema, name in zip(schemas, names, strict=True):
        if not isinstance(name, str):
            raise InputError(f"{key}: a tool's schema has no name: {schema!r:.80}")
        if names.count(name) > 1:
            raise InputError(f"{key}: two tools are called {name}")
    return schemas


def offered(variables: Mapping[str, Any], schemas: list[Schema]) -> list[Schema]:
    """The tools that a row describes, as it does, and then the others."""
    own: list[Schema] = variables.get("tools") or []
    described = list(map(name_in, own))
    return [*own, *(schema for schema in schemas if name_in(schema) not in described)]


class Toolbox:
    """The tools of one episode. A reply's calls run one after another, in its order."""

    def __init__(
        self, episode: Episode, functions: Sequence[Callable[..., Any]], schemas: list[Schema], thread: OwnThread
    ) -> None:
        self._episode, self._thread = episode, thread
        self._functions = dict(zip(map(name_in, schemas), functions, strict=True))
        self._offered = offered(episode.example.variables, schemas)

    async def converse(self, conversation: list[Message]) -> None:
        """Until a reply has no calls. `LimitError` may end it before."""
        while True:
            reply = await self._episode.chat(conversation, self._offered, self._episode.sampling)
            calls = reply.message.get("tool_calls", [])
            if not calls and not reply.malformed_calls:
                return
            conversation.append(reply.message)
            most_tokens = self._share_of_room(reply, len(calls) + len(reply.malformed_calls))
            for call in calls:
                content = await self._result_of(call["function"], most_tokens)
                name = call["function"]["name"]
                conversation.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": content})
            for fault in reply.malformed_calls:
                content = self._within(f"Error: the tool call is malformed: {fault}", most_tokens)
                conversation.append({"role": "tool", "content": content})

    def _share_of_room(self, reply: Reply, results: int) -> int:
        """The most tokens for each result that leave room for the next reply."""
        rules = self._episode.model.rules
        free = rules.room - reply.prompt_tokens - len(reply.tokens) - self._episode.sampling.max_new_tokens
        return min(rules.agent.max_result_tokens, max(_NEVER_CUT, free // results - _NEVER_CUT))

    async def _result_of(self, call: dict[str, str], most_tokens: int) -> Any:
        try:
            whole = _as_content(await self._run(call["name"], json.loads(call["arguments"])))
        except BaseException as error:  # such as `sys.exit` in code that the tool runs
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (task and task.cancelling()):
                raise
            self._episode.tool_errors += 1
            kind = "" if isinstance(error, _RefusedCallError) else f"{type(error).__name__}: "
            return self._within(f"Error: {kind}{error}", most_tokens)

        if isinstance(whole, str):
            content: Any = self._within(whole, most_tokens)
        else:
            each = most_tokens // max(1, sum("text" in part for part in whole))
            content = [{**part, "text": self._within(part["text"], each)} if "text" in part else part for part in whole]
        if content != whole:
            self._episode.tool_errors += 1
        return content

    async def _run(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._functions:
            raise _RefusedCallError(f"there is no tool {name:.80}; the tools are {listed(list(self._functions), 30)}")
        function = self._functions[name]
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise _RefusedCallError(f"wrong arguments for {name}: {error}") from None
        return await self._thread.call(function, **arguments)

    def _within(self, text: str, most_tokens: int) -> str:
        """The text, or else its start and a note of that. A cut one takes half its room, as more calls may follow."""
        start = encodable(text[: most_tokens * _MOST_CHARACTERS_A_TOKEN])
        if len(start.encode()) < most_tokens:
            return start
        tokenizer = self._episode.model.format.tokenizer
        tokens = tokenizer(start, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) <= most_tokens and len(start) >= len(text):
            return start
        kept = start[: len(start) * (most_tokens // 2) // max(len(tokens), most_tokens)]
        return f"{kept}\n[cut: the result has {len(text)} characters]"


def _as_content(result: Any) -> Any:
    """Text, or the parts of a message if the result has images."""
    if not messages.are_parts(result):
        return encodable(str(result))
    parts = []
    for part in messages.with_image_files(result):
        if part["type"] == IMAGE:
            images.check(part["bytes"], "the result")
            parts.append(part)
        else:
            parts.append({"type": "text", "text": encodable(str(part["text"]))})
    return parts
