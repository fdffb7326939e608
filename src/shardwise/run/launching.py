"""Choose what starts the workers, and where."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardwise.config.sections import Config
from shardwise.rl.workers import ray_cluster
from shardwise.rl.workers.local import LocalProcess
from shardwise.rl.workers.placement import Placement, place
from shardwise.rl.workers.workers import Launcher
from shardwise.weights import device


class Site(NamedTuple):
    launcher: Launcher
    placement: Placement


@contextmanager
def open_backend(config: Config) -> Iterator[Site]:
    def placed(hosts: int, accelerators: int) -> Placement:
        generator, colocate = config.generator, False if config.rollout.ahead else config.launch.colocate
        layout = config.trainer.ranks, generator.replicas, generator.tp
        return place(*layout, hosts, accelerators, colocate, config.launch.oversubscribe)

    if config.launch.backend == "local":
        yield Site(LocalProcess, placed(1, device.count()))
        return
    with ray_cluster.connect(config.launch) as cluster:
        placement = placed(cluster.hosts, cluster.accelerators)
        cluster.reserve(placement.devices_by_host)
        yield Site(cluster.launch, placement)
