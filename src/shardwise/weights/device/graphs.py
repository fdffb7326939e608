"""CUDA graphs: record the kernels of a step once, and then launch them all with one call."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

Step = Callable[[], None]


def available(on: torch.device) -> bool:
    return on.type == "cuda"


class Recorder:
    """Its graphs share the memory of their temporaries, so a step must leave its results in older tensors."""

    def __init__(self, on: torch.device) -> None:
        self._on = on
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, step: Step) -> Step:
        """Run `step` once, and return what repeats its work on the same addresses."""
        graph, stream, usual = torch.cuda.CUDAGraph(), _recording_stream(self._on), torch.cuda.current_stream(self._on)
        stream.wait_stream(usual)
        try:
            with torch.cuda.stream(stream):
                # This compiles kernels and makes workspaces. It also finds a step that reads from the device
                # before the capture does: torch's allocator does not recover from a capture that CUDA broke off.
                with refusing_to_wait(self._on):
                    step()
                self._capture(graph, step)
        finally:
            usual.wait_stream(stream)
        return graph.replay

    def _capture(self, graph: torch.cuda.CUDAGraph, step: Step) -> None:
        """`torch.cuda.graph` would wait for the device and empty the allocator's caches each time."""
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        collects = gc.isenabled()
        gc.disable()  # freeing an old graph would break off the capture
        try:
            step()
        finally:
            if collects:
                gc.enable()
            graph.capture_end()


@contextmanager
def refusing_to_wait(on: torch.device) -> Iterator[None]:
    """Inside, an operation that makes the host wait for a CUDA device raises a `RuntimeError`."""
    if not available(on):
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def _recording_stream(on: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded, and cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(on)
