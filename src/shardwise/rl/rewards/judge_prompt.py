"""What a judge is asked about a sample."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jinja2
from jinja2 import meta, sandbox

from shardwise.base.text import encodable, read_text
from shardwise.errors import InputError, listed
from shardwise.rl.data import conversations
from shardwise.rl.data.conversations import Messages
from shardwise.rl.data.examples import Example

_MOST_BYTES = 1 << 20
_ALWAYS_TRIED = 1024  # rows; after these, only one with other columns is
_DEFAULT = """\
Rate how well the assistant's last reply in this conversation does what was asked.

{% for message in messages -%}
<{{ message.role }}>
{{ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments }}){% endfor %}
</{{ message.role }}>
{% endfor %}
{%- if row.answer is defined and row.answer is not none %}
The right answer is: {{ row.answer }}
{% endif %}
Give your reasons briefly. End with one number from 0, for the worst, to 1, for the best, and write nothing after it."""

log = logging.getLogger(__name__)


class _Missing(jinja2.StrictUndefined):
    """A column that the row lacks. A prompt may ask for it with `if`, but cannot print it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class JudgePrompt:
    def __init__(self, path: str | None) -> None:
        self._name = f"judge.prompt ({path})" if path else "the judge's prompt"
        source = read_text(Path(path), _MOST_BYTES) if path else _DEFAULT
        environment = sandbox.ImmutableSandboxedEnvironment(
            undefined=_Missing, finalize=lambda value: "" if value is None else value
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"judge.prompt: {path}, line {error.lineno}: {error.message}") from None
        used = meta.find_undeclared_variables(environment.parse(source))
        if not used & {"completion", "messages"}:
            raise InputError(f"judge.prompt: {path} never shows the sample; write {{{{ completion }}}} in it")

    def text(self, example: Example, completion: str, messages: Messages) -> str:
        try:
            text = self._template.render(
                completion=completion, row=example.for_reward(), messages=conversations.flattened(messages)
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{self._name} failed on {example.where}: {error}{self._hint(error, example)}") from None
        return encodable(text)

    def check(self, examples: Sequence[Example]) -> None:
        """Raise if it cannot be filled in for one of these rows."""
        seen: set[frozenset[str]] = set()
        for at, example in enumerate(examples):
            columns = frozenset(example.row)
            if at < _ALWAYS_TRIED or columns not in seen:
                seen.add(columns)
                self.text(example, "A reply.", [*example.messages, {"role": "assistant", "content": "A reply."}])
        if with_images := next((each for each in examples if each.images), None):
            log.warning("%s has images, which the judge is not shown", with_images.where)

    def _hint(self, error: Exception, example: Example) -> str:
        if not isinstance(error, jinja2.UndefinedError):
            return ""
        return f". It sees completion, messages and row, which has {listed(sorted(example.for_reward()), 20):.500}"
