"""CUDA's own calls for pinning host memory and for sharing device memory between processes."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

_REGISTER_PORTABLE, _REGISTER_READ_ONLY = 0x01, 0x08
# torch has a reader count itself out in a file of shared memory, and ignores a missing one. A killed reader never
# does, and nobody can tell afterwards whether it has. So readers get this name, and the holder counts them out.
NO_COUNTER = b"/shardwise-no-counter"


class Cuda:
    def identity(self, device: torch.device) -> str:
        return str(torch.cuda.get_device_properties(device).uuid)

    def reaches(self, device: torch.device, other: torch.device) -> bool:
        return device == other or torch.cuda.can_device_access_peer(device, other)

    def pin(self, address: int, nbytes: int, device: torch.device, *, read_only: bool) -> Callable[[], None]:
        """Through the driver's API: a refusal by the runtime's would also fail the next kernel that torch launches."""
        torch.cuda.init()
        flags = _REGISTER_PORTABLE | (_REGISTER_READ_ONLY if read_only else 0)
        context, pointer = _context_of(device.index), ctypes.c_void_p(address)
        _call_in(context, "cuMemHostRegister_v2", pointer, ctypes.c_size_t(nbytes), ctypes.c_uint(flags))

        def unpin() -> None:
            _call_in(context, "cuCtxSynchronize")  # a queued copy may still use it
            _call_in(context, "cuMemHostUnregister", pointer)

        return unpin

    def export(self, storage: torch.UntypedStorage) -> tuple[bytes, int, Callable[[], None]]:
        _, handle, _, offset, counter, counter_offset, _, _ = storage._share_cuda_()

        def release() -> None:
            torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)

        return handle, offset, release

    def open(self, handle: bytes, offset: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        """It waits for no event, as a holder finishes its copies before it commits a version."""
        torch.cuda.init()
        return torch.UntypedStorage._new_shared_cuda(device.index, handle, nbytes, offset, NO_COUNTER, 0, b"", False)

    def collect(self) -> None:
        torch.cuda.ipc_collect()


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _context_of(index: int) -> ctypes.c_void_p:
    """The device's primary context, which is the one that torch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call_in(context: ctypes.c_void_p, name: str, *arguments: object) -> None:
    """The calling thread may have no context of its own."""
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call(name, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(reason))
        raise RuntimeError(f"{name}: {reason.value.decode() if reason.value else status}")
