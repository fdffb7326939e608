"""Take memory, measure it, and give it back."""

import ctypes
import gc
import mmap
import os
from collections.abc import Collection

import psutil
import torch

from shardwise.base import memory
from shardwise.weights.device.choice import HOST, current, in_use
from shardwise.weights.device.driver import DRIVERS
from shardwise.weights.device.pinning import pinned_bytes

MMAP_THRESHOLD_VARIABLE = "MALLOC_MMAP_THRESHOLD_"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_LARGE_PART_OF_A_HOST = 1 / 16


def byte_buffer(nbytes: int, on: torch.device = HOST) -> torch.Tensor:
    """Bytes that are not filled."""
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=on)


def host_buffer(nbytes: int, accelerators: Collection[torch.device]) -> torch.Tensor:
    """Host bytes that are not filled, for copies to and from these accelerators. If there are any, they are pinned."""
    return pinned_bytes(nbytes, next(iter(accelerators))) if accelerators else byte_buffer(nbytes)


def partly_used(shape: tuple[int, ...], dtype: torch.dtype, on: torch.device) -> torch.Tensor:
    """A tensor that is not filled. On the host, a large one takes memory only where it is written."""
    tensor = torch.empty(shape, dtype=dtype, device=on)
    if on == HOST and tensor.nbytes > psutil.virtual_memory().total * _LARGE_PART_OF_A_HOST:
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        # A huge page would bring in all that lies around a write.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_NOHUGEPAGE)
    return tensor


def total_bytes(on: torch.device) -> int:
    """The size of an accelerator's memory."""
    return torch.accelerator.get_memory_info(on)[1]


def free_bytes(on: torch.device) -> int:
    """What this process could still allocate there: what nobody holds, and what torch keeps for reuse."""
    if on == HOST:
        return psutil.virtual_memory().available
    cached = torch.accelerator.memory_reserved(on) - torch.accelerator.memory_allocated(on)
    return torch.accelerator.get_memory_info(on)[0] + cached


def take_peak_bytes() -> int:
    """The most that was allocated on this process's accelerator since the last call."""
    if not in_use():  # resetting the peak would start it, which a forked process cannot
        return 0
    peak = torch.accelerator.max_memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    return peak


def keep_freed_memory(on: torch.device) -> None:
    """From here on, this process uses what it frees again, until `return_freed_memory`. An accelerator always does.

    glibc would hand every gradient back to the system, and the next pass would fault its pages in one by one.
    A process that was started with a threshold for handing memory back is left as it is.
    """
    if on == HOST and MMAP_THRESHOLD_VARIABLE not in os.environ:
        set_option = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """So that another process can have it: torch and glibc would both keep it for this one."""
    gc.collect(1)
    if in_use():
        if driver := DRIVERS.get(current().type):
            driver.collect()
        torch.accelerator.empty_cache()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


memory.device_peaks.append(take_peak_bytes)
