"""Choose what starts the workers, and where."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardwise.config.sections import Config
from shardwise.config.sources import sources_of
from shardwise.rl.workers import ray_cluster
from shardwise.rl.workers.local import LocalProcess
from shardwise.rl.workers.placement import Placement, place
from shardwise.rl.workers.workers import Launcher
from shardwise.weights import device


class Site(NamedTuple):
    launcher: Launcher
    placement: Placement


@contextmanager
def open_site(config: Config, *, trains: bool = True, samples: bool = True) -> Iterator[Site]:
    """Join the cluster if there is one, and find seats for a trainer if it `trains` and a generator if it `samples`."""

    def placed(hosts: int, accelerators: int) -> Placement:
        ranks = config.trainer.ranks if trains else 0
        replicas, tp = (config.generator.replicas, config.generator.tp) if samples else (0, 1)
        colocate = config.launch.colocate if trains and samples and not config.rollout.ahead else False
        return place(ranks, replicas, tp, hosts, accelerators, colocate, config.launch.oversubscribe)

    if config.launch.backend == "local":
        yield Site(LocalProcess, placed(1, device.count()))
        return
    judges_keys = {source.config.judge.key_variable for source in sources_of(config).values()}
    with ray_cluster.connect(config.launch, judges_keys) as cluster:
        placement = placed(cluster.hosts, cluster.accelerators)
        cluster.reserve(placement.devices_by_host)
        yield Site(cluster.launch, placement)
