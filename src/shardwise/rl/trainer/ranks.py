"""The trainer as the driver sees it: all its ranks, behind one object."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Concatenate

import numpy as np
from msgspec.structs import replace

from shardwise.base.plugins import passed_from_python
from shardwise.errors import InputError, RunError
from shardwise.rl.algorithms.objective import is_built_in
from shardwise.rl.records.arrays import Ids, Reals
from shardwise.rl.records.datum import Datum
from shardwise.rl.trainer import roles
from shardwise.rl.trainer.entries import DatumChecker, Picture
from shardwise.rl.trainer.messages import TOKEN_TYPES, DeviceFacts, Duty, PassResult, StepResult, TrainerSetup
from shardwise.rl.trainer.passes import Pass
from shardwise.rl.trainer.roles import CRITIC, POLICY, REFERENCE, TEACHER
from shardwise.rl.trainer.worker import Part, TrainerWorker
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.remote import Arguments, Pending, Remote, Result, Spec
from shardwise.rl.workers.workers import Workers
from shardwise.weights import device
from shardwise.weights.checkpoint import adapter, values
from shardwise.weights.sync.staging import Slots

# Whoever offloads to disk is short of host memory, and glibc would keep much of what is saved as free heap.
_RETURN_FREED_MEMORY = {device.MMAP_THRESHOLD_VARIABLE: str(256 << 10)}
_CALLS_AHEAD = 2  # of the one that a rank works on, so that it never waits for the driver
_IMAGES_AT_ONCE = 64
_IMAGES_REMEMBERED = 1 << 16


class Trainer:
    def __init__(self, workers: Workers, setup: TrainerSetup, placement: Placement, *, beside_generator: bool) -> None:
        """`beside_generator` says that both work at the same time, and so share the host's cores."""
        self._workers, self._setup, offload = workers, setup, setup.trainer.offload
        self.mode = setup.sync.mode  # of the next publisher, as are the slots
        self.slots: Slots = "host"
        self._duties: dict[str, list[Duty]] = {}  # for each model that has been started, by rank
        self._image_tokens: dict[str, dict[str, int]] = defaultdict(dict)  # by model, and by key
        self._passing = threading.Lock()  # a rank has one pass at a time, and another thread may ask for rewards
        self._sending = threading.Lock()  # so that all ranks get the calls of two threads in one order
        self._address: str | None = None
        self._ranks: list[Remote[TrainerWorker]] = []
        tiers = offload.optimizer, offload.params, offload.reference, offload.teacher, offload.reward_model
        environment = dict(_RETURN_FREED_MEMORY) if "disk" in tiers else placement.environment
        if setup.trainer.backend == "megatron" and setup.trainer.tp > 1:  # or its collectives do not overlap
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        for rank, seat in enumerate(placement.trainer):
            sharing = placement.sharing(seat.host, placement.trainer, at_once=beside_generator)
            own = dict(environment)
            if placement.trainer.count(seat) > 1:
                # NCCL refuses two ranks on one GPU, unless their hosts seem to differ.
                own["NCCL_HOSTID"] = f"shardwise-rank-{rank}"
            spec = Spec(f"trainer rank {rank}", None, own, seat.host, sharing, vital=True)
            self._ranks.append(workers.start(spec, TrainerWorker, replace(setup, rank=rank, device=seat.devices[0])))
        self._started = [rank.started for rank in self._ranks]

    def device_facts(self) -> list[DeviceFacts]:
        """Of each rank, as it found its device when it started."""
        self._workers.collect(self._started)
        return self._on_all(TrainerWorker.device_facts)

    def build(self, *, policy: bool = True) -> None:
        """Without `policy`, the ranks can only run the models that are loaded from files."""
        self._workers.collect(self._started)
        (address,) = self._workers.collect([self._ranks[0].call(TrainerWorker.store_address)])
        self._on_all(TrainerWorker.build, address, policy)

    @property
    def has_critic(self) -> bool:
        """Whether one has been loaded or restored."""
        return CRITIC in self._duties

    def load(self) -> None:
        self._on_all(TrainerWorker.load)
        self._start()

    def load_critic(self) -> None:
        """From its model's files, unless there is one. Its first use does this too."""
        self._duties_for(CRITIC)

    def forget_critic(self) -> None:
        """For one that was restored from a checkpoint that is not to be used after all."""
        self._duties.pop(CRITIC, None)
        self._on_all(TrainerWorker.forget_critic)

    def restore(self, path: str, model: str = POLICY) -> dict[str, Any]:
        """Fill a trained model and its optimizer from a checkpoint, and return its `extra`.

        After a `DamagedCheckpointError`, another may be tried.
        """
        extra: dict[str, Any] = values.decode(self._on_all(TrainerWorker.restore, model, path)[0])
        self._start()
        self._duties_for(model)
        return extra

    def save(
        self, path: str, extra: Mapping[str, Any], *, background: bool, critic: tuple[str, Any] | None = None
    ) -> None:
        """Save the policy and its optimizer. A gradient that has not been applied is kept, but not saved.

        `critic` is a path and an `extra` for the critic's checkpoint, which is durable before the policy's appears.
        """
        if self._setup.lora.rank and adapter.EXTRA_KEY in extra:
            raise InputError(f"extra: the key {adapter.EXTRA_KEY!r} is taken, by the description of the adapters")
        checkpoints = [(CRITIC, *critic)] if critic else []
        checkpoints.append((POLICY, path, extra))
        encoded = [(model, where, values.encode(dict(plain), "extra")) for model, where, plain in checkpoints]
        self._on_all(TrainerWorker.save, encoded, background)

    def finish_saving(self) -> None:
        self._on_all(TrainerWorker.finish_saving)

    @property
    def address(self) -> str:
        """Of its publisher, which is made when it is first needed."""
        if self._address is None:
            first, *others = self._ranks
            options = self.mode, self.slots
            (address,) = self._workers.collect([first.call(TrainerWorker.publish, None, *options)])
            self._workers.collect([rank.call(TrainerWorker.publish, address, *options) for rank in others])
            self._address = str(address)
        return self._address

    def unpublish(self) -> None:
        self._address = None
        self._on_all(TrainerWorker.unpublish)

    def push(self, version: int) -> int:
        """Returns by how much a rank's memory rose."""
        assert self.address
        return int(max(self._on_all(TrainerWorker.push, version)))

    def forward(self, data: Sequence[Datum], model: str = POLICY) -> list[Reals]:
        """For each datum, the log-probability of each token with a weight, and 0 for the others.

        A critic gives the value before such a token instead, and a reward model its logit for the whole datum.
        """
        return self._forward(data, roles.resolve(self._setup, model))

    def classify(self, sequences: Sequence[Ids], folder: str, token_types: Sequence[Ids] = ()) -> list[float]:
        """The logit that the one-label classifier in `folder` gives each. They are in its own tokenizer's ids.

        `token_types` are for an encoder that tells the two texts of a pair apart by them.
        """
        data = [Datum(tokens, np.arange(len(tokens)) == len(tokens) - 1) for tokens in sequences]
        for datum, types in zip(data, token_types, strict=False):
            datum[TOKEN_TYPES] = types
        return [float(logits[-1]) for logits in self._forward(data, roles.classifier_name(folder))]

    def forward_backward(
        self, data: Sequence[Datum], loss: str = "ppo", model: str = POLICY, *, logprobs: bool = False
    ) -> PassResult:
        """Add the gradient of the sum of each token's weight times its loss. It accumulates until `optim_step`.

        With `logprobs`, the result also has the log-probabilities that the loss was given.
        """
        roles.check_trained(self._setup, model, loss)
        if not is_built_in(loss) and loss not in passed_from_python:
            file, _, function = loss.rpartition(":")
            loss = f"{Path(file).expanduser().absolute()}:{function}"  # the ranks have a directory of their own
        return self._run_pass(data, model, loss, logprobs=logprobs).result()

    def optim_step(self, lr: float, model: str = POLICY) -> StepResult:
        """Clip and apply the gradient, unless it is not finite, and clear it."""
        roles.check_trained(self._setup, model)
        if not (isinstance(lr, Real) and math.isfinite(lr) and float(lr) >= 0):
            raise InputError(f"lr must be a finite number from 0, not {lr!r}")
        self._duties_for(model)
        norm = self._on_all(TrainerWorker.optim_step, model, float(lr))[0]
        return StepResult(norm, skipped=not math.isfinite(norm))

    def park(self, part: Part, *, policy: bool = True) -> None:
        """Take that part of every model off the device; without `policy`, of every other model."""
        self._on_all(TrainerWorker.park, part, policy)

    def unpark(self, part: Part) -> None:
        self._on_all(TrainerWorker.unpark, part)

    def sketch_gradient(self) -> list[float]:
        """Clear the gradient, and give a few numbers of it that no layout changes."""
        return self._on_all(TrainerWorker.sketch_gradient)[0]

    def compute_dtype(self) -> str:
        return str(self._on_all(TrainerWorker.compute_dtype)[0])

    def sketch_weights(self) -> list[float]:
        return list(self._on_all(TrainerWorker.sketch_weights)[0])

    def snapshot_memory(self) -> list[str]:
        return self._workers.snapshot_memory(self._ranks)

    def _start(self) -> None:
        """Make ready the models that the config needs, now that the policy has its weights."""
        self._duties_for(POLICY)
        if self._setup.algorithm.needs_reference:
            self._duties_for(REFERENCE)
        if self._setup.teacher:
            self._duties_for(TEACHER)

    def _duties_for(self, model: str) -> list[Duty]:
        """Each rank's, for a model that is loaded and started when it is first needed."""
        if model not in self._duties:
            self._duties[model] = self._on_all(TrainerWorker.start, model)
        return self._duties[model]

    def _forward(self, data: Sequence[Datum], model: str) -> list[Reals]:
        found = self._run_pass(data, model, None, logprobs=True).logprobs
        assert found is not None
        return found

    def _run_pass(self, data: Sequence[Datum], model: str, loss: str | None, *, logprobs: bool) -> Pass:
        assert POLICY in self._duties or model not in (POLICY, REFERENCE), "the trainer has no weights yet"
        with self._passing:
            duties, setup = self._duties_for(model), roles.setup_for(self._setup, model)
            reader = DatumChecker(duties[0].limits, partial(self._count_image_tokens, model))
            work = Pass(data, loss, setup, reader, sum(duty.reports for duty in duties), logprobs=logprobs)
            self._on_all(TrainerWorker.begin_pass, loss)
            self._send_pass(work, model, loss)
            self._end_pass(work, model)
        return work

    def _send_pass(self, work: Pass, model: str, loss: str | None) -> None:
        at_once = self._duties[model][0].rounds_in_a_call
        unanswered: deque[list[Pending[None]]] = deque()
        for start in range(0, work.rounds, at_once):
            rounds = range(start, min(start + at_once, work.rounds))
            unanswered.append(self._send_rounds(work, rounds, model, loss))
            if len(unanswered) > _CALLS_AHEAD:
                self._workers.collect(unanswered.popleft())
        for calls in unanswered:
            self._workers.collect(calls)

    def _send_rounds(self, work: Pass, rounds: range, model: str, loss: str | None) -> list[Pending[None]]:
        calls, ranks_of_share = [], defaultdict(list)
        for rank, duty in zip(self._ranks, self._duties[model], strict=True):
            ranks_of_share[duty.share].append(rank)
        with self._sending:
            for share, ranks in ranks_of_share.items():
                batches = [work.micro_batch(round_, share) for round_ in rounds]
                for rank in ranks:
                    if loss is None:
                        calls.append(rank.call(TrainerWorker.forward, model, batches))
                    else:
                        logprobs = work.logprobs is not None
                        calls.append(rank.call(TrainerWorker.forward_backward, model, batches, loss, logprobs))
        return calls

    def _end_pass(self, work: Pass, model: str) -> None:
        """Gather the ranks' results. If the loss failed on any, what they have of a gradient is worthless."""
        duties = self._duties[model]
        calls = [
            rank.stream(TrainerWorker.end_pass, duty.reports) for rank, duty in zip(self._ranks, duties, strict=True)
        ]
        try:
            for call, result in self._workers.stream(calls):
                work.add(duties[calls.index(call)].share, result)
        except (InputError, RunError) as error:
            if model in roles.TRAINED and any(call.answer and call.answer.failure for call in calls):
                self._on_all(TrainerWorker.drop_gradient, model)
                error.add_note("The gradient accumulated since the last optim_step has been dropped.")
            raise

    def _count_image_tokens(self, model: str, pictures: Mapping[str, Picture]) -> Mapping[str, int]:
        """The ranks have the image processor, and share the work."""
        known = self._image_tokens[model]
        if len(known) > _IMAGES_REMEMBERED:
            known.clear()
        unknown = [key for key in pictures if key not in known]
        for start in range(0, len(unknown), _IMAGES_AT_ONCE):
            keys = unknown[start : start + _IMAGES_AT_ONCE]
            calls = [
                self._ranks[at % len(self._ranks)].call(TrainerWorker.count_image_tokens, model, *pictures[key])
                for at, key in enumerate(keys)
            ]
            known.update(zip(keys, self._workers.collect(calls), strict=True))
        return known

    def _on_all(
        self,
        method: Callable[Concatenate[TrainerWorker, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Result]:
        with self._sending:
            calls = [rank.call(method, *arguments, **keywords) for rank in self._ranks]
        return self._workers.collect(calls)
