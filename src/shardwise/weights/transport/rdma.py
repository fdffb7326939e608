"""Which of this host's RDMA devices a process can use."""

import contextlib
import os
from pathlib import Path


def usable_devices(root: Path = Path("/")) -> list[str]:
    """The names of the devices that UCX could read through.

    The kernel lists a device also when its ports are down, and in a container that was not given its node in /dev.
    """
    usable = []
    for verbs in sorted(root.glob("sys/class/infiniband_verbs/uverbs*")):
        with contextlib.suppress(OSError):  # a device that cannot be looked at cannot be used
            name = (verbs / "ibdev").read_text().strip()
            device = root / "sys/class/infiniband" / name
            can_open = os.access(root / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK)
            if can_open and _has_active_port(device) and not _is_efa(device):
                usable.append(name)
    return usable


def _has_active_port(device: Path) -> bool:
    return any(state.read_text().split()[-1:] == ["ACTIVE"] for state in device.glob("ports/*/state"))


def _is_efa(device: Path) -> bool:
    """NIXL drives AWS's adapters through libfabric, and we create only its UCX back end."""
    return (device / "device/driver").resolve().name == "efa"
