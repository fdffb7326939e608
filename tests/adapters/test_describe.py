import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardwise import InputError, LayoutError, Shard, flat_shards
from shardwise.weights.adapters.describe import describe
from shardwise.weights.adapters.watch import WatchedState
from tests.support import models
from tests.support.processes import run_ranks


def names(state, **options):
    return [piece.names for piece in describe(state, **options).pieces]


def wrapped_names():
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(2, 2, bias=False)), torch.compile(nn.Linear(2, 2, bias=False)))
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
    return names(wrapped), names(wrapped.state_dict())


def test_the_prefixes_of_compile_ddp_and_checkpointing_are_stripped():
    assert run_ranks(1, wrapped_names) == [([("0.weight",), ("1.weight",)],) * 2]


def test_rename_can_leave_out_but_not_merge():
    state = {"a": torch.ones(1), "b": torch.ones(1)}
    assert names(state, rename={"a": "x"}.get) == [("x",)]
    with pytest.raises(LayoutError, match="a and b would both be called x"):
        describe(state, lambda name: "x")


def test_a_tied_weight_is_one_piece():
    model = models.build()
    assert ("model.embed_tokens.weight", "lm_head.weight") in names(model)
    assert names(model) == names(model.state_dict())


def test_an_expert_has_the_name_of_its_file_first():
    stem = "model.layers.1.{}.experts.2.{}.weight"
    assert (stem.format("block_sparse_moe", "w3"), stem.format("mlp", "up_proj")) in names(models.build("mixtral"))


def test_a_shard_may_span_the_seam_of_gate_and_up():
    stacked = torch.arange(2.0 * 10 * 3).view(2, 10, 3)
    description = describe({"experts.gate_up_proj": Shard(stacked[1:, 4:8], stacked.shape, (1, 4, 0))})
    assert [(piece.name, str(piece.box)) for piece in description.pieces] == [
        ("experts.1.gate_proj.weight", "[4:5, 0:3]"),
        ("experts.1.up_proj.weight", "[0:3, 0:3]"),
    ]
    assert torch.equal(torch.cat(description.views), stacked[1, 4:8])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([torch.ones(1)], "not list"),
        ({"w": 3}, "w: expected a tensor"),
        ({3: torch.ones(1)}, "3 is not one"),
        ({"w": Shard(torch.ones(3), (4,), (2,))}, "w: size .* does not fit"),
        ({"w": torch.ones(2, 2).to_sparse()}, "w: only dense"),
        ({"w": torch.ones(2, device="meta")}, "w is on the meta device"),
    ],
)
def test_bad_states_are_named(state, message):
    with pytest.raises(InputError, match=message):
        WatchedState(state)


@pytest.mark.parametrize("offset", [2, (1.5,)])
def test_an_offset_is_a_whole_number_for_each_dimension(offset):
    with pytest.raises(LayoutError, match="whole numbers"):
        Shard(torch.ones(1), (4,), offset)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0].weight, "data", torch.ones(2, 2)),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(2, 2))),
        lambda model: model[0].register_buffer("new", torch.ones(1)),
        lambda model: model.append(nn.Linear(1, 1)),
        lambda model: model.to(torch.bfloat16),
    ],
)
def test_a_watched_module_is_followed(change):
    model = nn.Sequential(nn.Linear(2, 2))
    watched = WatchedState(model)
    model[0].weight.data.add_(1)
    watched.refresh()
    assert watched.generation == 0
    change(model)
    watched.refresh()
    assert watched.generation == 1
    assert [view.data_ptr() for view in watched.description.views] == [
        t.data_ptr() for t in model.state_dict().values()
    ]


@given(st.data(), st.lists(st.integers(1, 5), max_size=4))
def test_flat_ranges_become_boxes(data, size):
    offset = [data.draw(st.integers(0, 2)) for _ in size]
    shape = [start + length + 1 for start, length in zip(offset, size, strict=True)]
    full = torch.arange(torch.Size(shape).numel()).view(shape)
    flat = full[tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))].flatten()
    start = data.draw(st.integers(0, len(flat)))
    stop = data.draw(st.integers(start, len(flat)))
    description = describe({"w": flat_shards(flat[start:stop], shape, start, (offset, size))})
    assert sum(view.numel() for view in description.views) == stop - start
    assert len(description.pieces) <= max(1, 2 * len(size) - 1)
    for piece, view in zip(description.pieces, description.views, strict=True):
        assert torch.equal(view, full[piece.box.slices])
