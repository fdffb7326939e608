"""Workers on a Ray cluster. One actor on each node starts them just as the local launcher does, and relays their calls.

So a worker is the same process under both, and may have an interpreter that has no Ray. Weights never pass through Ray.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.base import extras, threads
from shardwise.base.wire import Channel
from shardwise.errors import InputError, RunError, ShardwiseError
from shardwise.rl.workers.local import LocalProcess
from shardwise.rl.workers.messages import MAX_CALL_BYTES
from shardwise.rl.workers.preemption import PreemptedError, check_for_preemption
from shardwise.rl.workers.remote import Spec
from shardwise.rl.workers.settings import LaunchSettings
from shardwise.weights.transport import address as addresses

_BYTES_AT_ONCE = 1 << 20
_POLL_SECONDS = 0.5
_KILL_SECONDS = 5.0
_ACCELERATORS = ("GPU", "NPU")
_NO_ACCELERATORS = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
_PASSED_ON = ("NCCL_", "HCCL_", "GLOO_", "UCX_", "NIXL_", "VLLM_", "TORCH", "PYTORCH_", "TRITON_", "CUBLAS_")
_OF_ONE_HOST = ("_SOCKET_IFNAME", "_HOST_IP", "_NET_DEVICES")
_OWN_TOKEN = secrets.token_hex(32)  # for the clusters that this process starts; Ray reads only one

log = logging.getLogger(__name__)


class NodeAgent:
    """The actor. Its workers end with it, and it ends with the driver."""

    def __init__(self, secret: str, from_driver: dict[str, str], hide_accelerators: bool) -> None:
        """What this node's own environment sets comes before `from_driver`."""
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
        for name, value in from_driver.items():
            os.environ.setdefault(name, value)
        if hide_accelerators:
            os.environ.update(_NO_ACCELERATORS)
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
        try:
            ours, self._relayed = socket.socketpair()
        except OSError as error:
            raise RunError(f"cannot start {spec.name}: {error.strerror}") from None
        self.channel = Channel(ours, spec.name, MAX_CALL_BYTES)
        failures = threads.Failures(self._give_up)
        for relay in (self._relay_calls, self._relay_answers):
            threads.start("relay", self._guarded, relay, errors_to=failures)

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

    def _guarded(self, relay: Callable[[], None]) -> None:
        try:
            relay()
        except self._ray.exceptions.RayError as error:  # first, as some are also an `OSError`
            self._ending = self._ending or f"was lost with its node ({type(error).__name__})"
        except OSError:
            pass  # the driver has closed its end

    def _give_up(self, error: ShardwiseError) -> None:
        self._ending = self._ending or f"cannot be reached, as {error}"


class Cluster:
    """`hosts` nodes with `accelerators` each, which `reserve` then asks Ray for."""

    def __init__(self, ray: Any, settings: LaunchSettings, withheld: Collection[str], *, can_grow: bool) -> None:
        self._ray, self._settings, self._withheld = ray, settings, withheld
        self._secret = os.environ.get(addresses.SECRET_VARIABLE) or secrets.token_hex(16)
        self._agents: dict[int, Any] = {}
        self._group: Any = None
        # Waiting for nodes tells an autoscaler nothing. The placement group does, so it must come first.
        self._asks_first = can_grow and bool(settings.accelerators)
        nodes = self._alive() if self._asks_first else self._wait_for_nodes()
        self._resource = next((kind for kind in _ACCELERATORS if any(node.get(kind) for node in nodes)), "GPU")
        counts = [int(node.get(self._resource, 0)) for node in nodes]
        self.accelerators = max(counts) if settings.accelerators is None else settings.accelerators
        if self.accelerators:
            self.hosts = sum(count >= self.accelerators for count in counts)
        else:
            self.hosts = sum(bool(node.get("CPU")) for node in nodes)
        if self._asks_first:
            still_to_join = max(0, (settings.nodes or 0) - len(nodes))
            self.hosts = max(1, self.hosts + still_to_join)
        elif not self.hosts and self.accelerators:
            raise InputError(f"launch.accelerators is {self.accelerators}, but this host has {max(counts)}")
        elif not self.hosts:
            raise InputError("no node of the Ray cluster offers a CPU or an accelerator")
        if can_grow and settings.accelerators is None and not self.accelerators:
            log.warning(
                "no node that has joined the Ray cluster has an accelerator, so this run trains on CPUs. "
                "Set launch.accelerators to what each node will have, or to 0 if CPUs are meant"
            )

    def reserve(self, devices_by_host: list[int]) -> None:
        self._bundles = [
            {"CPU": 1, **({self._resource: count} if self.accelerators else {})} for count in devices_by_host
        ]
        self._group = self._ray.util.placement_group(self._bundles, strategy="SPREAD")
        key, seconds = ("timeout", self._settings.timeout) if self._asks_first else ("silence", self._settings.silence)
        deadline, announced = time.monotonic() + seconds, False
        while not self._group.wait(1):  # in whole seconds
            check_for_preemption()
            if time.monotonic() > deadline:
                raise RunError(f"Ray has not found {self._bundles} free in {seconds:g} s (launch.{key})")
            if not announced:
                log.info("waiting up to %g s for Ray to find %s", seconds, self._bundles)
                announced = True

    def launch(self, spec: Spec) -> _RemoteProcess:
        """If a node has gone, Ray moves its bundle, and a new actor starts there."""
        ray, token, deadline = self._ray, secrets.token_hex(8), time.monotonic() + 2 * self._settings.silence
        while (left := deadline - time.monotonic()) > 0:
            check_for_preemption()  # which may be why a node has gone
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

    def _alive(self) -> list[dict[str, float]]:
        """The resources of each node that is alive."""
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def _wait_for_nodes(self) -> list[dict[str, float]]:
        wanted, seconds = self._settings.nodes or 1, self._settings.timeout
        deadline = time.monotonic() + seconds
        while len(nodes := self._alive()) < wanted:
            check_for_preemption()
            if time.monotonic() > deadline:
                raise RunError(f"launch.nodes is {wanted}, but only {len(nodes)} joined in {seconds:g} s")
            time.sleep(_POLL_SECONDS)
        return nodes

    def _new_agent(self, host: int) -> Any:
        bundle = dict(self._bundles[host])
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, host)
        options = {"num_cpus": bundle.pop("CPU"), "num_gpus": bundle.pop("GPU", 0), "resources": bundle}
        actor = self._ray.remote(NodeAgent).options(**options, scheduling_strategy=strategy, max_concurrency=256)
        return actor.remote(self._secret, _variables_for_workers(self._withheld), self._settings.accelerators == 0)


@contextlib.contextmanager
def connect(settings: LaunchSettings, withheld: Collection[str] = ()) -> Iterator[Cluster]:
    """`withheld` names environment variables that hold secrets, and are sent to no host."""
    extras.require("ray", "ray", "launch.backend=ray")
    address = _address(settings)
    with contextlib.ExitStack() as stack:
        quiet = {"RAY_USAGE_STATS_ENABLED": "0"}
        # Ray would find its own address through a public DNS server.
        stack.enter_context(_environment(quiet if address else {**quiet, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}))
        import ray

        can_grow = bool(address) or ray.is_initialized()
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            with _keeping_sigterm():
                if address:
                    _join(ray, address)
                else:
                    _start_locally(ray, stack)
        cluster = Cluster(ray, settings, withheld, can_grow=can_grow)
        stack.callback(cluster.release)
        yield cluster


def _address(settings: LaunchSettings) -> str | None:
    """Ray also reads its variable when it is given `auto`."""
    key, address = "launch.address", settings.address
    if address in (None, "auto") and os.environ.get("RAY_ADDRESS"):
        key, address = "RAY_ADDRESS", os.environ["RAY_ADDRESS"]
    if address and "://" in address:
        raise InputError(
            f"{key} is {address}, which is for Ray's client or its job API. Run this on a node of the cluster, "
            "with launch.address set to the head's own address, such as 10.0.0.1:6379"
        )
    return settings.address or address


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` installs a handler that exits at once, with the signal's number, so nothing would be saved."""
    if threading.current_thread() is not threading.main_thread():  # where it leaves the handler alone
        yield
        return
    ours = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit as leaving:
        if leaving.code == signal.SIGTERM:
            raise PreemptedError("pre-empted by SIGTERM while Ray started. Run the same command to go on") from None
        raise
    finally:
        if ours is not None:  # else it was not set from Python
            signal.signal(signal.SIGTERM, ours)


def _variables_for_workers(withheld: Collection[str]) -> dict[str, str]:
    """The driver's settings for the libraries that workers use, which local workers inherit by themselves."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PASSED_ON) and not name.endswith(_OF_ONE_HOST) and name not in withheld
    }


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
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
