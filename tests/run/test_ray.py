"""The same run on real Ray clusters, in network namespaces with no route out."""

import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from shardwise.errors import InputError
from shardwise.rl.workers import ray_cluster
from shardwise.rl.workers.preemption import PreemptedError, Preemption
from shardwise.rl.workers.remote import Spec
from shardwise.rl.workers.settings import LaunchSettings
from tests.support.clusters import NO_DISCOVERY, Cluster
from tests.support.processes import Process
from tests.support.runs import alive
from tests.sync.support import until

BASE = ("run.steps=60", "trainer.ranks=2", "checkpoint.every=2", "optim.lr=3e-4")


@contextmanager
def driving(runs, host, cluster, *settings):
    environment = [f"HOME={runs.root}", *([cluster.token, NO_DISCOVERY] if cluster else [])]
    command = host.command(*environment, *runs.command("run", *settings, *(cluster.settings if cluster else ())))
    with (
        (runs.root / "err").open("w") as errors,
        subprocess.Popen(command, stderr=errors) as driver,
    ):
        try:
            yield driver
        finally:
            driver.kill()
            print((runs.root / "err").read_text())


def until_step(runs, driver, step):
    until(lambda: len(runs.lines("run")) >= step or driver.poll() is not None, 150)
    assert driver.poll() is None


def assert_as_undisturbed(runs, expected):
    assert [line["reward/mean"] for line in runs.lines("run")] == [line["reward/mean"] for line in expected]
    assert runs.lines("run")[-1]["grad_norm"] == pytest.approx(expected[-1]["grad_norm"], rel=1e-2)


def test_a_cluster_that_it_starts_itself_reaches_for_no_other_address(runs, undisturbed, hosts):
    before = hosts[0].packets_with_no_route()
    with driving(runs, hosts[0], None, "launch.backend=ray", "launch.colocate=true") as driver:
        until_step(runs, driver, 1)
        started = psutil.Process(driver.pid).children(recursive=True)
        assert driver.wait(60) == 0
    assert_as_undisturbed(runs, undisturbed()[0])
    assert hosts[0].packets_with_no_route() == before
    until(lambda: not alive(started), 10)


def test_sigterm_saves_the_run(runs, hosts):
    with driving(runs, hosts[0], None, "launch.backend=ray", "run.steps=99999", "checkpoint.every=0") as driver:
        until_step(runs, driver, 1)
        driver.terminate()
        assert driver.wait(60) == 75
    assert runs.steps_saved("run") == [len(runs.lines("run"))]


@pytest.mark.timeout(600)
def test_every_node_is_killed_and_the_run_goes_on_elsewhere(runs, undisturbed, hosts):
    with Cluster(hosts[:2]) as cluster, driving(runs, hosts[0], cluster, *BASE) as driver:
        until_step(runs, driver, 5)
        placed = {name: host for name, (host, _) in cluster.workers().items()}
        assert placed["trainer rank 0"] == placed["trainer rank 1"] != placed["generator 0"]
        assert placed["trainer rank 0"].bytes_sent() > 4 * runs.lines("run")[0]["sync/bytes"]
        driver.kill()
        cluster.kill(*cluster.hosts)
    with Cluster([hosts[3], hosts[2], hosts[1]]) as cluster:
        with driving(runs, hosts[3], cluster, *BASE) as driver:
            until_step(runs, driver, len(runs.lines("run")) + 3)
            workers = cluster.workers().values()
            assert len({host for host, _ in workers}) == 3
            driver.kill()
            until(lambda: not alive([process for _, process in workers]), 20)
        with driving(runs, hosts[3], cluster, *BASE) as driver:
            assert driver.wait(150) == 0
    assert_as_undisturbed(runs, undisturbed(*BASE)[0])


def test_a_partition_ends_in_an_error_that_names_the_worker(runs, hosts):
    settings = ["run.steps=99999", "launch.silence=8"]
    with Cluster(hosts[:2]) as cluster, driving(runs, hosts[0], cluster, *settings) as driver:
        until_step(runs, driver, 2)
        (name,) = (name for name, (host, _) in cluster.workers().items() if host == hosts[1])
        hosts[1].set_link("down")
        try:
            until(lambda: f"{name} has been silent for 8 s" in (runs.root / "err").read_text(), 25)
            assert driver.wait(60) == 1
        finally:
            hosts[1].set_link("up")
    assert f"{name} cannot be started: its node does not answer" in (runs.root / "err").read_text()


def environment_of_a_worker(cluster, name):
    process = cluster.launch(Spec(name, entry="builtins:object"))
    (worker,) = (each for each in psutil.process_iter(["cmdline"]) if name in (each.info["cmdline"] or ()))
    environment = worker.environ()
    process.kill()
    return environment


def use_a_node_with_two_gpus():
    """The first connection starts a cluster on loopback, and the others find it there."""

    def joined(**settings):
        return ray_cluster.connect(LaunchSettings(backend="ray", **settings), ["VLLM_API_KEY"])

    os.environ.update(RAY_OVERRIDE_RESOURCES='{"GPU": 2}', CUDA_VISIBLE_DEVICES="0,1")
    with Preemption().listening(), joined(), joined(nodes=3, accelerators=8) as growing:
        import ray

        os.environ.update(NCCL_DEBUG="WARN", NCCL_SOCKET_IFNAME="only-here", UNRELATED="1")  # after the node's start
        os.environ["VLLM_API_KEY"] = "a judge's"
        assert (growing.hosts, growing.accelerators) == (2, 8)  # the node that is there is too small to count on

        with joined() as cluster:
            assert (cluster.hosts, cluster.accelerators) == (1, 2)
            cluster.reserve([2])
            seen = environment_of_a_worker(cluster, f"worker of {os.getpid()}")
        assert sorted(seen["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"], seen["CUDA_VISIBLE_DEVICES"]
        assert seen["NCCL_DEBUG"] == "WARN"
        assert seen["NCCL_SOCKET_IFNAME"] == "lo"
        assert not seen.keys() & {"UNRELATED", "VLLM_API_KEY"}

        with joined(accelerators=0) as on_cpus:
            assert (on_cpus.hosts, on_cpus.accelerators) == (1, 0)
            on_cpus.reserve([1])
            assert environment_of_a_worker(on_cpus, f"other worker of {os.getpid()}")["CUDA_VISIBLE_DEVICES"] == ""

        os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(PreemptedError, match=r"^pre-empted by SIGTERM$"):
            growing.reserve([8])  # which would wait for an hour
        return [group["bundles"] for group in ray.util.placement_group_table().values() if group["state"] == "PENDING"]


def test_stated_accelerators_are_asked_for_at_once_and_workers_get_the_drivers_variables(hosts):
    before = hosts[0].packets_with_no_route()
    with Process(hosts[0]) as driver:
        demand = driver.start(use_a_node_with_two_gpus).result(90)
    assert demand == [{0: {"CPU": 1, "GPU": 8}}]  # which is what an autoscaler is told
    assert hosts[0].packets_with_no_route() == before


@pytest.mark.parametrize("given", [None, "auto"])
@pytest.mark.parametrize("scheme", ["ray", "http"])
def test_the_address_of_rays_client_or_job_api_is_told_apart(monkeypatch, given, scheme):
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}://127.0.0.1:10001")
    with pytest.raises(InputError, match=f"RAY_ADDRESS is {scheme}://.*the head's own address"):
        ray_cluster._address(LaunchSettings(backend="ray", address=given))


def test_the_failure_of_a_relay_ends_its_worker(monkeypatch):
    import ray

    monkeypatch.setattr(ray_cluster._RemoteProcess, "_relay_answers", lambda _: {}["on purpose"])
    process = ray_cluster._RemoteProcess(ray, None, Spec("worker"), "")
    until(process.ending)
    process.channel.close()
    assert "'relay' failed" in process.ending()
    assert "KeyError: 'on purpose'" in process.ending()
