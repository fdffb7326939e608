"""The coding of deltas, and the checksum that a device computes."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from shardwise import SyncError
from shardwise.weights.layout.dtypes import DTYPES
from shardwise.weights.transport.changes import Changes, Edit, bits_of, decode, encode, find, merge
from shardwise.weights.transport.sums import checksum


def noise(count, dtype, seed):
    """Every bit pattern is likely, NaNs among them."""
    data = np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, np.uint8)
    return torch.from_numpy(data % 2 if dtype == torch.bool else data).view(dtype)


def changed(old, share, seed=1):
    chosen = torch.from_numpy(np.random.default_rng(seed).random(len(old)) < share)
    return torch.where(chosen, bits_of(noise(len(old), old.dtype, seed + 1)), bits_of(old)).view(old.dtype)


def carried(old, new):
    return decode(encode(find(old, new)), len(old), old.dtype)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("share", [0, 0.001, 0.3, 1])
def test_every_dtype_arrives_bit_for_bit(name, share):
    old = noise(20_000, getattr(torch, name), 0)
    new = changed(old, share)
    Edit(old, carried(old, new)).apply()
    assert torch.equal(bits_of(old), bits_of(new))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_signed_zeros_and_nans_are_changes(dtype):
    old = torch.tensor([0.0, -0.0, math.nan, math.nan, 1.0], dtype=dtype)
    new = torch.tensor([-0.0, 0.0, math.nan, math.nan, math.nan], dtype=dtype)
    bits_of(new)[3] += 1
    changes = carried(old, new)
    Edit(old, changes).apply()
    assert changes.places.tolist() == [0, 1, 3, 4]
    assert torch.equal(bits_of(old), bits_of(new))


def test_the_widest_steps_beside_the_narrowest_fit_a_block():
    steps = np.resize(np.array([-1, -(2**63), 1, 2**63 - 1, 2**53 - 1, 2**59 - 1]), 4096)
    places = np.cumsum(np.resize([1, 2**40], 4096))
    found = decode(encode(Changes(places, steps)), 2**62, torch.int64)
    assert (found.places.tolist(), found.steps.tolist()) == (places.tolist(), steps.tolist())


def test_a_small_update_of_bf16_weights_takes_under_14_bits_a_change():
    generator = torch.Generator().manual_seed(0)
    weights = 0.2 * torch.randn(1 << 19, generator=generator)
    updated = weights + 1e-6 * torch.randn(1 << 19, generator=generator).sign()
    changes = find(weights.bfloat16(), updated.bfloat16())
    assert len(changes.places) > 500
    assert 8 * len(encode(changes)) / len(changes.places) < 14


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_noise_takes_at_most_three_bits_more_than_its_elements(dtype):
    old, new = noise(20_000, dtype, 0), noise(20_000, dtype, 1)
    assert 8 * len(encode(find(old, new))) / len(old) < 8 * dtype.itemsize + 3
    assert find(old, new, most=10_000) is None


def test_damaged_bytes_give_an_error_or_places_in_range():
    old = noise(3000, torch.bfloat16, 0)
    data, random, refused = encode(find(old, changed(old, 0.02))), np.random.default_rng(0), 0
    for length in range(1, len(data)):
        with pytest.raises(SyncError, match="malformed delta"):
            decode(data[:length], len(old), old.dtype)
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        try:
            places = decode(damaged, len(old), old.dtype).places
        except SyncError:
            refused += 1
        else:
            assert (np.diff(places, prepend=-1, append=len(old)) > 0).all()
    assert refused > 100
    with pytest.raises(SyncError, match="beyond the 100 elements"):
        decode(data, 100, old.dtype)
    with pytest.raises(SyncError, match="wider than an element"):
        decode(data, len(old), torch.int8)


def test_a_strided_view_is_edited_and_nothing_around_it():
    memory = noise(40 * 60, torch.float16, 0).view(40, 60)
    view, expected = memory[3:30, 7:50:2].t(), memory.clone()
    new = changed(view.flatten(), 0.2)
    expected[3:30, 7:50:2].t().copy_(new.view(view.shape))
    edit = Edit(view, find(view.flatten(), new))
    assert not torch.equal(bits_of(memory), bits_of(expected))
    edit.apply()
    assert torch.equal(bits_of(memory), bits_of(expected))


def test_several_deltas_merge_into_one():
    versions = [noise(1000, torch.bfloat16, 0)]
    for seed in (1, 3, 5):
        versions.append(changed(versions[-1], 0.4, seed))
    changes = merge([find(old, new) for old, new in pairwise(versions)])
    Edit(versions[0][100:], changes.within(100, 1000)).apply()
    assert torch.equal(bits_of(versions[0])[100:], bits_of(versions[-1])[100:])


def test_the_checksum_sees_flips_swaps_and_steps_that_cancel():
    weights = noise(5000, torch.int16, 0)
    seen = [checksum(weights).item()]
    for first, second in [(0, 4), (3, 7), (3, 1027), (4990, 4994)]:
        flipped, swapped, stepped = weights.clone(), weights.clone(), weights.clone()
        flipped[[first, second]] ^= -(2**15)
        swapped[[first, second]] = weights[[second, first]]
        stepped[[first, second]] += torch.tensor([1, -1], dtype=torch.int16)
        seen += [checksum(each).item() for each in (flipped, swapped, stepped)]
    assert len(set(seen)) == len(seen)
    assert checksum(weights[1:]) == checksum(weights[1:].clone())
