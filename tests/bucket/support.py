"""Publisher ranks and readers in one process, on weights that change a little at each version."""

import contextlib
import zlib
from functools import cache

import torch

import shardwise
from shardwise.weights.store import Store
from tests.support import states
from tests.support.processes import kept


@cache
def weights(name, shape, version):
    """Each version changes one element in a hundred."""
    if version == 0:
        return states.full(name, shapes={name: shape})
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + version)
    chosen = torch.rand(shape, generator=generator) < 0.01
    return weights(name, shape, version - 1) + 0.05 * chosen


def _with_expected(state, version):
    for name, shards in state.items():
        for shard in shards:
            box = tuple(slice(at, at + size) for at, size in zip(shard.offset, shard.tensor.shape, strict=True))
            yield name, shard.tensor, weights(name, tuple(shard.shape), version)[box]


def fill(state, version):
    for _, tensor, expected in _with_expected(state, version):
        tensor.copy_(expected)
    return state


def wrong_names(state, version, through=torch.bfloat16):
    return [
        name
        for name, tensor, expected in _with_expected(state, version)
        if not torch.equal(tensor.cpu(), expected.to(through).to(tensor.dtype))
    ]


class Ranks:
    """All the ranks of a publisher, which stages bf16 and writes deltas unless it is told otherwise."""

    def __init__(self, url, size=2, layout="rows", shapes=states.SHAPES, on=None, **options):
        options = {"dtype": torch.bfloat16, "delta": True, **options}
        self.states = [states.make(layout, rank, size, shapes=shapes, on=on) for rank in range(size)]
        self.publishers = [
            shardwise.Publisher(state, url, rank=rank, world_size=size, **options)
            for rank, state in enumerate(self.states)
        ]

    def push(self, *versions, ranks=None, values=None):
        for version in versions:
            for rank in range(len(self.states)) if ranks is None else ranks:
                fill(self.states[rank], version if values is None else values)
                self.publishers[rank].push(version)
        return self

    def close(self):
        for publisher in self.publishers:
            publisher.close()


class Engine:
    """A subscriber whose every pull is checked."""

    def __init__(
        self, url, layout="columns", rank=0, ranks=1, dtype=torch.bfloat16, shapes=states.SHAPES, on=None, **options
    ):
        self.state = states.make(layout, rank, ranks, dtype, shapes, on)
        self.subscriber = shardwise.Subscriber(self.state, url, **options)
        self.nbytes = states.elements(self.state) * dtype.itemsize

    def pull(self, version=None, values=None, through=torch.bfloat16, **options):
        report = self.subscriber.pull(version, **{"timeout": 0, **options})
        assert wrong_names(self.state, report.version if values is None else values, through) == []
        return report

    @contextlib.contextmanager
    def counting(self):
        """Gives a function that tells the requests made since."""
        counts = self.subscriber._feed._folder.store.counts
        before = counts.requests
        yield lambda: counts.requests - before


def versions_in(url):
    """Those of which the store has tiles."""
    return sorted({int(name.split("/")[1]) for name in Store(url).objects() if name.endswith(".tiles")})


def follow_on_device(url, slots):
    """In a process that has taken its device. Returns whether each pull was a delta."""
    shapes = {**states.SHAPES, "wide": (700, 900)}
    ranks = Ranks(url, shapes=shapes, on=kept.on, slots=slots)
    engines = [Engine(url, layout, 1, 2, shapes=shapes, on=kept.on) for layout in ("columns", "fused")]
    deltas = []
    for version in range(4):
        ranks.push(version)
        for engine in engines:
            engine.subscriber.fetch(version)
            if version == 3:
                engine.state["wide"][0].tensor[5, 5] = 9  # the proof must find it
            deltas.append(engine.pull(version).delta)
    Ranks(url, shapes=shapes, on=kept.on, slots=slots, dtype=None).push(4, 5)
    assert engines[1].pull().version == 5  # cast from fp32
    return deltas[::2]
