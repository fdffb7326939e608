"""One step's updates, on this rank's shards."""

import math
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardwise.base import plugins
from shardwise.errors import RunError
from shardwise.rl.algorithms.losses import POLICY_LOSSES, Tokens, importance_weights, kl_to_reference
from shardwise.rl.records.rollout import Sampling
from shardwise.rl.trainer.batching import Update
from shardwise.rl.trainer.fsdp.forward import Collated
from shardwise.rl.trainer.fsdp.optimizer import StreamedAdamW
from shardwise.rl.trainer.fsdp.policy import ShardedModel
from shardwise.rl.trainer.messages import StepResult, TrainerSetup
from shardwise.weights import device

_SUMS = ("loss", "kl", "clip_fraction", "entropy", "logprob_gap", "tokens")
_CLIP_EPSILON = 1e-6

_Logprobs = list[Tensor | None]  # for each micro-batch; 4 bytes a token, so they stay on the device


class Learner:
    def __init__(self, setup: TrainerSetup) -> None:
        self._setup, self._device, name = setup, device.current(), setup.algorithm.loss
        self._loss = POLICY_LOSSES.get(name) or plugins.load("algorithm.loss", name)
        self.policy = ShardedModel(setup)
        self.optimizer = StreamedAdamW(
            self.policy.parameters, setup.optim, setup.trainer.offload, Path(setup.offload_folder)
        )

    def step(self, updates: list[Update], sampling: Sampling, lr: float) -> StepResult:
        algorithm = self._setup.algorithm
        self.optimizer.param_groups[0]["lr"] = lr
        references = [self._logprobs(each, sampling, bool(algorithm.kl_coef), reference=True) for each in updates]
        # The first update starts from the step's own weights, so its pass gives the old log-probabilities.
        olds = [self._logprobs(each, sampling, at > 0, reference=False) for at, each in enumerate(updates)]
        sums, norms = torch.zeros(len(_SUMS), dtype=torch.float64, device=self._device), []
        for _ in range(algorithm.epochs):
            for update, old, reference in zip(updates, olds, references, strict=True):
                sums += self._accumulate(update, sampling, old, reference)
                norms.append(self._apply_gradient(update))
        dist.all_reduce(sums)
        totals = dict(zip(_SUMS, (sums / self._setup.trainer.tp).tolist(), strict=True))
        per_update = ("loss", "clip_fraction", *["kl"] * bool(algorithm.kl_coef))
        metrics = {name: totals[name] / len(norms) for name in per_update}
        metrics |= {name: totals[name] / max(1, totals["tokens"]) for name in ("entropy", "logprob_gap")}
        metrics["grad_norm"] = sum(norms) / len(norms)
        return StepResult(metrics, sum(not math.isfinite(norm) for norm in norms))

    def sketch_gradient(self, update: Update, sampling: Sampling) -> list[float]:
        """Two numbers a parameter that no layout changes: its gradient's norm, and the part along its weights."""
        reference = self._logprobs(update, sampling, bool(self._setup.algorithm.kl_coef), reference=True)
        self._accumulate(update, sampling, [None] * len(reference), reference)
        gradients, weights = self.policy.gradients(), [each._local_tensor.detach() for each in self.policy.parameters]
        squares, products, sizes = (
            self.policy.totals([(one * other).sum(dtype=torch.float64) for one, other in zip(*pair, strict=True)])
            for pair in ((gradients, gradients), (gradients, weights), (weights, weights))
        )
        self.optimizer.zero_grad()
        return torch.cat([squares.sqrt(), products / sizes.sqrt().clamp(min=1e-30)]).tolist()

    def _logprobs(self, update: Update, sampling: Sampling, needed: bool, *, reference: bool) -> _Logprobs:
        if not needed:
            return [None] * len(update.micro_batches)
        with self.policy.frozen(reference=reference) as forward:
            return [forward(forward.collate(each, update.images), sampling)[0] for each in update.micro_batches]

    def _accumulate(self, update: Update, sampling: Sampling, olds: _Logprobs, references: _Logprobs) -> Tensor:
        """Add an update's micro-batches to the gradient, and fill in `olds`. Returns their part of `_SUMS`.

        Nothing here waits for the device, so the host prepares a micro-batch while the one before it runs.
        """
        forward, sums, trainer = self.policy.forward, [], self._setup.trainer
        offloads = trainer.offload.activations == "host"
        # Until the replicas add up their gradients, FSDP2 keeps them on the device, whatever the offload.
        reduces_once = trainer.replicas > 1 and trainer.offload.params == "none"
        with nullcontext() if update.has_gradient else self.policy.frozen(reference=False):
            for at, (samples, old, reference) in enumerate(zip(update.micro_batches, olds, references, strict=True)):
                batch = forward.collate(samples, update.images)
                if reduces_once:
                    self.policy.model.set_requires_all_reduce(at == len(update.micro_batches) - 1)
                with saved_tensors_hooks(_to_host, _from_host) if offloads else nullcontext():
                    logprobs, entropy = forward(batch, sampling, train_entropy=bool(self._setup.algorithm.entropy_coef))
                old = olds[at] = logprobs.detach() if old is None else old
                tokens = Tokens(logprobs, old, batch.rollout_logprobs, batch.advantages, batch.sample)
                loss, kl, clipped = self._objective(tokens, batch, entropy, reference)
                if update.has_gradient:
                    loss.backward()
                gap = (old - batch.rollout_logprobs).abs().sum()
                figures = [loss, kl, clipped / max(update.tokens, 1), entropy.sum(), gap, gap.new_full((), len(old))]
                sums.append(torch.stack(figures).detach().double())
        return torch.stack(sums).sum(0)

    def _objective(
        self, tokens: Tokens, batch: Collated, entropy: Tensor, reference: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, its KL term, and the number of clipped tokens."""
        algorithm, zero = self._setup.algorithm, entropy.new_zeros(())
        result = self._loss(tokens, algorithm)
        policy, clipped = result if isinstance(result, tuple) else (result, zero)
        if getattr(policy, "shape", None) != tokens.logprobs.shape:
            raise RunError(f"algorithm.loss: {algorithm.loss} must return a tensor with a loss for each token")
        if algorithm.importance in ("token", "sequence"):
            policy = policy * importance_weights(tokens, algorithm)
        kl = zero
        if reference is not None:
            kl = batch.weights @ kl_to_reference(tokens.logprobs, reference, algorithm.kl)
        loss = batch.weights @ (policy - algorithm.entropy_coef * entropy) + algorithm.kl_coef * kl
        return loss, kl, clipped.sum()

    @torch.no_grad()
    def _apply_gradient(self, update: Update) -> float:
        """Clip and step, unless the gradient is not finite. Returns its norm before clipping."""
        gradients = self.policy.gradients(has_images=update.has_images)
        limit = self._setup.optim.max_grad_norm
        norm = math.sqrt(self.policy.totals(list(torch._foreach_pow(torch._foreach_norm(gradients), 2))).sum())
        if math.isfinite(norm):
            if limit and norm > limit:
                torch._foreach_mul_(gradients, limit / (norm + _CLIP_EPSILON))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def _to_host(activation: Tensor) -> tuple[torch.device, Tensor]:
    """torch's `save_on_cpu` waits for each copy in 2.11. The copy back is queued behind this one."""
    return activation.device, activation.detach().to(device.HOST, non_blocking=True)


def _from_host(saved: tuple[torch.device, Tensor]) -> Tensor:
    on, activation = saved
    return activation.to(on, non_blocking=True)
