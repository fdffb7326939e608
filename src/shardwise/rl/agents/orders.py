"""What the pool and an event loop that runs episodes tell each other. A number names one try of an episode."""

from typing import Any

import msgspec

from shardwise.rl.agents.settings import AgentSettings
from shardwise.rl.data import images, values
from shardwise.rl.data.examples import Example
from shardwise.rl.data.settings import DataSettings
from shardwise.rl.records.requests import Request, Response, Sampling
from shardwise.rl.records.trajectory import Trajectory


class Rules(msgspec.Struct, frozen=True):
    """What holds for all episodes of a run."""

    agent: AgentSettings
    data: DataSettings
    room: int  # most tokens in a prompt and its reply together
    model_name: str
    model_folder: str
    image_options: dict[str, Any] = {}


class AgentFacts(msgspec.Struct, frozen=True):
    """What is known of an agent before any episode."""

    schemas: list[dict[str, Any]] = []  # of the tools that every row's prompt offers
    gives_rewards: bool = False  # always, so that the config's reward is never called


class PackedExample(msgspec.Struct, frozen=True):
    """Each episode unpacks a copy of its own."""

    where: str
    fields: str
    images: tuple[bytes, ...]

    @staticmethod
    def of(example: Example) -> "PackedExample":
        fields = {
            "row": example.for_reward(),
            "prompt": example.prompt,
            "in_parts": example.in_parts,
            "variables": dict(example.variables),
            "source_key": example.source_key,
            "system": example.system,
        }
        pictures = tuple(images.read(each, example.where) for each in example.images)
        return PackedExample(example.where, values.encode(fields), pictures)

    def unpack(self) -> Example:
        """Its `row` is what a reward gets."""
        return Example(self.where, answer=None, images=self.images, **values.decode(self.fields))


class Begin(msgspec.Struct, frozen=True, tag="Begin"):
    episode: int
    example: PackedExample
    seed: int
    sampling: Sampling


class Deliver(msgspec.Struct, frozen=True, tag="Deliver"):
    episode: int
    turn: int
    response: Response


class Abandon(msgspec.Struct, frozen=True, tag="Abandon"):
    """The episode is cancelled. It has `Ended` once its code has let go."""

    episode: int


class Asked(msgspec.Struct, frozen=True, tag="Asked"):
    episode: int
    turn: int
    request: Request


class Withdrawn(msgspec.Struct, frozen=True, tag="Withdrawn"):
    """Nothing waits for that reply any more."""

    episode: int
    turn: int


class Ended(msgspec.Struct, frozen=True, tag="Ended"):
    episode: int
    trajectory: Trajectory | None
    failure: str = ""


Order = Begin | Deliver | Abandon
News = Asked | Withdrawn | Ended
