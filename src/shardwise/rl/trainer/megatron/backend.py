"""The policy and its reference on Megatron Core, run by Megatron's own schedules."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from shardwise.errors import InputError, ShardwiseError
from shardwise.rl.algorithms.distribution import MODELS_OWN, Distribution
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.algorithms.settings import SFT
from shardwise.rl.model.build import on_meta
from shardwise.rl.trainer import activations
from shardwise.rl.trainer.backend import BatchOutcome, Holdings, ReadOnly
from shardwise.rl.trainer.megatron import build, sketches
from shardwise.rl.trainer.megatron.architecture import read_architecture
from shardwise.rl.trainer.megatron.layout import RankLayout
from shardwise.rl.trainer.megatron.optimizer import DistributedUpdate
from shardwise.rl.trainer.megatron.stage import ModelStage, PaddedBatch, Scored
from shardwise.rl.trainer.messages import Duty, MicroBatch, ModelLimits, TrainerSetup
from shardwise.weights import device
from shardwise.weights.adapters.megatron import MegatronModel
from shardwise.weights.checkpoint.load import load

_ROUNDS_A_STAGE = 16  # in one call, at whose ends the pipeline runs empty: it idles for under a sixteenth of the time
_PADDED = "trainer.backend=megatron has no other"

_Finish = Callable[[Scored], tuple[Tensor, BatchOutcome]]  # gives what the backward pass starts from

log = logging.getLogger(__name__)


class FrozenStage(ReadOnly):
    """A model that is only read. Stages before the last have no results, and answer with empty lists."""

    def __init__(self, setup: TrainerSetup, layout: RankLayout, counterpart: Any) -> None:
        """`counterpart` is the transformers model, on the meta device."""
        self._setup, self._layout, self._counterpart = setup, layout, counterpart
        self.compute_dtype = device.compute_dtype(setup.model.dtype, device.current())
        self._config = copy.deepcopy(counterpart.config)
        self._config.tie_word_embeddings = layout.architecture.tied  # the files may hold a head of their own
        self._stage = ModelStage(layout, self._config, type(counterpart.model.rotary_emb), self.compute_dtype)
        self._state = MegatronModel(self._wrap(self._stage.model), self._config)
        self._state.divides_copies = True

    def load(self) -> None:
        load(self._state, self._setup.model.path, budget=self._setup.budget)

    def start(self) -> Duty:
        layout, model = self._layout, self._layout.architecture
        tp, pp = layout.trainer.tp, layout.trainer.pp
        reports = layout.stage == pp - 1 and layout.rank % tp == 0
        limits = ModelLimits(model.vocabulary, model.context, _PADDED, placeholders=())
        if pp == 1:
            return Duty(limits, layout.share, reports)
        return Duty(limits, layout.share, reports, rounds_in_a_call=_ROUNDS_A_STAGE * pp)

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        outcomes = self._run(micro_batches, self._setup.distribution, _without_loss, backward=False)
        return [outcome.logprobs for outcome in outcomes if outcome.logprobs is not None]

    def state(self) -> MegatronModel:
        return self._state

    def holdings(self) -> Holdings:
        return Holdings(weights=[each.detach() for each in self._stage.model.parameters()])

    def _wrap(self, model: Any) -> Any:
        """Make the `GPTModel` what this back end needs it to be."""
        return model.requires_grad_(False)

    def _run(
        self, micro_batches: Sequence[MicroBatch], distribution: Distribution, finish: _Finish, *, backward: bool
    ) -> list[BatchOutcome]:
        stage, outcomes = self._stage, list[BatchOutcome]()

        def forward_step(batches: Iterator[PaddedBatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(batches)
            with activations.offloading(self._setup.trainer.offload):
                output = stage.run(batch)
                scored = stage.score(output, batch, distribution) if model.post_process else None
            if scored:
                output, outcome = finish(scored)
                outcomes.append(outcome._replace(computed=batch.computed))
            return output, _as_it_is

        stage.routing.begin_schedule()
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=map(stage.pad, micro_batches),
                model=stage.model.train(backward),  # which decides only whether layers are computed again
                num_microbatches=len(micro_batches),
                seq_length=1,  # the stages tell each other the real sizes
                micro_batch_size=1,
                forward_only=not backward,
            )
        tallies = stage.routing.end_schedule()
        return [outcome._replace(routing=tally) for outcome, tally in zip(outcomes, tallies, strict=False)]


class MegatronPolicy(FrozenStage):
    """A model with its gradient and its optimizer."""

    adapter_facts = None

    def __init__(self, setup: TrainerSetup) -> None:
        counterpart = on_meta(setup.model.path, torch.float32)
        architecture = read_architecture(counterpart, setup.model.context)
        architecture.check_divides(setup.trainer)
        layout = RankLayout(architecture, setup.trainer, setup.rank)
        build.join_groups(layout, setup.seed, setup.timeout)
        super().__init__(setup, layout, counterpart)
        if setup.rank == 0:
            log.info("Megatron Core trains the policy, %s Transformer Engine", "with" if HAVE_TE else "without")

    @property
    def optimizer(self) -> Any:
        return self._update.optimizer

    def load_reference(self) -> FrozenStage:
        reference = FrozenStage(self._setup, self._layout, self._counterpart)
        reference.load()
        return reference

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Objective) -> list[BatchOutcome]:
        self._update.begin_gradient()
        distribution = MODELS_OWN if loss.name == SFT else self._setup.distribution
        backward = micro_batches[0].pass_has_gradient
        return self._run(micro_batches, distribution, partial(_with_loss, loss), backward=backward)

    def optim_step(self, lr: float) -> float:
        return self._update.step(lr)

    def drop_gradient(self) -> None:
        self._update.drop_gradient()

    def holdings(self) -> Holdings:
        return self._update.holdings()

    def staged_dtypes(self) -> dict[str, torch.dtype]:
        """None is changed: the weights are in the dtype that the model computes in, and the masters lie apart."""
        return {}

    def count_image_tokens(self, image: bytes) -> int:
        raise InputError("trainer.backend=megatron takes no images")

    @torch.no_grad()
    def sketch_gradient(self) -> list[float]:
        """As the FSDP2 back end does: each parameter's gradient norm, and the part of that along its weights."""
        self._update.finish_gradient()
        gradient_of = self._update.gradient_of
        norms = sketches.totals(self._state, lambda weights: gradient_of(weights).square()).sqrt()
        products = sketches.totals(self._state, lambda weights: gradient_of(weights) * weights)
        lengths = sketches.totals(self._state, lambda weights: weights.float().square()).sqrt()
        self.drop_gradient()
        return torch.cat([norms, products / lengths.clamp(min=1e-30)]).tolist()

    @torch.no_grad()
    def sketch_weights(self) -> list[float]:
        """The sum of each parameter's masters."""
        return sketches.totals(self._state, lambda masters: masters, self.optimizer).tolist()

    def _wrap(self, model: Any) -> Any:
        self._update = DistributedUpdate(model, self._setup.optim, self._setup.trainer.offload)
        return self._update.wrapped


def _without_loss(scored: Scored) -> tuple[Tensor, BatchOutcome]:
    return scored.logprobs.sum(), BatchOutcome(scored.logprobs)


def _with_loss(loss: Objective, scored: Scored) -> tuple[Tensor, BatchOutcome]:
    logprobs, entropies, tokens = scored
    try:
        terms = loss(logprobs, entropies if loss.trains_entropy else entropies.detach(), *tokens)
    except ShardwiseError as failure:
        return logprobs.sum(), BatchOutcome(None, failure=failure)  # the other ranks wait for a backward pass
    return terms.loss, BatchOutcome(logprobs.detach(), torch.stack(terms).detach(), len(logprobs))


def _as_it_is(loss: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Megatron's form of a loss. With a count of tokens beside it, it is not divided by the micro-batches."""
    return loss, torch.zeros((), dtype=torch.int32), {}
