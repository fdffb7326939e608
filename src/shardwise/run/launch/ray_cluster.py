"""Workers on a Ray cluster. One actor on each node starts them just as the local launcher does, and relays their calls.

So a worker is the same process under both, and may have an interpreter that has no Ray. Weights never pass through Ray.
"""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise import extras
from shardwise.errors import InputError, RunError
from shardwise.run.config import LaunchSettings
from shardwise.run.launch.local import LocalProcess
from shardwise.run.launch.messages import MAX_CALL_BYTES
from shardwise.run.launch.workers import Spec
from shardwise.transport import address as addresses
from shardwise.wire import Channel

_BYTES_AT_ONCE = 1 << 20
_POLL_SECONDS = 0.5
_KILL_SECONDS = 5.0
_ACCELERATORS = ("GPU", "NPU")
_OWN_TOKEN = secrets.token_hex(32)  # for the clusters that this process starts; Ray reads only one

log = logging.getLogger(__name__)


class Agent:
    """The actor. Its workers end with it, and it ends with the driver."""

    def __init__(self, secret: str) -> None:
        import ray

        ip = ray.util.get_node_ip_address()
        interface = addresses.interface_name(ip) or "lo"
        self._environment = {
            addresses.IP_VARIABLE: ip,
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
        }
        self._processes: dict[str, LocalProcess] = {}
        os.environ[addresses.SECRET_VARIABLE] = secret
        if os.environ.get("OMP_NUM_THREADS") == "1":  # Ray's, for an actor that asked for one core
            del os.environ["OMP_NUM_THREADS"]

    def start(self, token: str, spec: Spec) -> None:
        self._processes[token] = LocalProcess(replace(spec, environment=self._environment | spec.environment))

    def send(self, token: str, data: bytes) -> None:
        with contextlib.suppress(OSError, KeyError):  # `receive` tells how it ended
            self._processes[token].channel.socket.sendall(data)

    def receive(self, token: str) -> bytes | str:
        """What the worker has written, if anything; or how it ended."""
        if (process := self._processes.get(token)) is None:
            return "was stopped"
        with contextlib.suppress(OSError, ValueError):
            if process.channel.readable(_POLL_SECONDS) and (data := process.channel.socket.recv(_BYTES_AT_ONCE)):
                return data
        return process.ending() or b""

    def kill(self, token: str) -> None:
        if process := self._processes.pop(token, None):
            process.kill()
            process.channel.close()


class _RemoteProcess:
    def __init__(self, ray: Any, agent: Any, spec: Spec, token: str) -> None:
        self._ray, self._agent, self._token = ray, agent, token
        self._ending: str | None = None
        ours, self._relayed = socket.socketpair()
        self.channel = Channel(ours, spec.name, MAX_CALL_BYTES)
        for relay in (self._relay_calls, self._relay_answers):
            threading.Thread(target=self._guarded, args=[relay], name="shardwise-relay", daemon=True).start()

    def ending(self) -> str | None:
        return self._ending

    def kill(self) -> None:
        self._ending = self._ending or "was stopped"
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._agent.kill.remote(self._token), timeout=_KILL_SECONDS)

    def _relay_calls(self) -> None:
        with self._relayed:
            while data := self._relayed.recv(_BYTES_AT_ONCE):
                self._get(self._agent.send.remote(self._token, data))

    def _relay_answers(self) -> None:
        while isinstance(received := self._get(self._agent.receive.remote(self._token)), bytes):
            self._relayed.sendall(received)
        self._ending = self._ending or received

    def _get(self, reference: Any) -> Any:
        """A worker that is cut off is given up for its silence, and this wait must end with it."""
        while not self._ending:
            with contextlib.suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(reference, timeout=2 * _POLL_SECONDS)
        return None

    def _guarded(self, relay: Any) -> None:
        try:
            relay()
        except OSError:
            pass  # the driver has closed its end
        except self._ray.exceptions.RayError as error:
            self._ending = self._ending or f"was lost with its node ({type(error).__name__})"


class Cluster:
    def __init__(self, ray: Any, settings: LaunchSettings) -> None:
        self._ray, self._settings = ray, settings
        self._secret = os.environ.get(addresses.SECRET_VARIABLE) or secrets.token_hex(16)
        self._agents: dict[int, Any] = {}
        self._group: Any = None
        deadline = time.monotonic() + settings.timeout
        while len(nodes := [node["Resources"] for node in ray.nodes() if node["Alive"]]) < (settings.nodes or 1):
            if time.monotonic() > deadline:
                raise RunError(
                    f"launch.nodes is {settings.nodes}, but only {len(nodes)} joined in {settings.timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)
        self._resource = next((kind for kind in _ACCELERATORS if any(node.get(kind) for node in nodes)), "CPU")
        counts = [int(node[self._resource]) for node in nodes if node.get(self._resource)]
        if not counts:
            raise InputError("no node of the Ray cluster offers a CPU or an accelerator")
        self.accelerators = 0 if self._resource == "CPU" else max(counts)
        self.hosts = counts.count(self.accelerators) if self.accelerators else len(counts)

    def reserve(self, devices_by_host: list[int]) -> None:
        self._bundles = [
            {"CPU": 1, **({self._resource: count} if self.accelerators else {})} for count in devices_by_host
        ]
        self._group = self._ray.util.placement_group(self._bundles, strategy="SPREAD")
        if not self._group.wait(self._settings.silence):
            raise RunError(f"Ray has not found {self._bundles} free in {self._settings.silence:g} s (launch.silence)")

    def launch(self, spec: Spec) -> _RemoteProcess:
        """If a node has gone, Ray moves its bundle, and a new actor starts there."""
        ray, token, deadline = self._ray, secrets.token_hex(8), time.monotonic() + 2 * self._settings.silence
        while (left := deadline - time.monotonic()) > 0:
            agent = self._agents.get(spec.host) or self._agents.setdefault(spec.host, self._new_agent(spec.host))
            try:
                ray.get(agent.start.remote(token, spec), timeout=left)
            except ray.exceptions.RayTaskError as error:
                raise RunError(f"cannot start {spec.name}: {error.cause}") from None
            except ray.exceptions.RayError:
                ray.kill(self._agents.pop(spec.host))
            else:
                return _RemoteProcess(ray, agent, spec, token)
        raise RunError(f"{spec.name} cannot be started: its node does not answer, and Ray has found no other")

    def release(self) -> None:
        if self._group is not None:
            self._ray.util.remove_placement_group(self._group)  # which ends its actors

    def _new_agent(self, host: int) -> Any:
        bundle = dict(self._bundles[host])
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, host)
        options = {"num_cpus": bundle.pop("CPU"), "num_gpus": bundle.pop("GPU", 0), "resources": bundle}
        actor = self._ray.remote(Agent).options(**options, scheduling_strategy=strategy, max_concurrency=256)
        return actor.remote(self._secret)


@contextlib.contextmanager
def connect(settings: LaunchSettings) -> Iterator[Cluster]:
    extras.require("ray", "ray", "launch.backend=ray")
    address = settings.address or os.environ.get("RAY_ADDRESS")
    with contextlib.ExitStack() as stack:
        quiet = {"RAY_USAGE_STATS_ENABLED": "0"}
        # Ray would find its own address through a public DNS server.
        stack.enter_context(_environment(quiet if address else {**quiet, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}))
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _join(ray, address) if address else _start_locally(ray, stack)
        cluster = Cluster(ray, settings)
        stack.callback(cluster.release)
        yield cluster


def _join(ray: Any, address: str) -> None:
    options = {}
    if address != "auto":
        try:  # Ray would try for minutes
            with socket.create_connection(addresses.parse(address), timeout=10) as connection:
                options["_node_ip_address"] = connection.getsockname()[0]
        except OSError as error:
            raise InputError(f"launch.address: no Ray cluster answers at {address}: {error}") from None
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"launch.address: cannot join a Ray cluster at {address}: {error}") from None


def _start_locally(ray: Any, stack: contextlib.ExitStack) -> None:
    """On loopback. Ray probes cloud metadata addresses if its home has no cluster file, or if it finds a TPU."""
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-", ignore_cleanup_errors=True)))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for_workers = {"env_vars": {"HOME": str(Path.home())}}
    token = {} if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} else {"RAY_AUTH_TOKEN": _OWN_TOKEN}
    with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), **token}):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},
            object_store_memory=256 << 20,
            runtime_env=for_workers,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
        )


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
