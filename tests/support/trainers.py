"""Two ways to a trainer without a run: as one of its ranks, to look inside, or as the driver of real workers."""

import multiprocessing
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from msgspec.structs import replace

from shardwise.config import parsing
from shardwise.rl.algorithms.distribution import Distribution
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.model.files import read_facts
from shardwise.rl.records.requests import Sampling
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.rl.trainer.backend import BatchOutcome, on_the_host
from shardwise.rl.trainer.batching import Plan
from shardwise.rl.trainer.entries import DatumChecker
from shardwise.rl.trainer.fsdp.backend import TrainedBackend
from shardwise.rl.trainer.messages import ModelLimits, StepResult
from shardwise.rl.trainer.passes import Pass
from shardwise.rl.workers.local import ForkedProcess
from shardwise.rl.workers.placement import place
from shardwise.rl.workers.workers import Workers
from shardwise.run.trainer_setup import start_trainer

ANY_MODEL = ModelLimits(ids=2**31 - 1, context=None, obstacle=None, placeholders=())


def entries_of(data):
    return DatumChecker(ANY_MODEL, dict).entries(data, Distribution(1.0, ANY_MODEL.ids, ()))


def micro_batch_of(data):
    """All of the data in one."""
    return Plan(entries_of(data), 1, 1 << 30, packed=True).micro_batch(0, 0, data[0].names[1:])


def _of_all_ranks(own):
    by_rank = [own] * dist.get_world_size()
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, own)
    return by_rank


class OwnRank:
    """The three verbs, for a process that is itself a rank. Every rank makes the same calls."""

    def __init__(self, setup):
        self.setup, self.backend = setup, TrainedBackend(setup)
        self.sharded, self.optimizer = self.backend.sharded, self.backend.optimizer
        self.sharded.load()
        self._duties = _of_all_ranks(self.backend.start())
        self._reader = DatumChecker(self._duties[0].limits, self._count_image_tokens)
        self.reference = self.backend.load_reference() if setup.algorithm.kl_coef else None
        if self.reference:
            self.reference.start()

    def limit_micro_batches(self, tokens):
        self.setup = replace(self.setup, trainer=replace(self.setup.trainer, micro_batch_tokens=tokens))

    def forward(self, data, model="policy"):
        backend = self.backend if model == "policy" else self.reference
        return self._run(data, None, True, lambda batches: list(map(BatchOutcome, backend.forward(batches)))).logprobs

    def forward_backward(self, data, loss="ppo", model="policy", *, logprobs=False):
        objective = Objective(loss, self.setup.algorithm)
        return self._run(data, loss, logprobs, lambda each: self.backend.forward_backward(each, objective)).result()

    def optim_step(self, lr, model="policy"):
        norm = self.backend.optim_step(lr)
        return StepResult(norm, not torch.tensor(norm).isfinite().item())

    def gradient(self):
        """What has accumulated, whole and by name."""
        named = self.sharded.model.named_parameters()
        return {name: each.grad.full_tensor() for name, each in named if each.grad is not None}

    def _run(self, data, loss, logprobs, compute):
        shares = sum(duty.reports for duty in self._duties)
        work = Pass(data, loss, self.setup, self._reader, shares, logprobs=logprobs)
        batches = [work.micro_batch(round_, self._duties[dist.get_rank()].share) for round_ in range(work.rounds)]
        for duty, results in zip(self._duties, _of_all_ranks(on_the_host(compute(batches))), strict=True):
            for result in results if duty.reports else []:
                work.add(duty.share, result)
        return work

    def _count_image_tokens(self, pictures):
        return {key: self.sharded.count_image_tokens(each.file) for key, each in pictures.items()}


class _Forked(ForkedProcess):
    def _serve(self, *arguments):
        torch.set_num_threads(1)  # torch makes its pool again after a fork, and two threads could race to do it
        super()._serve(*arguments)


def config_for(folder, *settings):
    return parsing.build(parsing.read_arguments([f"model.path={folder}", *settings]), needs_data=False)


@contextmanager
def driven(config, launcher=_Forked, accelerators=0):
    """A loaded `Trainer`. Its ranks are forks, so call this in a `Process`."""
    multiprocessing.current_process().daemon = False
    folder = Path(config.model.path)
    facts = read_facts(folder)
    sampling = Sampling(config.rollout.temperature, 1, facts.vocabulary, facts.eos_ids, (), facts.placeholder_ids)
    with TemporaryDirectory() as scratch, closing(Workers(launcher, 120, 120)) as workers:
        config = replace(config, run=replace(config.run, dir=scratch))
        placement = place(config.trainer.ranks, 1, 1, 1, accelerators, False, oversubscribe=True)
        trainer = start_trainer(workers, config, folder, placement, sampling)
        trainer.build()
        trainer.load()
        yield trainer


def without_computing():
    """Ranks that are forked within it answer at once, which leaves the driver's share of the work."""

    def forward_backward(self, micro_batches, loss):
        return [BatchOutcome(each, torch.zeros(5), len(each), len(each)) for each in forward(self, micro_batches)]

    def forward(self, micro_batches):
        return [torch.zeros(sum(len(each.trained()) for each in batch.entries)) for batch in micro_batches]

    return mock.patch.multiple(
        TrainedBackend, forward=forward, forward_backward=forward_backward, optim_step=lambda self, lr: 1.0
    )


def long_groups(prompts, samples, tokens):
    """Random trajectories, an eighth of which is their group's prompt."""
    rng, length = np.random.default_rng(0), tokens - tokens // 8

    def trajectory(prompt):
        reply = Span(0, 0, rng.integers(46, size=length), -rng.random(length))
        return Trajectory([Span(None, 0, prompt), reply], [], 0.0, "eos")

    return [
        [trajectory(prompt) for _ in range(samples)]
        for prompt in rng.integers(46, size=(prompts, tokens // 8), dtype=np.int32)
    ]
