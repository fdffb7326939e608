"""What lets the real Megatron Core train on a CPU, with gloo.

Its schedules, DDP and optimizers run unchanged. They name the device `cuda` and use its streams and generators, so
`without_cuda` makes those mean the CPU. Call it in each rank, or pass it to `Runs.attempt` as `prepare`: forked workers
inherit it. A new interpreter that is given `environment()` calls it when it first imports Megatron.
"""

import contextlib
import functools
import logging
import os
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.utils._device

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "randn", "tensor", "zeros", "zeros_like")


def environment():
    folder = str(Path(__file__).with_name("megatron_site"))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}


def import_quietly():
    """It warns that Transformer Engine and Apex are missing."""
    with warnings.catch_warnings(action="ignore"):
        import megatron.core.distributed
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
        import megatron.core.pipeline_parallel  # noqa: F401


@functools.cache
def without_cuda():
    """For the rest of this process's life. Where there is a GPU it does nothing."""
    import_quietly()
    if torch.cuda.is_available():
        return
    torch.compiler.set_stance("force_eager")  # or each fused function would go through a C++ compiler
    torch.utils._device._device_constructors()  # it remembers the real ones, or `with torch.device` would miss them
    for name in _FACTORIES:
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_the_cpu(torch.Tensor.to)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _named_as_on_cuda(torch.Tensor.type)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch.cuda.Stream = torch.cuda.Event = _Immediate
    torch.cuda.current_stream = torch.cuda.default_stream = lambda *_: _ONLY_STREAM
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.zeros(16, dtype=torch.uint8)
    mock.patch("megatron.core.tensor_parallel.random._lazy_call", _nothing).start()
    mock.patch("megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu", _as_if_fetched).start()
    logging.getLogger("megatron.core.tensor_parallel.random").disabled = True  # that the CPU's generator was used
    mock.patch("megatron.core.models.common.embeddings.rotary_pos_embedding.torch", _TorchWithOneDevice()).start()
    _let_the_hybrid_optimizer_offload()


class _TorchWithOneDevice:
    """For a module that builds a device from `cuda` and the current one's index."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *_):
        return torch.device("cpu")


def _as_if_fetched(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _nothing(*_, **__):
    pass


def _on_the_cpu(function):
    def placed(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    @functools.wraps(function)
    def call(*arguments, **keywords):
        keywords.pop("pin_memory", None)
        return function(*map(placed, arguments), **{name: placed(value) for name, value in keywords.items()})

    return call


def _named_as_on_cuda(type_of):
    def call(tensor, *arguments, **keywords):
        answer = type_of(tensor, *arguments, **keywords)
        return answer.replace("torch.", "torch.cuda.") if isinstance(answer, str) else answer

    return call


class _Immediate:
    """A stream or an event, on a device that has finished each piece of work when the call returns."""

    __init__ = wait = wait_event = wait_stream = record = synchronize = _nothing

    def record_event(self):
        return self


_ONLY_STREAM = _Immediate()


class _Offloaded(torch.Tensor):
    """A tensor that has been pinned, or that was made from one."""


def _let_the_hybrid_optimizer_offload():
    """While it divides its parameters, all count as being on the GPU but the copies that it pins."""
    from megatron.core.optimizer import HybridDeviceOptimizer

    divide = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def divide_as_on_cuda(optimizer, fraction):
        with mock.patch.multiple(
            torch.Tensor,
            is_cuda=property(lambda tensor: not isinstance(tensor, _Offloaded)),
            pin_memory=lambda tensor: tensor.as_subclass(_Offloaded),
        ):
            division = divide(optimizer, fraction)
        for group in division[0]:
            for copy in group["params"]:
                copy.__class__ = torch.Tensor
        return division

    HybridDeviceOptimizer._get_sub_optimizer_param_groups = divide_as_on_cuda
