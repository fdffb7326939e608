"""What TRL gives a reward function beside the samples and the columns."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from shardwise.base.text import encodable
from shardwise.rl.data.values import structured
from shardwise.rl.records import results
from shardwise.rl.rewards.messages import Completion, Moment, Score


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that tell how far a run is. Importing that class would import torch."""

    global_step: int
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True

    @staticmethod
    def at(moment: Moment) -> "TrainerState":
        epochs = math.ceil(moment.steps / moment.steps_an_epoch)
        return TrainerState(moment.finished, moment.steps, moment.finished / moment.steps_an_epoch, epochs)


def replies_in(completion: Completion, prompt: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What TRL calls a conversation's completion: its messages from the first reply on, with arguments as objects."""
    messages = with_arguments_as_objects(completion.messages or []) if completion.of_agent else []
    in_prompt = sum(message["role"] == "assistant" for message in prompt)
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"][in_prompt:]
    if not replies:
        return [{"role": "assistant", "content": completion.text}]
    return messages[replies[0] :]


def with_arguments_as_objects(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A copy, in the form that TRL and chat templates take. In OpenAI's, a tool call's arguments are text."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            function["arguments"] = structured(function.get("arguments", {}))
    return messages


class Logs:
    """Collects what the functions log while they score one group."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[str]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value := float(value)):
            self._metrics[encodable(str(name))].append(value)

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        self._extras[encodable(str(column))] += map(results.note, values)

    def added_to(self, scores: list[Score]) -> list[Score]:
        logged = {name: fmean(values) for name, values in self._metrics.items()}
        added = []
        for at, score in enumerate(scores):
            extras = {column: values[at] for column, values in self._extras.items() if at < len(values)}
            extras = {column: text for column, text in extras.items() if column not in score.parts}
            added.append(replace(score, notes={**extras, **score.notes}, logged=logged))
        return added
