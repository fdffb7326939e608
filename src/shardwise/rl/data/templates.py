"""Give a conversation to a chat template in a form that it shows, and find what it leaves out.

Some templates take only text as a message's content, and some only parts. Given the other, they print Python's
notation or nothing, and raise no error. So each shape of conversation is tried once, with marks in place of its texts.
"""

import logging
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from shardwise.errors import InputError
from shardwise.rl.data import conversations
from shardwise.rl.data.conversations import IMAGE, ROLES, Message, Messages

_PYTHON_NOTATION = re.compile(r"'text': 'zq\d|\{'type': 'image'\}")  # of a part with a mark, or of an image
_MOST_SHAPES = 4096  # that are remembered; an agent's conversations may have any number

Form = Callable[[Messages], Messages]

log = logging.getLogger(__name__)


class _Mark(NamedTuple):
    text: str
    role: str
    part: str  # the type of the part that it stands in


class Template:
    """A tokenizer's chat template, or else `source`. `name` is for messages."""

    def __init__(self, tokenizer: Any, source: str | None, name: str) -> None:
        self._tokenizer, self._source, self._name = tokenizer, source, name
        self._forms: dict[Hashable, Form] = {}
        self._said: set[str] = set()

    def text(self, messages: Messages, options: Mapping[str, Any], where: str) -> str:
        return str(self._apply(messages, options, where, tokenize=False))

    def sanitised_tokens(self, messages: Messages, options: Mapping[str, Any], where: str) -> list[int]:
        """Control tokens that the messages spell out are encoded as text."""
        return list(self._apply(messages, options, where, return_dict=False, sanitize_control_tokens=True))

    def warn_once(self, where: str, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s, and perhaps later rows: %s", where, text)

    def _apply(self, messages: Messages, options: Mapping[str, Any], where: str, **arguments: object) -> Any:
        key = (shape(messages), tuple((name, bool(value)) for name, value in options.items()))
        form = self._forms.get(key)
        if form is None:
            if len(self._forms) >= _MOST_SHAPES:
                self._forms.clear()
            form = self._forms[key] = self._choose_form(messages, options, where)
        try:
            return self._call(form(messages), options, **arguments)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{where}: the chat template ({self._name}) failed: {error}") from None

    def _call(self, messages: Messages, options: Mapping[str, Any], **arguments: object) -> Any:
        return self._tokenizer.apply_chat_template(messages, chat_template=self._source, **options, **arguments)

    def _trial(self, messages: Messages, options: Mapping[str, Any]) -> str | None:
        try:
            return str(self._call(messages, options, tokenize=False)).lower()  # a template may change a mark's case
        except Exception:
            return None

    def _choose_form(self, messages: Messages, options: Mapping[str, Any], where: str) -> Form:
        """The form that shows the most, and among equals the row's own."""
        marked, marks = _with_marks(messages)
        trials = {form: text for form in _FORMS if (text := self._trial(form(marked), options)) is not None}
        if not trials:
            return _as_written  # the row itself then gives the error

        def faults(form: Form) -> int:
            return sum(mark.text not in trials[form] for mark in marks) + len(_PYTHON_NOTATION.findall(trials[form]))

        form = min(trials, key=faults)
        if _PYTHON_NOTATION.search(trials[form]):
            raise InputError(
                f"{where}: the chat template ({self._name}) takes only text, and a message has other parts"
            )
        self._report_marks([mark for mark in marks if mark.text not in trials[form]], where)
        self._report_extras(form(marked), options, trials[form], where)
        return form

    def _report_marks(self, left_out: list[_Mark], where: str) -> None:
        for mark in left_out:
            if mark.role not in ROLES:
                raise InputError(f"{where}: the chat template leaves out the role {mark.role!r}")
            if mark.part == "text":
                self.warn_once(where, f"the chat template leaves out a message of the role {mark.role!r}")
            elif mark.part in ("thinking", "reasoning"):  # of earlier turns, on purpose
                self.warn_once(where, f"the chat template leaves out a part of the type {mark.part!r}")
            else:
                raise InputError(f"{where}: the chat template leaves out a part of the type {mark.part!r}")

    def _report_extras(self, messages: Messages, options: Mapping[str, Any], text: str, where: str) -> None:
        for at, message in enumerate(messages):
            parts = conversations.parts_of(message) or []
            if len(others := [part for part in parts if part["type"] != IMAGE]) < len(parts):
                without = [*messages[:at], {**message, "content": others}, *messages[at + 1 :]]
                if self._trial(without, options) == text:
                    raise InputError(f"{where}: the chat template leaves out an image of the role {message['role']!r}")
        for name in ("tools", "documents"):
            if options.get(name) and self._trial(messages, {**options, name: None}) == text:
                self.warn_once(where, f"the chat template leaves out the {name}")
        if any(message.get("tool_calls") for message in messages):
            bare = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
            if self._trial(bare, options) == text:
                self.warn_once(where, "the chat template leaves out the tool_calls")


def shape(messages: Messages) -> Hashable:
    """All that a template is likely to branch on."""
    shapes: list[object] = []
    for message in messages:
        parts = conversations.parts_of(message)
        content = type(message["content"]) if parts is None else tuple(part["type"] for part in parts)
        shapes.append((message["role"], content, *message))
    return tuple(shapes)


def _with_marks(messages: Messages) -> tuple[Messages, list[_Mark]]:
    marks: list[_Mark] = []

    def mark(message: Message, part: str) -> str:
        marks.append(_Mark(f"zq{len(marks)}qz", message["role"], part))
        return marks[-1].text

    def marked_part(message: Message, part: dict[str, Any]) -> dict[str, Any]:
        field = "text" if "text" in part else part["type"]
        if part["type"] == IMAGE or not isinstance(part.get(field), str):
            return part
        return {**part, field: mark(message, part["type"])}

    marked = []
    for message in messages:
        if isinstance(message["content"], str):
            message = {**message, "content": mark(message, "text")}
        elif (parts := conversations.parts_of(message)) is not None:
            message = {**message, "content": [marked_part(message, part) for part in parts]}
        marked.append(message)
    return marked, marks


def _as_written(messages: Messages) -> Messages:
    return messages


def _as_texts(messages: Messages) -> Messages:
    """Only a message that has nothing but text is joined."""
    result = []
    for message in messages:
        if message["content"] is None:
            message = {**message, "content": ""}
        elif all(part["type"] == "text" for part in conversations.parts_of(message) or ()):
            (message,) = conversations.flattened([message])
        result.append(message)
    return result


def _as_parts(messages: Messages) -> Messages:
    return [{**each, "content": []} if each["content"] is None else conversations.in_parts(each) for each in messages]


def _turns_as_parts(messages: Messages) -> Messages:
    """Some templates want parts from the user and the assistant, and text from the system and from tools."""
    pairs = zip(_as_parts(messages), _as_texts(messages), strict=True)
    return [parts if parts["role"] in ("user", "assistant") else text for parts, text in pairs]


_FORMS: tuple[Form, ...] = (_as_written, _as_texts, _as_parts, _turns_as_parts)
