"""What the driver and a trainer rank exchange."""

from typing import NamedTuple

import msgspec
import numpy as np

from shardwise.base.portable import Portable
from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.choices import RoutingShape
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.packing import Indices, Line, Routes
from shardwise.rl.trainer.settings import OptimSettings, TrainerSettings
from shardwise.weights.sync.settings import SyncSettings

TOKEN_TYPES = "token_types"  # the one column that a model itself reads, if it is a classifier


class Companion(msgspec.Struct, frozen=True):
    """A language model beside the policy, on the same ranks."""

    folder: str
    layout: TrainerSettings


class TrainerSetup(msgspec.Struct, frozen=True):
    model: ModelSettings  # its path is a folder
    trainer: TrainerSettings
    optim: OptimSettings
    algorithm: AlgorithmSettings
    lora: LoraSettings
    distribution: Distribution  # that the policy samples from
    offload_folder: str
    budget: int
    seed: int = 0
    rank: int = 0
    device: int = 0
    timeout: float = 60.0
    deterministic: bool = False
    base: str = ""  # the model's hub name or folder, as the config has it
    sync: SyncSettings = SyncSettings()
    routing: RoutingShape | None = None  # of the policy, with `trainer.replay_routing`
    passed_loss: Portable | None = None  # `algorithm.loss`, if it was passed from Python
    teacher: Companion | None = None
    critic: Companion | None = None  # None if it starts from the policy's model, and is laid out as that
    reward_model: str | None = None  # a folder


class DeviceFacts(msgspec.Struct, frozen=True):
    """What a rank knows of its device."""

    kind: str
    name: str
    compute_dtype: str
    free_bytes: int
    reachable: list[int]  # the indices of the devices with which it can share memory


class ModelLimits(msgspec.Struct, frozen=True):
    """What data a model can take."""

    ids: int  # rows of its embedding
    context: int | None
    obstacle: str | None  # why it cannot take packed rows
    placeholders: tuple[int, ...]  # the ids that stand for images; none if it takes none


class Duty(msgspec.Struct, frozen=True):
    """A rank's part in one model's passes. Ranks that compute the same datums together form a share."""

    limits: ModelLimits
    share: int  # from 0
    reports: bool  # whether it is the one rank of its share that answers with the results
    rounds_in_a_call: int = 2  # micro-batches that it is sent at once; a pipeline wants many


class Entry(NamedTuple):
    """A checked datum. It copies none of its arrays, as a step's datums together can be very large."""

    datum: Datum
    length: int
    read: int  # how many tokens the model must read: those before the last trained one. 0 if none is trained
    images: tuple[str, ...]  # the keys of those among these tokens
    places: tuple[tuple[int, int], ...]  # where each image's tokens start and stop
    routes: Routes | None = None  # of the tokens that are read, if the pass replays their routing

    def line(self) -> Line:
        return Line(self.images, self.datum.read("tokens")[: self.read], places=self.places, routes=self.routes)

    def trained(self) -> Indices:
        """The indices of the tokens with a weight."""
        return np.flatnonzero(self.datum.read("weights") != 0)


class MicroBatch(msgspec.Struct, frozen=True, eq=False):
    """The datums of one forward pass. It is empty on a rank that only has to join the others' collectives."""

    entries: list[Entry]
    columns: list[str]  # those that the loss gets
    images: dict[str, bytes]  # by key, so that a group's travel once
    last: bool = True  # of this rank's part of the pass
    pass_has_gradient: bool = True  # false if it is known to be 0, which saves the backward pass
    pass_has_images: bool = False  # in any datum, on any rank, also those that have no weight and are not run


class Sums(NamedTuple):
    """Figures that add up over micro-batches."""

    loss: float = 0.0
    kl: float = 0.0  # weighted, as it is in the loss, but without its coefficient
    clipped: float = 0.0  # tokens
    entropy: float = 0.0
    logprob_gap: float = 0.0


class BatchResult(msgspec.Struct, frozen=True, eq=False):
    """What came of a micro-batch."""

    sums: Sums
    trained: int  # tokens
    computed: int  # tokens, after sharing and with any padding
    logprobs: Reals | None  # of its trained tokens, if they were asked for
    routing: Reals | None = None  # as `Replay.tally` gives it


class PassResult(msgspec.Struct, frozen=True, eq=False):
    """What `forward_backward` gives."""

    loss: float  # the sum of each token's weight times its loss
    metrics: dict[str, float]
    sums: Sums  # for a caller that averages over several passes
    logprobs: list[Reals] | None = None  # as `forward` gives them, if they were asked for


class StepResult(msgspec.Struct, frozen=True):
    """What `optim_step` gives."""

    grad_norm: float  # before clipping
    skipped: bool  # because the gradient was not finite
