"""The back end that computes with transformers' own models, sharded by FSDP2."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import InputError, ShardwiseError
from shardwise.rl.algorithms.distribution import MODELS_OWN, Distribution
from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.algorithms.settings import SFT
from shardwise.rl.trainer import activations
from shardwise.rl.trainer.backend import CLIP_EPSILON, BatchOutcome, Holdings, ReadOnly
from shardwise.rl.trainer.fsdp.mesh import build_meshes
from shardwise.rl.trainer.fsdp.models import FrozenModel, ShardedModel, TrainedModel
from shardwise.rl.trainer.fsdp.optimizer import StreamedAdamW
from shardwise.rl.trainer.messages import Duty, MicroBatch, TrainerSetup
from shardwise.weights.checkpoint.adapter import AdapterFacts


class FrozenBackend(ReadOnly):
    """A language model that is only read."""

    def __init__(self, sharded: ShardedModel, distribution: Distribution) -> None:
        self.sharded, self._distribution = sharded, distribution

    def start(self) -> Duty:
        return self.sharded.start()

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        run = self.sharded.forward
        with self.sharded.frozen():
            return [run(run.collate(batch), self._distribution)[0] for batch in micro_batches]

    def state(self) -> nn.Module:
        model: nn.Module = self.sharded.model
        return model

    def holdings(self) -> Holdings:
        return Holdings(weights=local_parts(self.sharded.model.parameters()))

    def count_image_tokens(self, image: bytes) -> int:
        return self.sharded.count_image_tokens(image)


def load_frozen(setup: TrainerSetup) -> FrozenBackend:
    """The setup's model as its files have it, on meshes of its own."""
    return FrozenBackend(FrozenModel(setup, build_meshes(setup.trainer)), setup.distribution)


class BaseUnderAdapters(FrozenBackend):
    """A started model with its adapters switched off. It holds nothing of its own."""

    sharded: TrainedModel

    def start(self) -> Duty:
        return self.sharded.duty()

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[Tensor]:
        assert self.sharded.adapters
        with self.sharded.adapters.switched_off():
            return super().forward(micro_batches)

    def holdings(self) -> Holdings:
        return Holdings()


class TrainedBackend(FrozenBackend):
    """A model with its gradient and its optimizer."""

    sharded: TrainedModel

    def __init__(self, setup: TrainerSetup, kind: type[TrainedModel] = TrainedModel) -> None:
        self._setup = setup
        self._meshes = build_meshes(setup.trainer)
        super().__init__(kind(setup, self._meshes), setup.distribution)
        self.optimizer = StreamedAdamW(
            self.sharded.parameters, setup.optim, setup.trainer.offload, Path(setup.offload_folder)
        )
        self._has_gradient = False
        self._had_images = False  # in the data of that gradient

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.sharded.compute_dtype

    @property
    def adapter_facts(self) -> AdapterFacts | None:
        return self.sharded.adapters.facts if self.sharded.adapters else None

    def load(self) -> None:
        self.sharded.load()

    def load_reference(self) -> FrozenBackend:
        """The model as it was before any training. Under LoRA it is this one, with its adapters switched off."""
        if self.sharded.adapters:
            return BaseUnderAdapters(self.sharded, self._distribution)
        return FrozenBackend(FrozenModel(self._setup, self._meshes), self._distribution)

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Objective) -> list[BatchOutcome]:
        """Nothing here waits for the device, so the host prepares a micro-batch while the one before it runs."""
        self._has_gradient = True
        self._had_images |= any(batch.pass_has_images for batch in micro_batches)
        with nullcontext() if micro_batches[0].pass_has_gradient else self.sharded.frozen():
            outcomes = [self._accumulate(batch, loss) for batch in micro_batches]
        self.sharded.release()
        return outcomes

    @torch.no_grad()
    def optim_step(self, lr: float) -> float:
        gradients = self._finished_gradient()
        squares = torch._foreach_pow(torch._foreach_norm(gradients), 2)
        norm, limit = math.sqrt(self.sharded.totals(list(squares)).sum()), self._setup.optim.max_grad_norm
        if math.isfinite(norm):
            if limit and norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + CLIP_EPSILON))
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.drop_gradient()
        return norm

    def state(self) -> nn.Module:
        return self.sharded.trained

    def holdings(self) -> Holdings:
        trained, optimizer = self.sharded.parameters, self.optimizer
        return Holdings(
            weights=local_parts(self.sharded.model.parameters()),
            trained=local_parts(trained),
            gradients=local_parts(each.grad for each in trained if each.grad is not None),
            moments=list(optimizer.moments(offloaded=False)),
            offloaded_moments=list(optimizer.moments(offloaded=True)),
            buffers=[buffer for each in optimizer.buffers for buffer in each.values()],
        )

    def staged_dtypes(self) -> dict[str, torch.dtype]:
        return self.sharded.staged_dtypes()

    def drop_gradient(self) -> None:
        self.sharded.drop_gradient()
        self._has_gradient = self._had_images = False

    def sketch_gradient(self) -> list[float]:
        """Clear the gradient, and give two numbers a parameter that no layout changes.

        They are the norm of its gradient, and the part of that along its weights.
        """
        gradients = self._finished_gradient()
        weights = [parameter._local_tensor.detach() for parameter in self.sharded.parameters]

        def products(ones: list[Tensor], others: list[Tensor]) -> Tensor:
            pairs = zip(ones, others, strict=True)
            return self.sharded.totals([(one * other).sum(dtype=torch.float64) for one, other in pairs])

        norms = products(gradients, gradients).sqrt()
        along = products(gradients, weights) / products(weights, weights).sqrt().clamp(min=1e-30)
        self.drop_gradient()
        return torch.cat([norms, along]).tolist()

    def sketch_weights(self) -> list[float]:
        """The sum of each trained parameter."""
        return self.sharded.totals(
            [each.sum(dtype=torch.float64) for each in local_parts(self.sharded.parameters)]
        ).tolist()

    def _finished_gradient(self) -> list[Tensor]:
        if not self._has_gradient:
            raise InputError("there is no gradient: call forward_backward before each optim_step")
        return self.sharded.gradients(has_images=self._had_images)

    def _accumulate(self, micro_batch: MicroBatch, loss: Objective) -> BatchOutcome:
        run, settings = self.sharded.forward, self._setup.trainer
        batch = run.collate(micro_batch)
        # Until the replicas add up their gradients, FSDP2 keeps them on the device, whatever the offload.
        if settings.replicas > 1 and settings.offload.params == "none":
            self.sharded.model.set_requires_all_reduce(micro_batch.last)
        distribution = MODELS_OWN if loss.name == SFT else self._distribution
        with activations.offloading(settings.offload):
            logprobs, entropy = run(batch, distribution, train_entropy=loss.trains_entropy)
        routing = run.tally()
        try:
            terms = loss(logprobs, entropy, batch.targets, batch.sample, batch.columns)
        except ShardwiseError as failure:
            logprobs.sum().backward()  # or the other ranks would wait for this one
            return BatchOutcome(None, failure=failure)
        if micro_batch.pass_has_gradient:
            terms.loss.backward()
        return BatchOutcome(
            logprobs.detach(), torch.stack(terms).detach(), len(logprobs), batch.computed, None, routing
        )


def local_parts(parameters: Iterable[Any]) -> list[Tensor]:
    """This rank's part of each. In the middle of a forward pass FSDP2 has put whole tensors in place of some."""
    return [getattr(parameter, "_local_tensor", parameter).detach() for parameter in parameters]
