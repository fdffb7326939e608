"""What torch has no device-neutral call for. An accelerator with no driver here is pinned by torch, and not shared."""

from collections.abc import Callable
from typing import Protocol

import torch

from shardwise.weights.device.cuda import Cuda


class Driver(Protocol):
    """Its methods raise `RuntimeError` or `OSError` when the system refuses."""

    def identity(self, device: torch.device) -> str:
        """A name for the device that is the same in every process, which its index is not."""

    def reaches(self, device: torch.device, other: torch.device) -> bool:
        """Whether kernels on `device` can read the memory of `other`."""

    def pin(self, address: int, nbytes: int, device: torch.device, *, read_only: bool) -> Callable[[], None]:
        """Page-lock mapped host memory for every device. Returns what undoes it."""

    def export(self, storage: torch.UntypedStorage) -> tuple[bytes, int, Callable[[], None]]:
        """A handle of the allocation that holds `storage`, its offset in that, and what to call once after use."""

    def open(self, handle: bytes, offset: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        """Map another process's allocation as memory of `device`."""

    def collect(self) -> None:
        """Give the allocator the blocks that were freed while they were exported."""


DRIVERS: dict[str, Driver] = {"cuda": Cuda()}
