"""The same run on real Ray clusters, in network namespaces with no route out."""

import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.support.clusters import Cluster
from tests.support.runs import alive
from tests.sync.support import until

BASE = ("run.steps=60", "trainer.ranks=2", "checkpoint.every=2", "optim.lr=3e-4")


@contextmanager
def driving(runs, host, cluster, *settings):
    environment = [f"HOME={runs.root}", *([cluster.token] if cluster else [])]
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
