"""The only package that knows what kind of device this is.

Unless it says that it takes an accelerator, every function also works on a machine with nothing but a CPU.
"""

import torch

from shardwise.weights.device.allocator import (
    MMAP_THRESHOLD_VARIABLE,
    byte_buffer,
    free_bytes,
    host_buffer,
    keep_freed_memory,
    partly_used,
    return_freed_memory,
    take_peak_bytes,
    total_bytes,
)
from shardwise.weights.device.choice import (
    HOST,
    count,
    current,
    kind,
    make_deterministic,
    module_of,
    name_of,
    put_first,
    refuse_unusable_gpu,
    select,
)
from shardwise.weights.device.pinning import PinnableMapping
from shardwise.weights.device.sharing import SharedAllocation, identity, open_shared, reachable_from, shareable, shared
from shardwise.weights.device.streams import Mark, accelerators, beside_compute, finish_copies, synchronize, upload

__all__ = [
    "HOST",
    "MMAP_THRESHOLD_VARIABLE",
    "Mark",
    "PinnableMapping",
    "SharedAllocation",
    "accelerators",
    "beside_compute",
    "byte_buffer",
    "collective_backend",
    "compute_dtype",
    "count",
    "current",
    "dtype_name",
    "dtype_named",
    "finish_copies",
    "for_group",
    "free_bytes",
    "host_buffer",
    "identity",
    "keep_freed_memory",
    "kind",
    "make_deterministic",
    "module_of",
    "name_of",
    "open_shared",
    "partly_used",
    "put_first",
    "reachable_from",
    "refuse_unusable_gpu",
    "return_freed_memory",
    "rng_state",
    "select",
    "set_rng_state",
    "shareable",
    "shared",
    "synchronize",
    "take_peak_bytes",
    "total_bytes",
    "upload",
]


def collective_backend(device: torch.device) -> str:
    """The `torch.distributed` back ends for tensors on the host and on `device`."""
    if device == HOST:
        return "gloo"
    return f"cpu:gloo,{device.type}:{torch.distributed.get_default_backend_for_device(device)}"


def for_group(group: torch.distributed.ProcessGroup) -> torch.device:
    """Where a tensor must lie to be sent over this group."""
    return HOST if torch.distributed.get_backend(group) == "gloo" else current()


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """The dtype called `name`; for `auto`, bfloat16 on an accelerator that has it, else float32."""
    if name != "auto":
        return dtype_named(name)
    return torch.bfloat16 if device != HOST and module_of(device).is_bf16_supported() else torch.float32


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rng_state(device: torch.device) -> torch.Tensor:
    state: torch.Tensor = module_of(device).get_rng_state(device)
    return state


def set_rng_state(device: torch.device, state: torch.Tensor) -> None:
    module_of(device).set_rng_state(state, device)
