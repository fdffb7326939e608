"""An agent's messages, in the form that a chat template takes and in the form that is recorded."""

import contextlib
import io
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.base.text import encodable
from shardwise.errors import InputError
from shardwise.rl.data import conversations, images
from shardwise.rl.data.conversations import IMAGE, IMAGE_TYPES, Message, Messages
from shardwise.rl.data.examples import Example

_DEEPEST = 64
_WIDEST_INTEGER = 2**63


class Conversation(NamedTuple):
    messages: Messages  # with a part `{"type": "image"}` for each image, and the arguments of calls as objects
    images: tuple[bytes, ...]


def plain(value: Any, depth: int = 0) -> Any:
    """A copy that is JSON data and can be sent. What has no such form becomes text."""
    if depth > _DEEPEST:
        raise InputError(f"a value is nested more than {_DEEPEST} deep")
    value = _unwrapped(value)
    if isinstance(value, Mapping):
        return {encodable(str(name)): plain(field, depth + 1) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < _WIDEST_INTEGER:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return encodable(str(value))


def read(given: Any, row: Example) -> Conversation:
    """The messages of a call. One that is a message of the row's prompt stays as the row has it, with its images."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list | tuple) or not given:
        raise InputError(f"messages must be text, or a list of one or more messages, not {given!r:.60}")
    of_the_row = _prompt_messages(row)
    messages: Messages = []
    pictures: list[bytes] = []
    for each in given:
        at = next((at for at, (forms, _) in enumerate(of_the_row) if isinstance(each, dict) and each in forms), None)
        if at is None:
            found = checked(each)
        else:
            found, of_the_row = of_the_row[at][1], of_the_row[at + 1 :]
        messages += found.messages
        pictures += found.images
    return Conversation(messages, tuple(pictures))


def for_record(messages: Messages) -> Messages:
    """In OpenAI's form, where a call's arguments are text."""
    recorded: Messages = plain(messages)
    for function in (function for message in recorded for function in _called_functions(message)):
        if not isinstance(function.get("arguments"), str):
            function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return recorded


def observed(observation: Any) -> list[Any]:
    """The messages for what an environment shows: messages, or else the content of one from the user."""
    items = list(observation) if isinstance(observation, list | tuple) else [observation]
    if isinstance(observation, str) or are_parts(observation):
        return [{"role": "user", "content": with_image_files(observation)}]
    if not all(isinstance(_unwrapped(each), Mapping) for each in items):
        raise InputError(f"an observation is text, messages or an image, not {observation!r:.60}")
    messages = [dict(_unwrapped(each)) for each in items]
    return [{**each, "content": with_image_files(each.get("content"))} for each in messages]


def are_parts(value: Any) -> bool:
    """Whether it is an image, or a list of the parts of a message that has text or images."""
    if not isinstance(value, list | tuple):
        return _is_picture(value)
    kinds = [part.get("type") if isinstance(part, Mapping) and "role" not in part else None for part in value]
    return bool(kinds) and all(kind in ("text", *IMAGE_TYPES) for kind in kinds)


def with_image_files(content: Any) -> Any:
    """A message's content with each image as the bytes of a file, which later changes to the image do not reach."""
    if _is_picture(content):
        content = [{"type": IMAGE, IMAGE: content}]
    if not isinstance(content, list | tuple):
        return content
    parts = map(_unwrapped, content)
    return [{"type": IMAGE, "bytes": _file_of(part)} if _is_image_part(part) else part for part in parts]


def _unwrapped(value: Any) -> Any:
    """OpenAI's client gives pydantic objects."""
    return value.model_dump(exclude_none=True) if hasattr(type(value), "model_dump") else value


def _is_picture(value: object) -> bool:
    return hasattr(value, "getpixel")  # Pillow is optional


def _is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _file_of(part: Mapping[str, Any]) -> bytes:
    if _is_picture(picture := part.get(IMAGE)):
        file = io.BytesIO()
        part[IMAGE].save(file, "TIFF" if part[IMAGE].mode in ("CMYK", "F", "I") else "PNG")
        return file.getvalue()
    if picture is not None and not isinstance(picture, str | bytes | dict | os.PathLike):
        raise InputError(f"an image is a Pillow image, a path, bytes or a data URL, not {type(picture).__name__}")
    fields = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in part.items()}
    return images.read(images.locate(fields, Path(), "a message"), "a message")


def _prompt_messages(row: Example) -> list[tuple[tuple[Message, Message], Conversation]]:
    """For each message of the row's prompt, the forms in which an agent may have it, and what it stands for."""
    if not row.prompt:
        return []
    as_in_row = row._replace(in_parts=None).messages
    pictures = iter(row.images)
    found = []
    for shown, message in zip(as_in_row, row.messages, strict=True):
        parts = conversations.parts_of(message) or ()
        own = tuple(images.read(next(pictures), row.where) for part in parts if part["type"] == IMAGE)
        found.append(((shown, message), Conversation([message], own)))
    return found


def checked(given: Any) -> Conversation:
    """One message that is not the row's."""
    fields = _unwrapped(given)
    if not isinstance(fields, Mapping) or not isinstance(fields.get("role"), str):
        raise InputError(f"a message is a mapping with a role and content, not {given!r:.60}")
    content, pictures = with_image_files(fields.get("content")), []
    if isinstance(content, list):
        pictures = [part["bytes"] for part in content if _is_image_part(part)]
        content = [{"type": IMAGE} if _is_image_part(part) else part for part in content]

    # Templates ask whether a message has a key, and print a content of None.
    message = {name: field for name, field in plain({**fields, "content": content}).items() if field not in (None, [])}
    message.setdefault("content", "")
    if message["role"] == "developer":
        message["role"] = "system"
    message = conversations.read_message(message, "the conversation")
    for function in _called_functions(message):
        name, arguments = function.get("name"), function.get("arguments") or {}
        with contextlib.suppress(ValueError, RecursionError):  # arguments that are not JSON stay text
            arguments = plain(json.loads(arguments)) if isinstance(arguments, str) else arguments
        function.clear()  # clients add keys and reorder them, and a template may print them all
        function.update(name=name, arguments=arguments)
    return Conversation([message], tuple(pictures))


def _called_functions(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    return [call["function"] for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict)]
