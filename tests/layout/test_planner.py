from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import LayoutError
from shardwise.weights.layout import Box, Piece, plan

shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)


@st.composite
def boxes(draw, shape):
    starts = [draw(st.integers(0, length)) for length in shape]
    return Box(tuple(starts), tuple(draw(st.integers(0, n - start)) for n, start in zip(shape, starts, strict=True)))


@st.composite
def partitions(draw, shape):
    parts = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        box = parts.pop(draw(st.integers(0, len(parts) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        at = draw(st.integers(box.offset[dim], box.end[dim]))
        parts += [box.with_range(dim, box.offset[dim], at), box.with_range(dim, at, box.end[dim])]
    return parts


def piece(name="w", shape=(4, 4), box=None, dtype="float32", **more):
    return Piece((name,) if isinstance(name, str) else name, shape, box or Box.whole(shape), dtype, **more)


@given(st.data(), shapes)
def test_a_plan_equals_slicing_the_full_tensor_and_writes_each_element_once(data, shape):
    overlapping = data.draw(st.lists(boxes(shape), max_size=3))
    held = data.draw(st.permutations(data.draw(partitions(shape)) * data.draw(st.integers(1, 2)) + overlapping))
    source = [[piece(shape=shape, box=box) for box in held[holder::3]] for holder in range(3)]
    target = [piece(shape=shape, box=box) for box in data.draw(st.lists(boxes(shape), min_size=1, max_size=3))]
    full = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)

    filled = [np.zeros(each.box.size, int) for each in target]
    for copy in plan(source, target, data.draw(st.integers(0, 5))):
        origin = source[copy.holder][copy.source].box
        values = np.asarray(full[origin.slices])[copy.box.within(origin).slices]
        filled[copy.target][copy.box.within(target[copy.target].box).slices] += values

    for each, values in zip(target, filled, strict=True):
        assert np.array_equal(values, full[each.box.slices])


@given(st.data(), shapes.filter(lambda shape: 0 not in shape))
def test_any_hole_is_refused(data, shape):
    parts = [box for box in data.draw(partitions(shape)) if box.numel]
    kept = data.draw(st.permutations(parts))[1:]
    with pytest.raises(LayoutError, match="w"):
        plan([[piece(shape=shape, box=box) for box in kept]], [piece(shape=shape)])


@given(st.data(), shapes, st.integers(1, 20))
def test_split_keeps_row_major_order_within_the_limit(data, shape, most):
    box = data.draw(boxes(shape))
    full = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    parts = list(box.split(most))
    assert all(part.numel <= most for part in parts)
    assert np.array_equal(np.concatenate([full[part.slices].ravel() for part in parts]), full[box.slices].ravel())


def test_reads_are_spread_over_replicas_within_a_reader_and_between_readers():
    pieces = [piece(f"w{index}") for index in range(12)]
    assert Counter(copy.holder for copy in plan([pieces] * 4, pieces)) == {0: 3, 1: 3, 2: 3, 3: 3}
    assert [plan([pieces] * 4, pieces[:1], reader)[0].holder for reader in range(4)] == [0, 1, 2, 3]


def test_a_tied_weight_answers_to_either_name():
    assert len(plan([[piece(("embed", "head"))]], [piece("embed"), piece("head")])) == 2
    assert len(plan([[piece("head")]], [piece(("embed", "head"))])) == 1


def test_every_fault_is_named_at_once():
    source = [[piece("a.base_layer.weight"), piece("b", (2, 8)), piece("count", dtype="int64")]]
    with pytest.raises(LayoutError) as refusal:
        plan(source, [piece("a.weight"), piece("b"), piece("count")])
    for fact in ("a.weight (the source has a.base_layer.weight)", "b: shape (2, 8)", "int64 is never cast to float32"):
        assert fact in str(refusal.value)


@pytest.mark.parametrize("wanted", ["float32", "float16"])
def test_a_rounded_source_cannot_fill_a_more_precise_target(wanted):
    assert plan([[piece(dtype="bfloat16")]], [piece(dtype=wanted)])
    with pytest.raises(LayoutError, match="rounded to bfloat16"):
        plan([[piece(dtype="bfloat16", rounded=True)]], [piece(dtype=wanted)])


@pytest.mark.parametrize("box", [Box((3, 0), (2, 4)), Box((-1, 0), (1, 4)), Box((0,), (4,))])
def test_a_box_outside_its_tensor_is_refused(box):
    with pytest.raises(LayoutError, match="does not fit"):
        piece(box=box)
