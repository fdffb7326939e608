"""OpenAI's chat completions as data: the request that the gateway reads, and the bodies that it writes."""

import secrets
import time
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from shardwise.errors import InputError
from shardwise.rl.records.requests import Sampling

if TYPE_CHECKING:
    from shardwise.rl.agents.policy import Reply

Json = dict[str, Any]
_TokenLimit = Annotated[int, msgspec.Meta(ge=1)]


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct, frozen=True):
    """The fields that bear on a reply. `Policy.chat` checks what is inside the messages and tools."""

    messages: list[Json]
    tools: list[Json] | None = None
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # Refused, unless they ask for nothing.
    n: int | None = None
    functions: list[Json] | None = None

    # Overridden by the run's settings.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Json | None = None

    # Not acted on.
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    logprobs: bool | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def samples_otherwise(self, sampling: Sampling) -> bool:
        """Whether it asks for sampling that differs from the run's."""
        return (
            self.temperature not in (None, sampling.temperature)
            or self.top_p not in (None, sampling.top_p)
            or self.top_k not in (None, sampling.top_k)
            or self.seed is not None
            or any((self.frequency_penalty, self.presence_penalty, self.logit_bias))
        )

    @property
    def unsupported_fields(self) -> list[str]:
        """The names of those that ask for something which the gateway does not do."""
        asked = {
            "tool_choice": self.tool_choice not in (None, "auto"),
            "response_format": self.response_format not in (None, {"type": "text"}),
            "logprobs": self.logprobs,
        }
        return [name for name, is_asked in asked.items() if is_asked]


def read_request(body: bytes | bytearray) -> ChatRequest:
    """Decode and check the body of a request, or raise `InputError`."""
    try:
        request = msgspec.json.decode(body, type=ChatRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the body is not a request for a chat completion: {error}") from None
    if request.n not in (None, 1):
        raise InputError(f"n must be 1, not {request.n}; rollout.n sets how many episodes a row has")
    if request.functions:
        raise InputError("functions is not supported; give them as tools")
    return request


def completion(reply: "Reply", model: str) -> Json:
    """The answer to a request without `stream`."""
    choice = _choice(message=reply.message, finish_reason=_finish_reason(reply))
    return {**_heading("chat.completion", model), "choices": [choice], "usage": _usage(reply)}


def event_stream(reply: "Reply", model: str, options: StreamOptions | None) -> bytes:
    """The same answer as server-sent events: the text, each tool call, the reason for the end, and the usage."""
    text = dict(reply.message)
    calls = text.pop("tool_calls", [])
    deltas = [text, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    choices = [_choice(delta=delta, finish_reason=None) for delta in deltas]
    choices.append(_choice(delta={}, finish_reason=_finish_reason(reply)))

    heading = _heading("chat.completion.chunk", model)
    chunks = [{**heading, "choices": [choice]} for choice in choices]
    if options and options.include_usage:
        chunks.append({**heading, "choices": [], "usage": _usage(reply)})
    events = [*map(msgspec.json.encode, chunks), b"[DONE]"]
    return b"".join(b"data: " + event + b"\n\n" for event in events)


def model_list(model: str) -> Json:
    return {"object": "list", "data": [{"id": model, "object": "model", "created": 0, "owned_by": "shardwise"}]}


def error_body(status: int, message: str, code: str | None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _heading(kind: str, model: str) -> Json:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _choice(**fields: object) -> Json:
    return {"index": 0, "logprobs": None, **fields}


def _finish_reason(reply: "Reply") -> str:
    if reply.stop_reason == "length":
        return "length"
    return "tool_calls" if reply.message.get("tool_calls") else "stop"


def _usage(reply: "Reply") -> Json:
    read, sampled = reply.prompt_tokens, len(reply.tokens)
    return {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
