import inspect
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from shardwise.rl.model import attention
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.records import packing
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.packing import Line, pack
from shardwise.rl.trainer.batching import Plan
from tests.support.trainers import entries_of

sequences = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12).map(tuple), min_size=1, max_size=14)


def packed(tokens):
    return pack([Line((), as_ids(each)) for each in tokens])


@given(sequences, st.sampled_from([1, 256]))
def test_a_row_has_each_prefix_once(tokens, sorted_at_once):
    with mock.patch.object(packing, "_LEAST_SORTED_AT_ONCE", sorted_at_once):
        row = packed(tokens)
    assert [tuple(row.tokens[path]) for path in row.paths] == tokens
    assert len(row.tokens) == len({each[:end] for each in tokens for end in range(1, len(each) + 1)})


def test_other_images_share_nothing_if_their_places_are_unknown():
    lines = [Line((key,), as_ids(tokens), 2) for key, tokens in (("a", [1, 2, 3]), ("b", [1, 2, 3]), ("a", [1, 2, 4]))]
    assert len(pack(lines).tokens) == 7


@given(st.lists(st.text("01AB", min_size=1, max_size=6), min_size=1, max_size=10))
def test_a_row_has_each_prefix_once_where_images_come_at_any_place(texts):
    """A letter is an image of two tokens."""
    lines = []
    for text in texts:
        tokens, places = [], []
        for symbol in text:
            if symbol.isalpha():
                places.append((len(tokens), len(tokens) + 2))
            tokens += [9, 9] if symbol.isalpha() else [int(symbol)]
        lines.append(Line(tuple(filter(str.isalpha, text)), as_ids(tokens), places=tuple(places)))
    row, prefixes = pack(lines), {text[:end] for text in texts for end in range(1, len(text) + 1)}
    assert len(row.tokens) == sum(2 if each[-1].isalpha() else 1 for each in prefixes)
    image_at = dict(zip((row.tokens == 9).nonzero()[0][::2], row.images, strict=True))
    for line, path in zip(lines, row.paths, strict=True):
        assert tuple(image_at[path[start]] for start, _ in line.places) == line.images


def planned(tokens, ranks, budget, packs):
    """Each rank's micro-batches, as indices."""
    data = [Datum(each, [0] + [1] * (len(each) - 1)) for each in tokens]
    plan = Plan(entries_of(data), ranks, budget, packed=packs)
    return [[plan.members(round_, rank) for round_ in range(plan.rounds)] for rank in range(ranks)]


@given(sequences, st.integers(1, 4), st.integers(12, 40), st.booleans())
def test_micro_batches_fit_and_lose_nothing(tokens, ranks, budget, packs):
    batches = [batch for batches in planned(tokens, ranks, budget, packs) for batch in batches if batch]
    assert sorted(index for batch in batches for index in batch) == list(range(len(tokens)))
    for lines in ([tokens[index][:-1] for index in batch] for batch in batches):
        assert (len(packed(lines).tokens) if packs else len(lines) * max(map(len, lines))) <= budget


def test_equal_samples_are_shared_out_evenly():
    assert [list(map(len, each)) for each in planned([[at] * 6 for at in range(12)], 3, 1000, True)] == [[4]] * 3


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
        mock.patch.object(attention, "uses_kernel", lambda *_, **__: varlen),
        mock.patch.object(attention.kernels, "varlen_attn", as_the_kernel_is_documented),
    ):
        output = attention.RowAttention(row, query.device)(query, key, value, AttentionRule(0.4))
    for path in row.paths:
        own = (each[:, :, path] for each in (query, key, value))
        expected = scaled_dot_product_attention(*own, is_causal=True, scale=0.4, enable_gqa=True)
        torch.testing.assert_close(output[:, path], expected.transpose(1, 2))
