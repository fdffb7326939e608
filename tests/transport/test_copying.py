import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise.weights.transport.copying import CopyList


@given(st.permutations(range(9)), st.lists(st.booleans(), min_size=9, max_size=9), st.booleans())
def test_merged_copies_equal_single_ones(order, used, cast):
    source = torch.randn(9, 4, 6)
    target = torch.zeros(9, 5, 3, dtype=torch.bfloat16 if cast else torch.float32)
    expected = target.clone()
    moves = [(to, origin) for to, origin in enumerate(order) if used[to]]
    CopyList((target[to, 1:], source[origin, :, 3:]) for to, origin in moves).run()
    for to, origin in moves:
        expected[to, 1:] = source[origin, :, 3:]
    assert torch.equal(target, expected)


@given(st.permutations(range(12)), st.sampled_from([(), (5,), (4, 6)]), st.booleans())
def test_separate_small_tensors_are_scattered_exactly(order, shape, strided):
    source = torch.randn(12, *shape, 1 + strided)[..., 0]
    targets = [torch.zeros(shape) for _ in order]
    CopyList((targets[to], source[origin]) for to, origin in enumerate(order)).run()
    assert torch.equal(torch.stack(targets), source[list(order)])


def test_stacked_experts_are_one_copy_unless_that_is_over_the_limit():
    source, target = torch.randn(64, 4, 6), torch.zeros(64, 4, 3)
    pairs = [(target[expert], source[expert, :, :3]) for expert in range(64)]
    assert len(CopyList(pairs)) == 1
    assert len(CopyList(pairs, most_bytes=target.nbytes // 4)) == 4


def test_a_target_can_still_be_freed():
    target = torch.zeros(4)
    CopyList([(target, torch.ones(4))]).run()
    assert target.untyped_storage().resizable()
