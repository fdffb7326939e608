import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise import BlockScaled, InputError, Publisher, Shard, Subscriber

FP8 = torch.float8_e4m3fn


def quantise_whole(matrix, block):
    scale = torch.ones([-(-length // size) for length, size in zip(matrix.shape, block, strict=True)])
    weight = torch.empty_like(matrix, dtype=FP8)
    for row in range(scale.shape[0]):
        for column in range(scale.shape[1]):
            cell = slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1])
            if matrix[cell].any():
                scale[row, column] = matrix[cell].abs().max() / 448
            weight[cell] = (matrix[cell] / scale[row, column]).clamp(-448, 448).to(FP8)
    return weight, scale


@given(st.data(), st.sampled_from(["shm", "tcp"]), st.sampled_from([256, 1500, 1 << 20]))
@settings(max_examples=40)
def test_the_result_is_that_of_quantising_the_full_matrix(data, transport, budget):
    block, shape = (4, 8), (data.draw(st.integers(2, 23)), data.draw(st.integers(2, 30)))
    matrix, norm = torch.randn(shape, generator=torch.Generator().manual_seed(0)), torch.zeros(3)
    matrix[:4, :8] = 0
    seam = data.draw(st.integers(0, shape[0]))
    starts = [data.draw(st.integers(0, length - 1)) for length in shape]
    box = tuple(slice(start, data.draw(st.integers(start + 1, n))) for start, n in zip(starts, shape, strict=True))
    cells = tuple(slice(part.start // size, -(-part.stop // size)) for part, size in zip(box, block, strict=True))
    expected_weight, expected_scale = quantise_whole(matrix, block)
    weight, scale = torch.zeros_like(expected_weight[box]), torch.zeros_like(expected_scale[cells])

    top = {"w": Shard(matrix[:seam], shape, (0, 0)), "norm": torch.ones(3)}
    target = {"w": BlockScaled(Shard(weight, shape, starts), scale, block), "norm": norm}
    with (
        Publisher(top, "127.0.0.1:0", rank=0, world_size=2) as first,
        Publisher({"w": Shard(matrix[seam:], shape, (seam, 0))}, first.address, rank=1, world_size=2) as second,
        Subscriber(target, first.address, budget=budget, transport=transport, delta=transport == "tcp") as subscriber,
    ):
        for version in (1, 2):
            first.push(version)
            second.push(version)
            subscriber.pull(version)
            assert torch.equal(scale, expected_scale[cells])
            assert torch.equal(weight.view(torch.uint8), expected_weight[box].view(torch.uint8))
    assert norm.all()


@pytest.mark.parametrize(
    ("dtype", "cells", "budget", "message"),
    [(FP8, (2, 2), "1MiB", r"has \(2, 3\) blocks"), (torch.half, (2, 3), "1MiB", "fp8"), (FP8, (2, 3), 1000, "131072")],
)
def test_a_wrong_description_is_refused(dtype, cells, budget, message):
    with pytest.raises(InputError, match=message):
        Subscriber(
            {"w": BlockScaled(torch.zeros(200, 300, dtype=dtype), torch.ones(cells))}, "127.0.0.1:0", budget=budget
        )
