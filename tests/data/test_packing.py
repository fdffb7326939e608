import inspect
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from shardwise.rl.model import attention
from shardwise.rl.records.packing import Line, pack
from shardwise.rl.records.rollout import Rollout, Sample
from shardwise.rl.trainer.batching import cut_micro_batches

sequences = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12).map(tuple), min_size=1, max_size=14)


def packed(tokens):
    return pack([Line((), each, 1) for each in tokens])


@given(sequences)
def test_a_row_has_each_prefix_once(tokens):
    row = packed(tokens)
    assert [tuple(row.tokens[path]) for path in row.paths] == tokens
    assert len(row.tokens) == len({each[:end] for each in tokens for end in range(1, len(each) + 1)})


def test_other_images_share_nothing():
    assert len(pack([Line(("a",), (1, 2, 3), 2), Line(("b",), (1, 2, 3), 2), Line(("a",), (1, 2, 4), 2)]).tokens) == 7


@given(sequences, st.integers(1, 4), st.integers(12, 40), st.booleans())
def test_micro_batches_fit_and_lose_nothing(tokens, ranks, budget, packs):
    samples = [Sample(Rollout(each[:1], each[1:], (), (), "eos", None, 0), at) for at, each in enumerate(tokens)]
    by_rank = cut_micro_batches(samples, ranks, budget, packed=packs)
    batches = [batch for batches in by_rank for batch in batches if batch]
    assert sorted(sample.advantage for batch in batches for sample in batch) == list(range(len(tokens)))
    assert len({len(batches) for batches in by_rank}) == 1
    for lines in ([Line.of(sample.rollout) for sample in batch] for batch in batches):
        assert (len(pack(lines).tokens) if packs else len(lines) * max(len(line.tokens) for line in lines)) <= budget


def test_equal_samples_are_shared_out_evenly():
    samples = [Sample(Rollout((at,) * 5, (0,), (), (), "eos", None, 0), 1.0) for at in range(12)]
    assert [list(map(len, each)) for each in cut_micro_batches(samples, 3, 1000, packed=True)] == [[4]] * 3


def as_the_kernel_is_documented(query, key, value, of_queries, of_keys, *longest, **options):
    """torch's variable-length kernel needs CUDA. This is its meaning: a causal mask that ends with the last key."""
    signature = inspect.signature(varlen_attn)
    signature.bind(query, key, value, of_queries, of_keys, *longest, **options)
    assert options["window_size"] == (-1, 0)
    assert options.get("enable_gqa") or "enable_gqa" not in signature.parameters
    assert longest == (of_queries.diff().max(), of_keys.diff().max())
    scale = options["scale"]
    outputs, lengths = [], of_keys.diff().tolist()
    for q, k, v in zip(query.split(of_queries.diff().tolist()), key.split(lengths), value.split(lengths), strict=True):
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads = (each.transpose(0, 1) for each in (q, k, v))
        outputs.append(scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize(("block", "mask", "varlen"), [(192, 1 << 18, False), (5, 20, False), (5, 20, True)])
@given(sequences)
def test_each_sequence_attends_only_to_itself(block, mask, varlen, tokens):
    row, generator = packed(tokens), torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, len(row.tokens), 8, generator=generator) for heads in (4, 2, 2))
    with (
        mock.patch.multiple(attention, _BLOCK_QUERIES=block, _LARGEST_MASK=mask),
        mock.patch.object(attention, "uses_kernel", lambda *_: varlen),
        mock.patch.object(attention.kernels, "varlen_attn", as_the_kernel_is_documented),
    ):
        output = attention.RowAttention(row, query.device)(query, key, value, 0.4)
    for path in row.paths:
        own = (each[:, :, path] for each in (query, key, value))
        expected = scaled_dot_product_attention(*own, is_causal=True, scale=0.4, enable_gqa=True)
        torch.testing.assert_close(output[:, path], expected.transpose(1, 2))
