import struct
from contextlib import ExitStack, closing

import pytest
import torch
import xxhash

from shardwise import Publisher, Shard, Subscriber, SyncError
from shardwise.base.wire import Ok
from shardwise.weights.layout import Box
from shardwise.weights.transport import address, connect, first_delta, routes, shm

SHAPE = (403, 611)


class Setup(ExitStack):
    """Two ranks hold rows of fp32 masters, and the reader some columns."""

    def __init__(self, staged=torch.bfloat16, wanted=torch.bfloat16, mode="staged", **options):
        super().__init__()
        self.master, self.version = torch.randn(SHAPE), 0
        self.target = torch.zeros(SHAPE[0], 700, dtype=wanted)[:, :500]
        self.ranks, at = [], "127.0.0.1:0"
        for rank, rows in enumerate((slice(0, 200), slice(200, None))):
            state = {"w": Shard(self.master[rows], SHAPE, (rows.start, 0))}
            publisher = Publisher(state, at, rank=rank, world_size=2, dtype=staged, mode=mode)
            self.ranks.append(self.enter_context(publisher))
            at = publisher.address
        self.subscriber = self.enter_context(Subscriber({"w": Shard(self.target, SHAPE, (0, 111))}, at, **options))

    def step(self, share):
        self.version += 1
        for publisher in self.ranks:
            publisher.reclaim()
        self.master += torch.rand(SHAPE) < share
        for publisher in self.ranks:
            publisher.push(self.version)

    def pull(self):
        report = self.subscriber.pull(self.version)
        expected = self.master[:, 111:].to(self.target.dtype)
        assert torch.equal(self.target.isnan(), expected.isnan())
        assert torch.equal(self.target.nan_to_num().view(torch.int16), expected.nan_to_num().view(torch.int16))
        return report


@pytest.mark.parametrize(
    ("staged", "wanted"), [(torch.bfloat16, torch.bfloat16), (None, torch.float32), (None, torch.bfloat16)]
)
def test_only_changed_bits_travel(staged, wanted):
    with Setup(staged, wanted, delta=True, budget="1MiB") as setup:
        setup.master[3, 200:202] = torch.tensor([0.0, float("nan")])
        setup.step(0)
        full = setup.pull()
        for _ in range(3):
            setup.step(0.003)
            report = setup.pull()
            assert (report.delta, report.verified) == (True, True)
            assert report.bytes < 0.006 * full.bytes
        setup.master[3, 200], setup.master[300, 400] = -0.0, float("nan")
        setup.step(0)
        assert setup.pull().delta
        assert not full.delta


def test_a_missed_version_or_a_large_step_gets_everything():
    with Setup(delta=True) as setup:
        setup.step(0)
        full = setup.pull().bytes
        setup.step(0.001)
        setup.step(0.001)
        assert setup.pull().bytes == full
        setup.step(1)
        assert full <= setup.pull().bytes < 1.001 * full
        setup.step(0.001)
        assert setup.pull().bytes < 0.01 * full


def test_direct_mode_has_no_earlier_version_to_compare_with():
    with Setup(mode="direct", delta=True) as setup:
        for _ in range(2):
            setup.step(0.001)
            assert not setup.pull().delta


def test_weights_changed_behind_the_subscribers_back_are_repaired(caplog):
    with Setup(delta=True) as setup:
        setup.step(0)
        setup.pull()
        setup.target[7, 7] += 1
        setup.step(0.001)
        assert not setup.pull().delta
        assert "checksums differ" in caplog.text
        setup.step(0.001)
        assert setup.pull().delta


def test_verify_catches_a_transport_that_loses_a_copy(monkeypatch):
    prepare = shm.SharedMemoryLink.prepare
    with Setup(verify=True) as setup, monkeypatch.context() as patch:
        setup.step(0)
        patch.setattr(shm.SharedMemoryLink, "prepare", lambda link, reads: prepare(link, reads[1:]))
        with pytest.raises(SyncError, match=r"not whole.*checksums differ.* w$"):
            setup.pull()
        patch.undo()
        assert setup.pull().verified


class Replicas(Setup):
    """Three readers of the same columns, which relay."""

    def __init__(self):
        super().__init__(delta=True, relay=True)
        self.readers = [(self.subscriber, self.target)]
        for _ in range(2):
            target = torch.zeros_like(self.target)
            state = {"w": Shard(target, SHAPE, (0, 111))}
            subscriber = Subscriber(state, self.ranks[0].address, delta=True, relay=True)
            self.readers.append((self.enter_context(subscriber), target))
        self.step(0)
        self.pull_all()

    def pull_all(self):
        reports = []
        for reader in self.readers:
            self.subscriber, self.target = reader
            reports.append(self.pull())
        return reports


@pytest.mark.parametrize("ahead", [False, True])
def test_the_publisher_sends_a_delta_once_and_relays_pass_it_on(caplog, ahead):
    with Replicas() as setup:
        for _ in range(2):
            setup.step(0.01)
            for subscriber, _ in reversed(setup.readers) if ahead else ():
                subscriber.fetch(setup.version)
            reports = setup.pull_all()
            assert sorted(report.transport for report in reports) == ["relay", "relay", "tcp"]
            assert {(report.delta, report.bytes) for report in reports} == {(True, reports[0].bytes)}
    assert not caplog.records


def test_a_delta_comes_from_the_publisher_if_its_relay_fails(caplog):
    with Replicas() as setup:
        setup.step(0.01)
        first, _ = setup.readers.pop(0)
        first.pull(setup.version)
        first._feed._relay[0].close()
        report = setup.pull_all()[0]
        assert (report.delta, report.transport) == (True, "tcp")
        assert "a relay failed" in caplog.text


def test_a_publisher_of_the_first_release_is_read_whole_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(address, "REVISION", 0)
    with Setup(delta=True, transport="tcp") as setup:
        for _ in range(3):
            setup.step(0.001)
            setup.subscriber.fetch(setup.version)
            assert setup.subscriber._feed._reader.shelf.nbytes == 0
            assert not setup.pull().delta
    assert ["earlier shardwise" in record.message for record in caplog.records] == [True]


def test_a_reader_of_the_first_release_gets_the_coding_that_it_knows():
    source = torch.zeros(70_000, dtype=torch.int16)
    with Publisher({"w": source}, "127.0.0.1:0") as publisher:
        publisher.push(1)
        source[3], source[65_540] = 7, 9
        publisher.push(2)
        with closing(connect.dial(("127.0.0.1", publisher._server.endpoint.port), b"", "it", 5)) as channel:
            channel.call(routes.Define(1, [routes.Parcel("int16", [(0, Box.whole(source.shape))])]), Ok, 5)
            channel.call(first_delta.FirstPatch(1, slot=1, base=0), Ok, 5)
            channel.read_into(reply := bytearray(28))
    digest = xxhash.xxh3_64_intdigest(source.numpy().tobytes())
    assert struct.unpack("<iQ2I2H2h", reply) == (2, digest, 1, 1, 3, 4, 7, 9)
