"""What the report keeps of samples: a step's best and worst, and a few of a validation, short enough for a page."""

import json
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from shardwise.journal.folder import Line

Decode = Callable[[Any], str]  # token ids to text

_LONGEST_TEXT = 2000
_TEXT_AN_EPISODE = 6000  # shared among its messages, and again among its branches
_MOST_MESSAGES, _MOST_CALLS, _MOST_BRANCHES = 24, 8, 12
_MOST_PAIRS, _MOST_PARTS, _LONGEST_PART = 8, 12, 200
_LEFT_OUT = "[… see samples/ …]"


def highlights(samples: Iterable[Line], decode: Decode | None = None) -> Line:
    """A step's best and worst sample, in one pass. With `decode`, the branches of a fork have their text."""
    best = worst = None
    for sample in samples:
        if best is None or sample["reward"] > best["reward"]:
            best = sample
        if worst is None or sample["reward"] <= worst["reward"]:
            worst = sample
    if best is None or worst is None:
        return {}
    return {"best": _excerpt(best, decode), "worst": _excerpt(worst, decode)}


def before_and_after(first: list[Line], last: list[Line]) -> list[tuple[Line, Line]]:
    """From two validations' samples, the first of each of a few prompts that both have."""
    before, after = ({(each.get("group"), each["prompt"]): each for each in reversed(lines)} for lines in (first, last))
    both = [key for key in reversed(before) if key in after][:_MOST_PAIRS]
    return [(_excerpt(before[key], None), _excerpt(after[key], None)) for key in both]


def _excerpt(sample: Line, decode: Decode | None) -> Line:
    """A single reply is shown beside its prompt, and anything more as a conversation."""
    excerpt = {"reward": sample["reward"], "stop_reason": sample["stop_reason"]}
    if sample.get("answer") is not None:
        excerpt["answer"] = _shortened(str(sample["answer"]), _LONGEST_TEXT)
    if parts := sample.get("parts"):
        excerpt["parts"] = {str(name): _part(value) for name, value in islice(parts.items(), _MOST_PARTS)}
    spans, messages = sample.get("spans") or [], sample.get("messages") or []
    turns = len({span["turn"] for span in spans if span["logprobs"] is not None})
    if turns <= 1 and not any(message.get("tool_calls") for message in messages):
        return excerpt | {key: _shortened(sample[key] or "", _LONGEST_TEXT) for key in ("prompt", "completion")}
    branches = _branches(spans)
    excerpt |= {"turns": turns, "forks": len(branches) - 1, "messages": _conversation(messages)}
    if len(branches) > 1:
        shown = branches[:_MOST_BRANCHES]
        excerpt["branches"] = [_branch(spans, each, decode, _TEXT_AN_EPISODE // len(shown)) for each in shown]
    return excerpt


def _part(value: object) -> str:
    """Of a reward: a number, or a note."""
    return f"{value:.3g}" if isinstance(value, float) else _shortened(str(value), _LONGEST_PART)


def _conversation(messages: list[Line]) -> list[Line]:
    """The first and last messages, as plain text."""
    if len(messages) > _MOST_MESSAGES:
        half = _MOST_MESSAGES // 2
        gap = {"role": "…", "content": f"[{len(messages) - 2 * half} more messages are in samples/]"}
        messages = [*messages[:half], gap, *messages[-half:]]
    return [_message(message, min(_LONGEST_TEXT, _TEXT_AN_EPISODE // len(messages))) for message in messages]


def _message(message: Line, room: int) -> Line:
    shown: Line = {"role": _shortened(str(message.get("role")), room)}
    parts = {"name": message.get("name"), "reasoning": message.get("reasoning_content"), "text": message.get("content")}
    for key, content in parts.items():
        if content:
            shown[key] = _shortened(_as_text(content), room)
    if calls := message.get("tool_calls"):
        kept = calls[:_MOST_CALLS]
        shown["calls"] = [_shortened(_call_as_text(call), room // len(kept)) for call in kept]
        if len(calls) > len(kept):
            shown["calls"].append(f"[{len(calls) - len(kept)} more calls are in samples/]")
    return shown


def _as_text(content: Any) -> str:
    """Of a message's parts, one that is not text is only named."""
    if isinstance(content, list):
        return "".join(map(_as_text, content))
    if isinstance(content, dict) and "type" in content:
        return str(content.get("text", f"[{content['type']}]"))
    return str(content)


def _call_as_text(call: Line) -> str:
    function = call.get("function", call)
    arguments = function.get("arguments", "")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return f"{function.get('name')}({arguments})"


def _branches(spans: list[Line]) -> list[list[int]]:
    """For each leaf, the indices of the spans on its path that no earlier leaf's has."""
    parents = {span["parent"] for span in spans}
    taken: set[int] = set()
    branches = []
    for leaf in range(len(spans)):
        if leaf in parents:
            continue
        own, index = [], leaf
        while index is not None and index not in taken:
            own.append(index)
            index = spans[index]["parent"]
        taken.update(own)
        branches.append(own[::-1])
    return branches


def _branch(spans: list[Line], indices: list[int], decode: Decode | None, room: int) -> Line:
    """Where a branch leaves the others, and its last spans."""
    parent, shown = spans[indices[0]]["parent"], [spans[index] for index in indices[-_MOST_MESSAGES:]]
    pieces = []
    for span in shown:
        piece = {"turn": span["turn"], "sampled": span["logprobs"] is not None, "tokens": len(span["tokens"])}
        if decode:
            piece["text"] = _shortened(decode(span["tokens"]), room // len(shown))
        pieces.append(piece)
    after = None
    if parent is not None:
        after = {"turn": spans[parent]["turn"], "sampled": spans[parent]["logprobs"] is not None}
    return {"after": after, "left_out": len(indices) - len(shown), "spans": pieces}


def _shortened(text: str, room: int) -> str:
    if len(text) <= room + len(_LEFT_OUT):
        return text
    half = max(room // 2, 1)
    return f"{text[:half]}\n{_LEFT_OUT}\n{text[-half:]}"
