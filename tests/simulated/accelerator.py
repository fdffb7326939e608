"""Give this process the accelerators that `accelerator.cpp` simulates, of the device type `sim`.

It cannot be undone, so tests do it in processes of their own. The library is compiled once for each torch.
"""

import ctypes
import fcntl
import hashlib
import mmap
import os
import subprocess
import types
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.weights.device.driver import DRIVERS

NAME = "sim"
_SOURCE = Path(__file__).with_suffix(".cpp")
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


def build():
    """The path of the compiled library."""
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(_SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    library = _SOURCE.with_name("__pycache__") / f"accelerator-{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with _SOURCE.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".part")
            compiling = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", _SOURCE, "-o", unfinished]
            subprocess.run([*compiling, f"-L{home}/lib", "-lc10", "-ltorch_cpu"], check=True)
            unfinished.replace(library)
    return library


class Driver:
    """Pins and shares as CUDA does, counts what it was asked, and refuses whatever is named in `refused`."""

    def __init__(self, library):
        self.library = library
        self.refused = set()
        self.calls = Counter()
        self.opened_on = []
        self._heaps = {}

    def identity(self, device):
        return f"simulated {device.index}"

    def reaches(self, device, other):
        return device == other or "peers" not in self.refused

    def pin(self, address, nbytes, device, *, read_only):
        self._note("pin read-only" if read_only else "pin")
        self.library.simulated_pin(_POINTER(address), _SIZE(nbytes))
        return lambda: self.library.simulated_unpin(_POINTER(address))

    def export(self, storage):
        self._note("export")
        handle = f"/proc/{os.getpid()}/fd/{self.library.simulated_heap_descriptor()}".encode()
        return handle, self.library.simulated_heap_offset(_POINTER(storage.data_ptr())), lambda: self._note("release")

    def open(self, handle, offset, nbytes, device):
        self._note("open")
        if handle.startswith(f"/proc/{os.getpid()}/".encode()):
            raise RuntimeError("a process cannot open its own handle")
        if handle not in self._heaps:
            with Path(handle.decode()).open("r+b") as file:
                self._heaps[handle] = mmap.mmap(file.fileno(), 0)
        self.opened_on.append(device.index)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._heaps[handle], offset))
        pointer = self.library.simulated_device_pointer(_POINTER(start))
        return torch._C._construct_storage_from_data_pointer(pointer, device, nbytes)

    def collect(self):
        self._note("collect")

    def _note(self, call):
        if call in self.refused:
            raise RuntimeError(f"the simulated driver refuses to {call}")
        self.calls[call] += 1


def install(devices=2, memory=8 << 30):
    if NAME in DRIVERS:
        return
    torch.utils.rename_privateuse1_backend(NAME)
    path = build()
    with _standard_error_dropped():  # torch warns that its collectives are replaced
        library = ctypes.CDLL(str(path))
    library.simulated_heap_offset.restype = library.simulated_pinned_bytes.restype = _SIZE
    library.simulated_device_pointer.restype = _POINTER
    library.simulated_started.restype = ctypes.c_bool
    library.simulated_install(devices, _SIZE(memory))
    torch._register_device_module(NAME, _device_module(library, devices))
    torch.utils.generate_methods_for_privateuse1_backend()
    dist.Backend.default_device_backend_map[NAME] = "gloo"
    dist.Backend.backend_capability["gloo"].append(NAME)
    torch.library.impl("aten::convolution_overrideable", "PrivateUse1", _convolution)
    torch.library.impl("aten::convolution_backward_overrideable", "PrivateUse1", _convolution_backward)
    DRIVERS[NAME] = Driver(library)


def driver():
    return DRIVERS[NAME]


def contexts():
    """The devices that this process has selected or used."""
    return {
        index for index in range(torch.accelerator.device_count()) if driver().library.simulated_contexts() >> index & 1
    }


def host_waits():
    """How often the host has waited for a device."""
    return driver().library.simulated_host_waits()


def pinned_bytes():
    return driver().library.simulated_pinned_bytes()


def _convolution(inputs, weight, bias, *settings):
    """torch sends these two to no fallback. They go by the host, and so count as waits."""
    return torch.convolution(inputs.cpu(), weight.cpu(), None if bias is None else bias.cpu(), *settings).to(
        inputs.device
    )


def _convolution_backward(of_output, inputs, weight, *settings):
    gradients = torch.ops.aten.convolution_backward(
        of_output.cpu(), inputs.cpu(), weight.cpu(), [len(weight)], *settings
    )
    return tuple(None if each is None else each.to(inputs.device) for each in gradients)


def _device_module(library, devices):
    """What `torch.cuda` is for CUDA."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=library.simulated_started,
        is_bf16_supported=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: devices,
        get_device_name=lambda device=None: "a simulated accelerator",
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        Stream=torch.Stream,
        Event=torch.Event,
        stream=_on_stream,
        manual_seed_all=lambda seed: None,  # it draws from the CPU's generator
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


@contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


@contextmanager
def _standard_error_dropped():
    kept = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
