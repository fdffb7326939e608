"""Host memory that an accelerator copies from and to by itself, while the host does something else."""

import contextlib
import logging
import mmap
import os
import sys
from collections.abc import Callable

import torch

from shardwise.base.sizes import format_bytes
from shardwise.weights.device.choice import HOST
from shardwise.weights.device.driver import DRIVERS

log = logging.getLogger(__name__)


class PinnableMapping(mmap.mmap):
    """Mapped memory that can be page-locked. It then stays so until it is unmapped."""

    pinned = False
    _unpin: Callable[[], None]
    _pinned_by: int

    def pin(self, address: int, beside: torch.device, *, read_only: bool = False) -> str | None:
        """Page-lock all of it, given its address. Returns why not, if the system refuses."""
        if beside.type not in DRIVERS:
            return f"{beside.type} devices cannot pin mapped memory"
        try:
            self._unpin = DRIVERS[beside.type].pin(address, len(self), beside, read_only=read_only)
        except (OSError, RuntimeError) as error:
            return str(error)
        self.pinned, self._pinned_by = True, os.getpid()
        return None

    def __del__(self) -> None:
        # Not a weak reference's callback: that would come after the pages are unmapped.
        if self.pinned and not sys.is_finalizing() and self._pinned_by == os.getpid():
            with contextlib.suppress(RuntimeError):  # the device has failed, which its next use will say
                self._unpin()


@torch.inference_mode(False)
def pinned_bytes(nbytes: int, beside: torch.device) -> torch.Tensor:
    """Exactly that much pinned memory. torch's own allocator would round it up to a power of two."""
    if beside.type not in DRIVERS or not nbytes:
        return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=nbytes > 0)
    # Shared, because a fork would leave the accelerator with the old copy of a private page that is then written.
    mapping = PinnableMapping(-1, nbytes, flags=mmap.MAP_SHARED)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    if refusal := mapping.pin(memory.data_ptr(), beside):
        log.warning("cannot pin %s of host memory, so copies through it are slower: %s", format_bytes(nbytes), refusal)
    return memory
