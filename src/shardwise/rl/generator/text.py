"""A reply's tokens as text: where it stops, and what a reward function sees of it."""

from collections.abc import Sequence
from typing import Any

from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.requests import StopReason

_TOKENS_OF_CONTEXT = 4  # how a token decodes can depend on those before it


def completion(tokenizer: Any, tokens: Ids, stop_reason: StopReason, stops: Sequence[str]) -> str:
    """The text with no special tokens, and nothing from a stop string on."""
    if stop_reason == "eos":
        tokens = tokens[:-1]
    text: str = tokenizer.decode(tokens.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def tokens_a_stop_spans(stops: Sequence[str]) -> int:
    """The most tokens before its last one that decide whether a stop string is there."""
    return max(len(stop.encode()) for stop in stops) + _TOKENS_OF_CONTEXT - 1


def first_stop(tokenizer: Any, tokens: list[int], start: int, stops: Sequence[str]) -> int | None:
    """The least length over `start` at which the tokens have a stop string, if there is one."""
    if not stops:
        return None
    context = tokens_a_stop_spans(stops)

    def ends_between(first: int, end: int) -> bool:
        tail = tokenizer.decode(tokens[max(0, first - context) : end], clean_up_tokenization_spaces=False)
        return any(stop in tail for stop in stops)

    if not ends_between(start, len(tokens)):
        return None
    return next((length for length in range(start + 1, len(tokens) + 1) if ends_between(length - 1, length)), None)
