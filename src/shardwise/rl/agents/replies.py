"""Make an assistant's message, with its tool calls, of the tokens that the model sampled."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

from shardwise.base.text import encodable
from shardwise.rl.agents.messages import plain
from shardwise.rl.data.conversations import Message

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_CALL = re.compile(f"{_OPEN}(.*?)(?:{_CLOSE}|\\Z)", re.DOTALL)  # the closing tag may have been a stop string
_ID_LENGTH = 9  # Mistral's templates take no other


class Sampled(NamedTuple):
    """A reply as the engine gave it."""

    tokens: list[int]  # without the one that ended it
    eos: int | None
    text: str
    stop: Sequence[str]
    seed: int


class Parsed(NamedTuple):
    message: Message
    faults: list[str]  # one for each call that is malformed. Its text stays in the content


class ReplyParser:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {at: token.content for at, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {at for at, content in special.items() if content not in (_OPEN, _CLOSE)}
        self._special_tags = special.keys() - self._hidden

    def parse(self, reply: Sampled, prompt: str, tools: list[dict[str, Any]] | None) -> Parsed:
        if getattr(self._tokenizer, "response_template", None):
            return self._by_template(reply, prompt, tools)
        return self._by_tags(reply)

    def _by_template(self, reply: Sampled, prompt: str, tools: list[dict[str, Any]] | None) -> Parsed:
        end = "" if reply.eos is None else self._tokenizer.decode([reply.eos])
        text = self._text_of(reply.tokens, reply.stop) + end
        try:
            fields = self._tokenizer.parse_response(text, prefix=prompt, tools=tools)
            calls = [_call(each["function"], reply.seed, at) for at, each in enumerate(fields.pop("tool_calls", ()))]
            message = {"content": "", **plain({name: field for name, field in fields.items() if field})}
        except Exception as error:  # a response template is a program, and can raise anything
            return Parsed(_message(reply.text, []), [str(error)])
        if isinstance(message["content"], str):
            message["content"] = message["content"].removesuffix(end)
        return Parsed(message | _message(message["content"], calls), [])

    def _by_tags(self, reply: Sampled) -> Parsed:
        text = reply.text
        if not self._special_tags.isdisjoint(reply.tokens):
            text = self._text_of([token for token in reply.tokens if token not in self._hidden], reply.stop)
        calls: list[dict[str, Any]] = []
        faults: list[str] = []

        def take(match: re.Match[str]) -> str:
            try:
                calls.append(_call(json.loads(match[1]), reply.seed, len(calls)))
            except (ValueError, RecursionError) as error:
                faults.append(str(error))
                return match[0]
            return ""

        rest = _CALL.sub(take, text)
        return Parsed(_message(rest.strip() if calls else rest, calls), faults)

    def _text_of(self, tokens: list[int], stop: Sequence[str]) -> str:
        """With special tokens, and up to the first stop string."""
        text: str = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text[: min((text.index(each) for each in stop if each in text), default=len(text))]


def _message(content: Any, calls: list[dict[str, Any]]) -> Message:
    message = {"role": "assistant", "content": content}
    return {**message, "tool_calls": calls} if calls else message


def _call(function: object, seed: int, place: int) -> dict[str, Any]:
    """In OpenAI's form, with an id that is the same whenever the reply is."""
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a call is a JSON object with a "name" and "arguments"')
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError('a call\'s "arguments" are a JSON object')
    return {
        "id": xxhash.xxh3_64_hexdigest(f"{seed} {place}".encode())[:_ID_LENGTH],
        "type": "function",
        "function": {
            "name": encodable(function["name"]),
            "arguments": encodable(json.dumps(arguments, ensure_ascii=False)),
        },
    }
