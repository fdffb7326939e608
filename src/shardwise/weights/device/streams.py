"""Queue work on an accelerator, and wait for it. With no accelerator given, nothing here does anything."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from shardwise.weights.device.choice import HOST


def accelerators(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """The accelerators on which these tensors lie."""
    return {tensor.device for tensor in tensors} - {HOST}


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for the work of every stream on these accelerators."""
    for device in devices:
        torch.accelerator.synchronize(device)


def finish_copies(devices: Iterable[torch.device]) -> None:
    """Wait for what this thread has queued on these accelerators."""
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


class Mark:
    """What this thread has queued on these accelerators so far. It can be awaited while more is queued."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._events = [torch.accelerator.current_stream(device).record_event() for device in devices]

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()


@contextmanager
def beside_compute(devices: Iterable[torch.device]) -> Iterator[None]:
    """Queue this thread's work on streams of its own, so that it overlaps with the default ones'.

    It is for threads that we started, as it leaves one of these accelerators selected.
    """
    with ExitStack() as stack:
        for device in devices:
            # A new thread starts on accelerator 0, and leaving a stream would return to it and open a context there.
            torch.accelerator.set_device_index(device)
            stack.enter_context(torch.Stream(device))
        yield


def upload(tensor: torch.Tensor, on: torch.device) -> torch.Tensor:
    """A small host tensor on `on`. The host does not wait for the accelerator, as it would for pageable memory."""
    if on == HOST or not tensor.is_cpu:
        return tensor.to(on)
    return tensor.pin_memory().to(on, non_blocking=True)
