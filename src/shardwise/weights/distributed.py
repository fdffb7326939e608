"""Meet in a `torch.distributed` store that is open no wider than it must be."""

import ipaddress
import os
import socket
from datetime import timedelta

from torch._C._distributed_c10d import FileStore, Store, TCPStore

from shardwise.base.memory import nameless_file
from shardwise.errors import RunError


def host_store(ip: str, timeout: float) -> tuple[Store, str]:
    """And where the others find it. On loopback it is a nameless file, as torch asks DNS about every socket's name."""
    if ipaddress.ip_address(ip).is_loopback:
        try:
            place = f"/proc/{os.getpid()}/fd/{nameless_file('shardwise-store')}"
        except OSError as error:
            raise RunError(f"cannot make the file in which the ranks meet: {error.strerror}") from None
        return join_store(place, timeout), place
    store = open_store(ip, 0, host=True, timeout=timeout)
    return store, f"{ip} {store.port}"


def join_store(place: str, timeout: float) -> Store:
    if not place.startswith("/"):
        ip, port = place.split()
        return open_store(ip, int(port), host=False, timeout=timeout)
    store = FileStore(place, -1)
    store.set_timeout(timedelta(seconds=timeout))
    return store


def open_store(ip: str, port: int, *, host: bool, timeout: float) -> TCPStore:
    """Left to itself, torch would listen on every interface. The host may pass port 0, and read `.port`."""
    wait = timedelta(seconds=timeout)
    if not host:
        return TCPStore(ip, port, timeout=wait)
    try:
        listener = socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    except OSError as error:
        raise RunError(f"cannot listen on {ip} for the other ranks: {error.strerror}") from None
    port = listener.getsockname()[1]
    return TCPStore(ip, port, is_master=True, timeout=wait, wait_for_workers=False, master_listen_fd=listener.detach())
