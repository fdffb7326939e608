from contextlib import closing

from shardwise import Publisher
from tests.support import states
from tests.support.processes import kept, results, spawned
from tests.sync import support

SHAPES = {"embed": (137, 70), "norm": (70,)}


def follow(address, rank, versions):
    support.open_subscriber(address, "columns", rank, 64, SHAPES, transport=("shm", "tcp")[rank % 2])
    with closing(kept.subscriber):
        return [support.pull(version, timeout=120).version for version in versions]


def test_64_processes_follow_100_versions():
    state, versions = states.make("whole", shapes=SHAPES), list(range(1, 101))
    with spawned([None] * 64) as readers, Publisher(state, "127.0.0.1:0") as publisher:
        for rank, reader in enumerate(readers):
            reader.start(follow, publisher.address, rank, versions)
        for version in versions:
            states.fill(state, version)
            publisher.push(version)
            publisher.wait(version, readers=64, timeout=120)
        assert results(readers) == [versions] * 64
