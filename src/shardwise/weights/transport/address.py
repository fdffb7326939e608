"""Where a process listens, and whether that is this host."""

import ipaddress
import os
import socket
from functools import cache
from pathlib import Path

import msgspec
import psutil

from shardwise.errors import InputError, SyncError

SECRET_VARIABLE = "SHARDWISE_SECRET"
IP_VARIABLE = "SHARDWISE_HOST_IP"  # set for its workers by a launcher that spans hosts
REVISION = 1  # adds coded deltas, parts of a route, and leases that outlast a pull
_SHORTEST_SECRET = 16


class Endpoint(msgspec.Struct, frozen=True, array_like=True):
    """How to reach one holder's server."""

    token: str  # unique to that server; also the name of its Unix socket
    host_id: str
    ip: str  # empty if it listens on every address of the catalog's host
    port: int
    devices: tuple[str, ...] = ()  # the accelerators that its pieces lie on
    rdma: bool = False
    group_rank: int | None = None
    revision: int = 0  # of what it can be asked for; the first release sends none

    @property
    def local(self) -> bool:
        return self.host_id == host_id()


def kernel_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError as error:
        raise SyncError(f"cannot read {error.filename}: {error.strerror}") from None


@cache
def host_id() -> str:
    """Processes share a host if they can reach each other's Unix sockets: one kernel, one network namespace."""
    return f"{kernel_id()}/{Path('/proc/self/ns/net').stat().st_ino}"


def own_ip() -> str:
    return os.environ.get(IP_VARIABLE, "127.0.0.1")


def parse(address: str) -> tuple[str, int]:
    """The IP address and port in `host:port`."""
    host, _, port = str(address).rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"address {address!r} must look like 127.0.0.1:7700")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"address {address!r}: cannot resolve {host}: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), int(port)


def join(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def is_wildcard(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_unspecified


def interface_ip(interface: str) -> str:
    """The address of a network interface, which may be given by its name or by that address."""
    known = _interfaces()
    if known.get(interface):
        return known[interface][0]
    if any(interface in ips for ips in known.values()):
        return interface
    raise InputError(f"interface {interface!r} has no address here; choose from {', '.join(filter(known.get, known))}")


def interface_name(ip: str) -> str | None:
    return next((name for name, ips in _interfaces().items() if ip in ips), None)


def secret_for(secret: str | bytes | None, *ips: str | None) -> bytes:
    """The shared secret, which only loopback may go without."""
    secret = secret or os.environ.get(SECRET_VARIABLE, "")
    exposed = [ip for ip in ips if ip and not ipaddress.ip_address(ip).is_loopback]
    if exposed and len(secret) < _SHORTEST_SECRET:
        raise InputError(
            f"{exposed[0]} is not a loopback address, so every process needs the same secret of at least "
            f"{_SHORTEST_SECRET} characters: pass secret= or set {SECRET_VARIABLE}"
        )
    return secret.encode() if isinstance(secret, str) else secret


def _interfaces() -> dict[str, list[str]]:
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
