from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise import Publisher, Shard, Subscriber, SyncError
from shardwise.weights.transport import delta, shm

SHAPE = (403, 611)


@given(st.sampled_from("1248"), st.integers(1, 200_000), st.floats(0, 0.3), st.integers(0, 99))
def test_a_delta_round_trips_or_declines(itemsize, length, share, seed):
    random = np.random.default_rng(seed)
    old = random.integers(0, 200, length).astype(f"u{itemsize}")
    new = old + (random.random(length) < share**2)
    if encoded := delta.encode(old, new):
        assert len(encoded[1]) <= new.nbytes // 2
        if encoded[0]:
            delta.apply(old, encoded[0], np.frombuffer(encoded[1], np.uint8))
        assert np.array_equal(old, new)
    else:
        assert (old != new).sum() * (2 + old.itemsize) + 16 > new.nbytes // 2


class Setup(ExitStack):
    """Two ranks hold rows of fp32 masters, and the reader some columns."""

    def __init__(self, staged=torch.bfloat16, wanted=torch.bfloat16, mode="staged", **options):
        super().__init__()
        self.master, self.version = torch.randn(SHAPE), 0
        self.target = torch.zeros(SHAPE[0], 700, dtype=wanted)[:, :500]
        self.ranks, address = [], "127.0.0.1:0"
        for rank, rows in enumerate((slice(0, 200), slice(200, None))):
            state = {"w": Shard(self.master[rows], SHAPE, (rows.start, 0))}
            publisher = Publisher(state, address, rank=rank, world_size=2, dtype=staged, mode=mode)
            self.ranks.append(self.enter_context(publisher))
            address = publisher.address
        self.subscriber = self.enter_context(Subscriber({"w": Shard(self.target, SHAPE, (0, 111))}, address, **options))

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
            assert report.bytes < 0.008 * full.bytes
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
