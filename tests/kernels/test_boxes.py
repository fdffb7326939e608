import os
import random
from unittest import mock

import pytest
import torch

from tests.support.processes import Process

DTYPES = [
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.uint8, torch.uint8),
    (torch.float16, torch.float32),
    (torch.float32, torch.bfloat16),
]


def interpret():
    from shardwise.weights.device import boxes

    os.environ["TRITON_INTERPRET"] = "1"
    boxes.has_kernel = lambda device: True
    boxes._ELEMENTS_A_PROGRAM, boxes._ELEMENTS_A_PASS = 512, 128
    return boxes


def random_box(stream, tensor, shape, step):
    starts = [stream.randrange(0, whole - size + 1, step) for whole, size in zip(tensor.shape, shape, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def copy_random_boxes(target_dtype, source_dtype, step):
    """Returns the vector widths of the launches."""
    from shardwise.weights.transport.copying import CopyList

    interpret()
    stream, pairs, expected = random.Random(step), [], []
    for wide in [False] * 11 + [True]:
        whole = (3, 4, 1200) if wide else (4, 24, 64)
        first = whole[2] // 2 + step % 8
        shape = (stream.randint(1, 3), stream.randint(2, whole[1]), stream.randrange(first, whole[2] - 8, 8))
        source, target = (torch.rand(whole) * 200).to(source_dtype), torch.zeros(whole, dtype=target_dtype)
        origin, place = random_box(stream, source, shape, step), random_box(stream, target, shape, step)
        expected.append((target, target.clone()))
        expected[-1][1][place] = source[origin]
        pairs.append((target[place], source[origin]))
    copies = CopyList(pairs)
    copies.run()
    assert all(torch.equal(*each) for each in expected)
    assert not copies._kernels and not copies._assignments
    return [launch._variant.vector for launch in copies._launches]


@pytest.mark.parametrize(("target", "source"), DTYPES)
def test_strided_boxes_are_copied_exactly_in_one_launch(target, source):
    with Process() as process:
        assert process.call(copy_random_boxes, target, source, 8) == [8 if target.itemsize > 1 else 1]
        assert process.call(copy_random_boxes, target, source, 3) == [1]


def copy_with_a_broken_kernel(error):
    from shardwise.weights.transport.copying import CopyList

    boxes = interpret()
    pairs = [(torch.zeros(5, 16)[:, :8], torch.rand(5, 8)) for _ in range(9)]
    with (
        mock.patch.object(boxes.BoxCopy, "run", side_effect=error),
        mock.patch.object(boxes.shortcuts.log, "warning") as warning,
    ):
        CopyList(pairs).run()
    assert all(torch.equal(*pair) for pair in pairs)
    return warning.call_args.args[2]


@pytest.mark.parametrize(("error", "notice"), [(None, "other values"), (OSError("no compiler"), "no compiler")])
def test_a_kernel_that_fails_its_trial_gives_the_plain_copies_and_a_notice(error, notice):
    with Process() as process:
        assert notice in process.call(copy_with_a_broken_kernel, error)


def compile_for_an_h100(target, source, vector):
    import triton
    from triton.backends.compiler import GPUTarget

    from shardwise.weights.device.triton_programs import copy_boxes

    signature = {"table": "*i64", "target_like": target, "source_like": source}
    constants = {"VECTOR": vector, "BLOCK": 4096 // vector}
    kernel = triton.compiler.ASTSource(copy_boxes, signature | dict.fromkeys(constants, "constexpr"), constants)
    return triton.compile(kernel, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


def test_it_compiles_and_aligned_boxes_move_16_bytes_at_a_time():
    with Process() as process:
        cast = process.call(compile_for_an_h100, "*bf16", "*fp32", 8)
        assert all(instruction in cast for instruction in ("ld.global.v4", "st.global.v", "cvt.rn.bf16"))
        assert "st.global.v4" in process.call(compile_for_an_h100, "*i16", "*i16", 8)
        assert "st.global.v" not in process.call(compile_for_an_h100, "*i8", "*i8", 1)
