"""Check a row's chat messages, and give each of its images a place in them."""

import re
from typing import Any, NamedTuple

from shardwise.errors import InputError
from shardwise.rl.data import images
from shardwise.rl.data.columns import plain
from shardwise.rl.data.values import structured

ROLES = ("system", "user", "assistant", "tool")
IMAGE = "image"
IMAGE_TYPES = (IMAGE, "image_url")
_OTHER_MEDIA = re.compile("image|audio|video|file")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{(?=.*["']role["'])(?=.*["']content["']).*\}\s*\]\s*""", re.DOTALL)

Message = dict[str, Any]
Messages = list[Message]


class Placed(NamedTuple):
    messages: Messages  # with a part `{"type": "image"}` for each image
    pictures: list[Any]  # in the order of those parts


def read(cell: object, what: str) -> str | Messages:
    """A prompt's text, or its messages with no null keys but `content`. `what` names the row and the column."""
    if isinstance(cell, str):
        if "role" not in cell:
            return cell
        found = structured(cell)
        if isinstance(found, str) and _MESSAGES_AS_TEXT.fullmatch(cell):
            raise InputError(f"{what} looks like a list of messages, but is not valid JSON")
        if not (isinstance(found, list) and found and all(isinstance(each, dict) and "role" in each for each in found)):
            return cell
        cell = found
    if not isinstance(cell, list):
        raise InputError(f"{what} must be a string, or messages with a role and content")
    return [read_message(each, what) for each in cell]


def parts_of(message: Message) -> list[dict[str, Any]] | None:
    """None if its content is text, missing, or a tool's data."""
    content = message["content"]
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        is_data = message["role"] == "tool" and not any(part["type"] in ("text", *IMAGE_TYPES) for part in content)
        return None if is_data else content
    return None


def has_images(message: Message) -> bool:
    return any(part["type"] in IMAGE_TYPES for part in parts_of(message) or ())


def flattened(messages: Messages) -> Messages:
    """With each message's parts joined into one text, in which each image's place is marked."""
    result = []
    for message in messages:
        if (parts := parts_of(message)) is not None:
            texts = (images.MARKER if part["type"] in IMAGE_TYPES else _text_of(part) for part in parts)
            message = {**message, "content": "".join(texts)}
        result.append(message)
    return result


def place_images(messages: Messages, listed: list[Any], where: str) -> Placed:
    """The `listed` images fill the empty image parts and the markers, or else open the first user message."""
    if listed and _empty_places(messages) != len(listed):
        messages = [_with_markers_as_parts(message) for message in messages]
    if listed and not _empty_places(messages):
        messages = _with_opening_images(messages, len(listed), where)
    if (places := _empty_places(messages)) != len(listed):
        raise InputError(
            f"{where}: {images.MARKER} or an empty image part occurs {places} times, for {len(listed)} images"
        )

    unplaced, placed = iter(listed), Placed([], [])
    for message in messages:
        if (parts := parts_of(message)) is not None:
            for part in parts:
                if part["type"] in IMAGE_TYPES:
                    placed.pictures.append(part if images.is_held_by(part) else next(unplaced))
            content = [{"type": IMAGE} if part["type"] in IMAGE_TYPES else part for part in parts]
            message = {**message, "content": content}
        placed.messages.append(message)
    return placed


def read_message(given: object, what: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"{what} must be a string, or messages with a role and content")
    message = {key: value for key, value in given.items() if value is not None or key == "content"}
    content = message.setdefault("content", None)
    # Templates compare roles exactly, and most pass over a message whose role they do not know.
    if message["role"] not in ROLES and plain(message["role"]) in ROLES:
        message["role"] = plain(message["role"])
    if "tool_calls" in message:
        message["tool_calls"] = structured(message["tool_calls"])
    if isinstance(content, str):
        return message
    if (parts := parts_of(message)) is not None:
        message["content"] = [_part(part, what) for part in parts]
    elif content is None and (message["role"] != "assistant" or message.keys() == {"role", "content"}):
        raise InputError(f"{what} has a message of the role {message['role']!r} with no content")
    elif content is not None and message["role"] != "tool":
        raise InputError(f"{what} has a message whose content is neither text nor a list of parts that have a type")
    return message


def _part(given: dict[str, Any], what: str) -> dict[str, Any]:
    kind = given["type"]
    if not isinstance(kind, str) or (kind not in IMAGE_TYPES and _OTHER_MEDIA.search(kind)):
        raise InputError(f"{what} has a part of the type {kind!r}; only text and images can be trained on")
    if kind == "text" and not isinstance(given.get("text"), str):
        raise InputError(f"{what} has a text part with no text")
    # Many templates take any part that has the key `image` for an image, though its value is null.
    return {key: value for key, value in given.items() if value is not None}


def _text_of(part: dict[str, Any]) -> str:
    return part["text"] if part["type"] == "text" else ""


def _empty_places(messages: Messages) -> int:
    parts = (part for message in messages for part in parts_of(message) or ())
    return sum(part["type"] in IMAGE_TYPES and not images.is_held_by(part) for part in parts)


def in_parts(message: Message) -> Message:
    """With a text as its content's one part."""
    if isinstance(message["content"], str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _with_markers_as_parts(message: Message) -> Message:
    parts = parts_of(in_parts(message)) or []
    if not any(images.MARKER in _text_of(part) for part in parts):
        return message
    content = []
    for part in parts:
        if images.MARKER not in _text_of(part):
            content.append(part)
            continue
        for at, text in enumerate(part["text"].split(images.MARKER)):
            if at:
                content.append({"type": IMAGE})
            if text:
                content.append({**part, "text": text})
    return {**message, "content": content}


def _with_opening_images(messages: Messages, count: int, where: str) -> Messages:
    for at, message in enumerate(messages):
        if message["role"] == "user":
            content = [*({"type": IMAGE} for _ in range(count)), *in_parts(message)["content"]]
            return [*messages[:at], {**message, "content": content}, *messages[at + 1 :]]
    raise InputError(f"{where}: its images have no place, as there is no {images.MARKER} and no message of the user")
