"""The only module that knows what kind of device this is.

Every function also works on a machine with nothing but a CPU, where `torch.accelerator` raises.
"""

import ctypes
import gc
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType

import msgspec
import torch

from shardwise.errors import SyncError

HOST = torch.device("cpu")
_REGISTER_READ_ONLY = 0x08  # cudaHostRegisterReadOnly
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


def kind() -> str:
    """`cuda`, `npu` or whichever accelerator this process can use; else `cpu`."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def count() -> int:
    """How many accelerators there are."""
    return 0 if kind() == "cpu" else torch.accelerator.device_count()


def select(index: int) -> torch.device:
    """Make accelerator `index` this process's own, or take the CPU if there is none."""
    if kind() == "cpu":
        return HOST
    torch.accelerator.set_device_index(index)
    return current()


def current() -> torch.device:
    return HOST if kind() == "cpu" else torch.device(kind(), torch.accelerator.current_device_index())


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
    return torch.bfloat16 if device != HOST and _module(device).is_bf16_supported() else torch.float32


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def accelerators(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors} - {HOST}


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for the work of every stream on these accelerators."""
    for device in devices:
        torch.accelerator.synchronize(device)


def finish_copies(devices: Iterable[torch.device]) -> None:
    """Wait for what this thread has queued on these accelerators."""
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


@contextmanager
def beside_compute(device: torch.device) -> Iterator[None]:
    """Queue this thread's work on a stream of its own, so that it overlaps with the default one's."""
    with nullcontext() if device == HOST else torch.Stream(device):
        yield


def take_peak_bytes() -> int:
    """The most that was allocated on this process's accelerator since the last call."""
    if kind() == "cpu":
        return 0
    peak = torch.accelerator.max_memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    return peak


def return_freed_memory() -> None:
    """So that another process can have it: torch and glibc would both keep it for this one."""
    gc.collect(1)
    if kind() != "cpu":
        torch.accelerator.empty_cache()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def has_varlen_attention(query: torch.Tensor) -> bool:
    """Whether torch's variable-length flash kernel takes such queries."""
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and query.shape[-1] in range(8, 257, 8)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def put_first(indices: list[int]) -> None:
    """For a program that takes the first accelerators. The others stay visible, so that their memory can be mapped.

    It must come before this process uses one.
    """
    built_for = torch.accelerator.current_accelerator()  # asking whether it is available would start its driver
    if built_for and (variable := _VISIBLE.get(built_for.type)) and (present := torch.accelerator.device_count()):
        names = os.environ[variable].split(",") if os.environ.get(variable) else list(map(str, range(present)))
        chosen = [names[index] for index in indices]
        others = [name for name in names if name not in chosen] if built_for.type == "cuda" else []
        os.environ[variable] = ",".join(chosen + others)


def byte_buffer(nbytes: int, on: torch.device = HOST, *, pinned: bool = False) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=on, pin_memory=pinned and on == HOST)


class Pin:
    """While this lives, mapped host memory is page-locked, if a CUDA device will use it."""

    def __init__(self, memory: torch.Tensor, beside: Iterable[torch.device], *, read_only: bool = False) -> None:
        if not any(device.type == "cuda" for device in beside):
            return
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _REGISTER_READ_ONLY if read_only else 0)
        if int(status):
            raise SyncError(f"cannot pin {memory.nbytes} bytes of shared memory: {runtime.cudaGetErrorString(status)}")
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False


def rng_state(device: torch.device) -> torch.Tensor:
    state: torch.Tensor = _module(device).get_rng_state(device)
    return state


def set_rng_state(device: torch.device, state: torch.Tensor) -> None:
    _module(device).set_rng_state(state, device)


def identity(device: torch.device) -> str:
    """A name for the device that is the same in every process, which its index is not."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else str(device)


def shareable() -> dict[str, int]:
    """The index here of each device whose memory another process can hand us, by identity."""
    indices = range(count()) if kind() == "cuda" else ()
    return {identity(torch.device("cuda", index)): index for index in indices}


class SharedAllocation(msgspec.Struct, frozen=True, array_like=True):
    """A CUDA IPC handle. The fields after `device` are those of torch's `_share_cuda_`, in its order."""

    device: str
    handle: bytes
    nbytes: int
    offset: int
    counter_handle: bytes
    counter_offset: int
    event_handle: bytes | None
    event_sync_required: bool


def share(storage: torch.UntypedStorage) -> SharedAllocation:
    """A handle for one other process: torch counts one release for each handle that it gives out."""
    _, *fields = storage._share_cuda_()
    return SharedAllocation(identity(storage.device), *fields)


def open_shared(shared: SharedAllocation) -> torch.Tensor:
    """The bytes behind a handle. torch opens each underlying allocation once per process."""
    index = shareable()[shared.device]
    torch.cuda.init()
    storage = torch.UntypedStorage._new_shared_cuda(index, *msgspec.structs.astuple(shared)[1:])
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _module(device: torch.device) -> ModuleType:
    module: ModuleType = torch.get_device_module(device)
    return module
