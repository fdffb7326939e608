"""Find the overlong prompts without tokenising a large file.

A text has no more tokens than bytes. So only a row whose bytes, with its template's and its images'
tokens, might pass the limit needs an exact count.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.data import images
from shardwise.data.examples import Example
from shardwise.data.prompts import Renderer
from shardwise.errors import InputError

_ALWAYS_COUNTED = 1024
_TOKENISED_AT_ONCE = 1024
_SLACK = 8  # tokens, for the seams between a template and a text
_MOST_BYTES_A_TOKEN = 256  # a text beyond that is overlong, and tokenising it could take gigabytes
_WORTH_A_NOTICE = 20_000

log = logging.getLogger(__name__)


class Limit(NamedTuple):
    tokens: int
    reason: str


class Fitted(NamedTuple):
    examples: list[Example]
    longest: int  # no prompt has more tokens
    overlong: int


def fit(examples: list[Example], renderer: Renderer, limit: Limit, overlong: str) -> Fitted:
    """Refuses or drops the overlong ones; or counts them, to be truncated when they are used."""
    frames: dict[object, int] = {}
    lengths, unsure = [], []
    for at, example in enumerate(examples):
        nbytes, frame = _measure(example)
        if frame not in frames:
            frames[frame] = len(renderer.render([_emptied(example)])[0].tokens) + _SLACK
        lengths.append(nbytes + frames[frame])
        if (at < _ALWAYS_COUNTED or lengths[-1] > limit.tokens) and nbytes <= _MOST_BYTES_A_TOKEN * limit.tokens:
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


def _measure(example: Example) -> tuple[int, object]:
    """Its bytes, and all else that its number of tokens depends on."""
    prompt = example.prompt
    try:
        if isinstance(prompt, str):
            nbytes, roles = len(prompt.encode()), None
        else:
            nbytes = sum(len(str(value).encode()) for message in prompt for value in message.values())
            roles = tuple(message["role"] for message in prompt)
    except UnicodeEncodeError:
        raise InputError(f"{example.where}: the prompt has half of a surrogate pair") from None
    return nbytes, (
        roles,
        *(images.read(each, example.where)[1] for each in example.images),
    ) if example.images else roles


def _emptied(example: Example) -> Example:
    if isinstance(example.prompt, str):
        return example._replace(prompt="x")
    return example._replace(prompt=[{**each, "content": f"x{at}x"} for at, each in enumerate(example.prompt)])
