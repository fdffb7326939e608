"""Find the prompts that are overlong or cannot be rendered, without tokenising a large file.

A text has no more tokens than bytes. So only a row whose bytes, with its template's and its images'
tokens, might pass the limit needs an exact count.
"""

import logging
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardwise.errors import InputError
from shardwise.rl.data import conversations, images, templates
from shardwise.rl.data.examples import Example
from shardwise.rl.data.prompts import Renderer

_ALWAYS_COUNTED = 1024
_ALWAYS_RENDERED = 50_000  # beyond these, a lone question is taken to render as the others did
_TOKENISED_AT_ONCE = 1024
_SLACK = 8  # tokens, for the seams between a template and a text
_MOST_BYTES_A_TOKEN = 256  # a text beyond that is overlong, and tokenising it could take gigabytes
_WORTH_A_NOTICE = 20_000
_STAND_IN = "x{}x"

log = logging.getLogger(__name__)


class Limit(NamedTuple):
    tokens: int
    reason: str


class Fitted(NamedTuple):
    examples: list[Example]
    longest: int  # no prompt has more tokens
    overlong: int


class _Frame(NamedTuple):
    """What a template adds to the texts of a conversation."""

    tokens: int
    repeats: int  # the most times that it shows one text


def fit(examples: list[Example], renderer: Renderer, limit: Limit, overlong: str) -> Fitted:
    """Refuses or drops the overlong ones; or counts them, to be truncated when they are used."""
    frames: dict[Hashable, _Frame] = {}
    lengths, unsure = [], []
    for at, example in enumerate(examples):
        nbytes, frame = _measure(example)
        if nbytes > _MOST_BYTES_A_TOKEN * limit.tokens:
            if overlong.startswith("truncate"):  # it will be used
                renderer.text(example)
            lengths.append(nbytes)
            continue
        if at < _ALWAYS_RENDERED or len(example.messages) > 2 or renderer.spells_a_placeholder(example):
            renderer.check(example)
        if frame not in frames:
            frames[frame] = _frame(example, renderer)
        lengths.append(nbytes * frames[frame].repeats + frames[frame].tokens)
        if at < _ALWAYS_COUNTED or lengths[-1] > limit.tokens:
            unsure.append(at)
    if len(unsure) > _WORTH_A_NOTICE:
        log.info("counting the tokens of %d prompts that might be longer than %d", len(unsure), limit.tokens)
    for start in range(0, len(unsure), _TOKENISED_AT_ONCE):
        chosen = unsure[start : start + _TOKENISED_AT_ONCE]
        for at, length in zip(chosen, _count([examples[at] for at in chosen], renderer), strict=True):
            lengths[at] = length

    long = [at for at, length in enumerate(lengths) if length > limit.tokens]
    if refused := [at for at in long if overlong == "refuse" or (overlong != "drop" and examples[at].images)]:
        first = examples[refused[0]]
        count = f"{lengths[refused[0]]} tokens" if refused[0] in unsure else f"{_measure(first)[0]} bytes"
        remedy = "drop such rows, as images cannot be truncated" if first.images else "drop or truncate such rows"
        raise InputError(
            f"{first.where}: a prompt of {count} is longer than the {limit.tokens} tokens that {limit.reason} allows "
            f"({len(refused)} in all); data.overlong can {remedy}"
        )
    if long:
        done = "dropped" if overlong == "drop" else "truncated"
        summary = f"{len(long)} of {len(examples)} prompts are longer than {limit.tokens} tokens"
        if len(long) == len(examples) and overlong == "drop":
            raise InputError(f"{examples[0].where}: {summary}, which {limit.reason} allows")
        log.warning("%s and are %s, the first at %s", summary, done, examples[long[0]].where)
    if overlong == "drop" and long:
        examples = [example for example, length in zip(examples, lengths, strict=True) if length <= limit.tokens]
    return Fitted(examples, min(max(lengths), limit.tokens), len(long))


def _count(examples: Sequence[Example], renderer: Renderer) -> list[int]:
    """One at a time where there are images, so that they are not all in memory."""
    if any(example.images for example in examples):
        return [len(renderer.render([example])[0].tokens) for example in examples]
    return [len(prompt.tokens) for prompt in renderer.render(examples)]


def _measure(example: Example) -> tuple[int, Hashable]:
    """The bytes of its texts, and all else that its number of tokens depends on."""
    if isinstance(example.prompt, str) and not example.images and not example.variables:
        return len(example.prompt.encode()), None
    nbytes, rest = 0, []
    for message in example.messages:
        nbytes += len(str(message["content"]).encode())
        rest += [value for key, value in message.items() if key not in ("role", "content")]
    extras = hash(repr([rest, example.variables]))  # a template may spell these at any length
    sizes = tuple(images.check(each, example.where) for each in example.images)
    return nbytes, (type(example.prompt), templates.shape(example.messages), extras, sizes)


def _frame(example: Example, renderer: Renderer) -> _Frame:
    stand_ins = [_STAND_IN.format(at) for at in range(len(example.messages))]
    emptied = []
    for message, stand_in in zip(example.messages, stand_ins, strict=True):
        if isinstance(message["content"], str):
            message = {**message, "content": stand_in}
        elif (parts := conversations.parts_of(message)) is not None:
            content = [{**part, "text": stand_in} if part["type"] == "text" else part for part in parts]
            message = {**message, "content": content}
        emptied.append(message)
    prompt = stand_ins[0] if isinstance(example.prompt, str) else emptied
    try:
        ((text, tokens, _),) = renderer.render([example._replace(prompt=prompt, in_parts=emptied)])
    except InputError:  # a template may ask something of a text, and then the row itself must be tried
        ((text, tokens, _),) = renderer.render([example])
    return _Frame(len(tokens) + _SLACK, max(1, *map(text.count, stand_ins)))
