"""Hosts as network namespaces on one bridge, with no route out."""

import ctypes
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

SECRET = "a secret for the test hosts"
_CLONE_NEWNET = 0x40000000


class NotPermittedError(Exception):
    pass


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True, timeout=30).stdout


class Host(NamedTuple):
    name: str
    ip: str

    def enter(self):
        """Move this process, which must have no other thread yet, onto the host."""
        with Path(f"/run/netns/{self.name}").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")
        os.environ.update(SHARDWISE_SECRET=SECRET, GLOO_SOCKET_IFNAME="eth0")

    def command(self, *arguments):
        environment = [f"SHARDWISE_SECRET={SECRET}", "GLOO_SOCKET_IFNAME=eth0"]
        return ["ip", "netns", "exec", self.name, "env", *environment, *map(str, arguments)]

    def bytes_sent(self):
        return json.loads(_run(f"ip -n {self.name} -j -s link show eth0"))[0]["stats64"]["tx"]["bytes"]

    def packets_with_no_route(self):
        """How often anything here has tried to reach an address beyond the tests' hosts."""
        names, counts, *_ = map(str.split, _run(f"ip netns exec {self.name} cat /proc/net/snmp").splitlines())
        return int(counts[names.index("OutNoRoutes")])

    def set_link(self, state):
        _run(f"ip -n {self.name} link set eth0 {state}")

    def shape(self, rate):
        _run(f"tc -n {self.name} qdisc replace dev eth0 root tbf rate {rate} burst 1mb latency 50ms")


class Network:
    def __init__(self, count):
        prefix = f"shardwise-{os.getpid()}-{os.urandom(2).hex()}"
        self._switch = f"{prefix}-switch"
        self.hosts = [Host(f"{prefix}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
        try:
            _run(f"ip netns add {self._switch}")
        except (OSError, subprocess.CalledProcessError) as error:
            raise NotPermittedError(getattr(error, "stderr", None) or error) from None

    def __enter__(self):
        _run(f"ip -n {self._switch} link add bridge0 up type bridge")
        for index, (name, ip) in enumerate(self.hosts):
            _run(f"ip netns add {name}")
            _run(f"ip -n {self._switch} link add port{index} type veth peer name eth0 netns {name}")
            _run(f"ip -n {self._switch} link set port{index} master bridge0 up")
            _run(f"ip -n {name} address add {ip}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
        return self

    def __exit__(self, *_):
        for name in (self._switch, *(host.name for host in self.hosts)):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)
