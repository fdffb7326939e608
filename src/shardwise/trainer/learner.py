"""One step of GRPO on this rank's shards."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from shardwise import device
from shardwise.adapters.module import reshard
from shardwise.checkpoint.load import load
from shardwise.data.batching import MicroBatch, Update
from shardwise.data.rollout import Sampling
from shardwise.model.build import on_meta
from shardwise.rl.losses import clipped_policy_loss, kl_to_reference
from shardwise.trainer import forward, sharding
from shardwise.trainer.messages import StepResult, TrainerSetup
from shardwise.trainer.optimizer import StreamedAdamW

_SUMS = ("loss", "kl", "clip_fraction", "logprob_gap", "compared")
_CLIP_EPSILON = 1e-6


class Learner:
    def __init__(self, setup: TrainerSetup) -> None:
        """The policy's weights are left for the caller to load or restore."""
        self._setup, self._device = setup, device.current()
        self.compute_dtype = device.compute_dtype(setup.dtype, self._device)
        mesh = init_device_mesh(self._device.type, (setup.trainer.ranks,))
        offload, folder = setup.trainer.offload, Path(setup.offload_folder)

        self.model = on_meta(setup.model_folder, torch.float32)
        if setup.trainer.gradient_checkpointing:
            sharding.checkpoint_activations(self.model)
        sharding.shard(self.model, mesh, self.compute_dtype, offload.params, folder)
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = StreamedAdamW(self.parameters, setup.optim, offload, folder)

        self.reference = None
        if setup.algorithm.kl_coef:  # always from the model's own files, so a resume cannot move it
            self.reference = on_meta(setup.model_folder, self.compute_dtype).requires_grad_(False)
            sharding.shard(self.reference, mesh, self.compute_dtype, offload.reference, folder)
            load(self.reference, setup.model_folder, budget=setup.budget)

    def step(self, updates: list[Update], sampling: Sampling, lr: float) -> StepResult:
        epochs = self._setup.algorithm.epochs
        self.optimizer.param_groups[0]["lr"] = lr
        references = [self._logprobs_of(self.reference, update, sampling) for update in updates]
        # The first update starts from the weights that sampled, so its own pass gives the old log-probabilities.
        olds = [self._logprobs_of(self.model if at else None, update, sampling) for at, update in enumerate(updates)]
        sums, norms = torch.zeros(len(_SUMS), dtype=torch.float64, device=self._device), []
        for _ in range(epochs):
            for update, old, reference in zip(updates, olds, references, strict=True):
                for index, samples in enumerate(update.micro_batches):
                    old[index], figures = self._backward(samples, update.tokens, sampling, old[index], reference[index])
                    sums += figures
                norms.append(self._apply_gradient())
        dist.all_reduce(sums)
        totals = dict(zip(_SUMS, sums.tolist(), strict=True))
        metrics = {
            name: totals[name] / len(norms) for name in ("loss", "clip_fraction", *["kl"] * bool(self.reference))
        }
        metrics |= {
            "logprob_gap": totals["logprob_gap"] / max(1, totals["compared"]),
            "grad_norm": sum(norms) / len(norms),
        }
        return StepResult(metrics, sum(not math.isfinite(norm) for norm in norms))

    @torch.no_grad()
    def _logprobs_of(self, model: Any, update: Update, sampling: Sampling) -> list[torch.Tensor | None]:
        """For each micro-batch, on the host."""
        if model is None:
            return [None] * len(update.micro_batches)
        batches = (forward.to_device(forward.collate(samples), self._device) for samples in update.micro_batches)
        logprobs = [forward.token_logprobs(model, b, sampling.temperature, sampling.vocabulary).cpu() for b in batches]
        reshard(model)
        return list(logprobs)

    def _backward(
        self,
        samples: MicroBatch,
        tokens: int,
        sampling: Sampling,
        old: torch.Tensor | None,
        reference: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Add one micro-batch to the gradient. Returns its old log-probabilities, and its part of `_SUMS`."""
        algorithm, tokens = self._setup.algorithm, max(tokens, 1)
        batch = forward.to_device(forward.collate(samples), self._device)
        offloads = self._setup.trainer.offload.activations == "host"
        with (
            torch.autograd.graph.save_on_cpu(self._device != device.HOST, self._device.type)
            if offloads
            else nullcontext()
        ):
            logprobs = forward.token_logprobs(self.model, batch, sampling.temperature, sampling.vocabulary)
        old = logprobs.detach() if old is None else old.to(self._device)
        policy, clipped = clipped_policy_loss(logprobs, old, batch.advantages, algorithm.clip_low, algorithm.clip_high)
        kl = (
            kl_to_reference(logprobs, reference.to(self._device)).sum()
            if reference is not None
            else policy.new_zeros(())
        )
        loss = (policy.sum() + algorithm.kl_coef * kl) / tokens
        loss.backward()
        gap = (old - batch.rollout_logprobs).abs().sum()
        return old.cpu(), torch.stack(
            [loss, kl / tokens, clipped.sum() / tokens, gap, gap.new_tensor(len(old))]
        ).detach()

    @torch.no_grad()
    def _apply_gradient(self) -> float:
        """Clip and step, unless the gradient is not finite. Returns its norm before clipping."""
        gradients = [parameter.grad._local_tensor for parameter in self.parameters if parameter.grad is not None]
        squares = torch.stack(torch._foreach_norm(gradients)).double().square().sum().to(self._device)
        dist.all_reduce(squares)
        norm, limit = math.sqrt(squares.item()), self._setup.optim.max_grad_norm
        if math.isfinite(norm):
            if limit and norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + _CLIP_EPSILON))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
