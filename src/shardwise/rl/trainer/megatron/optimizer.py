"""Megatron's gradient buffers and distributed optimizer, driven as the FSDP2 back end drives its own."""

import math
from typing import Any

import torch
from megatron.core import __version__
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from shardwise.errors import InputError
from shardwise.rl.trainer.backend import CLIP_EPSILON, Holdings
from shardwise.rl.trainer.settings import OffloadSettings, OptimSettings
from shardwise.weights.adapters.megatron import training

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Newer releases offload only so. Without Transformer Engine 0.16 cannot, and keeps its masters on the device as well.
_OFFLOADS_MASTERS = HAVE_TE or not __version__.startswith("0.16.")


class DistributedUpdate:
    """A gradient adds up on each rank, over any number of passes. The ranks exchange it once, when it is applied.

    Its buffers have memory only in between, so that a colocated generator has room and parking copies no zeros.
    """

    def __init__(self, model: Any, optim: OptimSettings, offload: OffloadSettings) -> None:
        self._settings = optim
        self._has_gradient = False
        buffering = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.wrapped = DistributedDataParallel(model.config, buffering, model)
        self._buffers = [*self.wrapped.buffers, *self.wrapped.expert_parallel_buffers]
        offloads = offload.optimizer == "host" and offload.optimizer_fraction > 0
        config = OptimizerConfig(
            lr=optim.lr,
            weight_decay=optim.weight_decay,
            adam_beta1=optim.betas[0],
            adam_beta2=optim.betas[1],
            adam_eps=optim.eps,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            use_precision_aware_optimizer=offloads and _OFFLOADS_MASTERS,
            optimizer_cpu_offload=offloads,
            optimizer_offload_fraction=offload.optimizer_fraction,
        )
        # With no overrides every parameter decays, as on FSDP2. By default Megatron spares norms and biases.
        options = {"config_overrides": {}, "use_gloo_process_groups": False}
        with torch.no_grad():  # or masters that are views of fp32 weights are no leaves, which offloading needs
            self.optimizer = get_megatron_optimizer(config, [self.wrapped], **options)
        self.drop_gradient()

    def begin_gradient(self) -> None:
        """Before each backward pass."""
        if not self._has_gradient:
            for buffer in self._buffers:
                buffer.grad_data.untyped_storage().resize_(buffer.grad_data.nbytes)
            self.wrapped.zero_grad_buffer()
            self._has_gradient = True

    def drop_gradient(self) -> None:
        self.optimizer.zero_grad()
        for buffer in self._buffers:
            buffer.grad_data.untyped_storage().resize_(0)
        self._has_gradient = False

    def finish_gradient(self) -> None:
        """Add up the ranks' gradients. Each gets the sum only for its own ranges of the parameters."""
        if not self._has_gradient:
            raise InputError("there is no gradient: call forward_backward before each optim_step")
        finalize_model_grads([self.wrapped])

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """As `Backend.optim_step`. Megatron's `step` would apply a gradient that is not finite, so it is not used."""
        self.finish_gradient()
        self.optimizer.prepare_grads()
        settings, norm = self._settings, float(self.optimizer.get_grad_norm())
        if math.isfinite(norm):
            if settings.max_grad_norm and norm > settings.max_grad_norm:
                for buffer in self._buffers:  # of which the optimizer's gradients are views
                    buffer.grad_data.mul_(settings.max_grad_norm / (norm + CLIP_EPSILON))
            for group in self.optimizer.param_groups:  # a restore may have brought another run's settings
                group.update(lr=lr, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)
            self.optimizer.step_with_ready_grads()
        self.drop_gradient()
        return norm

    def gradient_of(self, weights: Tensor) -> Tensor:
        """For a view within this rank's ranges. Weights and gradients lie at the same places in their buffers."""
        memory = weights.untyped_storage().data_ptr()
        (buffer,) = (each for each in self._buffers if each.param_data.untyped_storage().data_ptr() == memory)
        gradient: Tensor = buffer.grad_data.as_strided(weights.shape, weights.stride(), weights.storage_offset())
        return gradient

    def holdings(self) -> Holdings:
        updaters = map(training.inside, training.links(self.optimizer))
        on_the_host = [each for updater in updaters if training.is_hybrid(updater) for each in updater.cpu_optimizers]
        members = training.members(self.optimizer)
        weights, moments, offloaded = [buffer.param_data for buffer in self._buffers], list[Tensor](), list[Tensor]()
        for member in members:
            own = [member.state[name] for name in _MOMENTS if name in member.state]
            if member.optimizer in on_the_host:
                weights += [copy for copy in member.copies if copy is not member.master]
                offloaded += own
            else:
                weights += member.copies
                moments += own
        gradients = [buffer.grad_data for buffer in self._buffers if self._has_gradient]
        return Holdings(weights, [member.master for member in members], gradients, moments, offloaded)
