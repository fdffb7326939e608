"""Meet in a `torch.distributed` store that listens on one address only."""

import socket
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore


def open_store(ip: str, port: int, *, host: bool, timeout: float) -> TCPStore:
    """Left to itself, torch would listen on every interface. The host may pass port 0, and read `.port`."""
    wait = timedelta(seconds=timeout)
    if not host:
        return TCPStore(ip, port, timeout=wait)
    listener = socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(ip, port, is_master=True, timeout=wait, wait_for_workers=False, master_listen_fd=listener.detach())
