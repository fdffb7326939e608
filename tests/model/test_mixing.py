"""Attention by any rule and the recurrence, over a packed tree: each line gets what it would alone."""

import inspect
import sys
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import conv1d, silu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from shardwise.rl.model import attention, convolution, delta_rule, packed
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.delta_net import DeltaInputs
from shardwise.rl.model.recurrence import RowRecurrence
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Line, pack
from shardwise.weights.device import kernels, recurrent_kernels, shortcuts
from tests.generator.test_step import assert_same, decoder_for, generate, notices_in
from tests.support import models
from tests.support.hybrids import in_small_pieces

CPU = torch.device("cpu")
_PIECES = st.sampled_from([(1,), (2,), (3,) * 5, (4,) * 9])
trees = st.lists(st.lists(_PIECES, min_size=1, max_size=5).map(lambda pieces: sum(pieces, ())), min_size=1, max_size=6)


def row_of(lines):
    return pack([Line((), as_ids(tokens)) for tokens in lines])


def random_leaves(*shapes):
    return [each.requires_grad_() for each in shortcuts.random_tensors(shapes, CPU, torch.float32)]


def assert_same_with_gradients(found, wanted, inputs):
    weights = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(1))
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, weights, retain_graph=True)] for each in (found, wanted))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def scores_of(query, key, scale):
    """[heads, queries, keys], from [tokens, heads, width]."""
    return torch.einsum("qhw,khw->hqk", query, key.repeat_interleave(query.shape[1] // key.shape[1], 1)) * scale


def weighted(weights, value):
    return torch.einsum("hqk,khw->qhw", weights, value.repeat_interleave(len(weights) // value.shape[1], 1))


def flash_scores(query, key, query_bounds, key_bounds, scale, left):
    """As flash attention masks them: each sequence's last query is in line with its last key."""
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (top, bottom), (first, last) in zip(
        pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True
    ):
        ages = torch.arange(top - bottom, 0)[:, None] - torch.arange(first - last, 0)
        visible[top:bottom, first:last] = (ages >= 0) & ((ages <= left) | (left < 0))
    return scores_of(query, key, scale or query.shape[2] ** -0.5).masked_fill(~visible, -torch.inf)


def flash_forward(query, key, value, *lengths, **options):
    """torch's variable-length kernel needs CUDA. These two are its meaning, under its own signatures."""
    inspect.signature(varlen_attn).bind(query, key, value, *lengths, **options)
    assert options["window_size"][1] == 0
    scores = flash_scores(query, key, *lengths[:2], options["scale"], options["window_size"][0])
    output = weighted(scores.softmax(2), value)
    return (output, scores.logsumexp(2)) if "return_aux" in options else output


def flash_backward(*arguments, **options):
    on_meta = [each.to("meta") if torch.is_tensor(each) else each for each in arguments]
    torch.ops.aten._flash_attention_backward(*on_meta, **options)
    of_output, query, key, value, output, normaliser, *bounds = arguments[:8]
    assert (options["window_size_right"], arguments[11]) == (0, options["window_size_left"] < 0)
    with torch.enable_grad():
        query, key, value = inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        scores = flash_scores(query, key, *bounds, options["scale"], options["window_size_left"])
        weights = (scores - normaliser[..., None]).exp()
        change = weighted(weights, value) - weights.sum(2).t()[..., None] * output.detach()
        return torch.autograd.grad(change, inputs, of_output)


@contextmanager
def with_flash_attention(backward=flash_backward):
    attention.uses_kernel.cache_clear()
    try:
        with mock.patch.multiple(
            kernels, has_varlen_attention=lambda *_: True, varlen_attn=flash_forward, _flash_backward=backward
        ):
            yield
    finally:
        attention.uses_kernel.cache_clear()


@pytest.mark.parametrize("kernel", [False, True])
@settings(max_examples=30)
@given(trees, st.sampled_from([None, 1, 4, 11]), st.sampled_from([None, 1.5]), st.booleans(), st.booleans())
def test_attention_by_any_rule_is_that_of_each_line_alone(kernel, lines, window, cap, has_sinks, has_images):
    row = row_of(lines)
    *inputs, sinks = random_leaves(*[(len(row.tokens), heads, 8) for heads in (4, 2, 2)], (4,))
    rule = AttentionRule(0.4, window, None if kernel else cap, sinks if has_sinks else None)
    image_of, images = torch.arange(len(row.tokens)), []
    for run in row.runs if has_images else []:
        if len(own := row.paths[run.line][run.shared :]) == 9:
            images.append(range(own[0], own[-1] + 1))
            image_of[own] = int(own[0])
    if any(run.shared and row.paths[run.line][run.shared - 1] in image[:-1] for run in row.runs for image in images):
        image_of, images = torch.arange(len(row.tokens)), []  # packing never parts within an image
    with in_small_pieces(), with_flash_attention():
        found = attention.RowAttention(row, CPU, images).by(*inputs, rule, kernel=kernel)
        parts = []
        for run in row.runs:
            path = row.paths[run.line]
            query, key, value = (each[path] for each in inputs)
            ages = torch.arange(len(path))[:, None] - torch.arange(len(path))
            visible = ((ages >= 0) | (image_of[path, None] == image_of[path])) & (ages < (window or len(path)))
            scores = scores_of(query, key, 0.4)
            scores = (rule.cap * torch.tanh(scores / rule.cap) if rule.cap else scores).masked_fill(
                ~visible, -torch.inf
            )
            if has_sinks:
                scores = torch.cat([scores, sinks[:, None, None].expand(4, len(path), 1)], 2)
            parts.append(weighted(scores.softmax(2)[..., : len(path)], value)[run.shared :])
        assert_same_with_gradients(found, torch.cat(parts), [*inputs, sinks] if has_sinks else inputs)


def ignoring_the_sinks(of_output, query, key, value, output, normaliser, *others, **options):
    own = flash_scores(query, key, *others[:2], options["scale"], options["window_size_left"]).logsumexp(2)
    return flash_backward(of_output, query, key, value, output, own, *others, **options)


@pytest.mark.parametrize("backward", [flash_backward, ignoring_the_sinks])
def test_windows_and_sinks_take_the_kernel_only_if_it_is_right(backward, caplog):
    model = models.build("gpt_oss")
    with with_flash_attention(backward), mock.patch.object(kernels, "varlen_part", wraps=kernels.varlen_part) as part:
        assert packed.switch_on(model, CPU, torch.float32) is None
        part.reset_mock()
        logits_of(model, row_of([range(20)]))
    notice = "going on without the attention kernel for windows and sinks, which is slower: a trial gave other values"
    assert (part.call_count, notices_in(caplog)) == ((2, []) if backward is flash_backward else (0, [notice]))


def logits_of(model, row):
    inputs, _ = packed.inputs_for(model, row, CPU)
    return model(**inputs, **packed.attending(*packed.mixers_for(model, row, CPU))).logits


def rule_by_transformers(*tensors, **options):
    return inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)(*tensors, use_qk_l2norm_in_kernel=True, **options)


@settings(max_examples=25)
@given(trees)
def test_the_recurrence_is_that_of_each_line_alone(lines):
    row = row_of(lines)
    tokens, heads = (1, len(row.tokens)), [(2, 4), (2, 4), (4, 3)]
    leaves = random_leaves(*[(*tokens, *each) for each in [*heads, (4,), (4,)]], *[(*each, 4) for each in heads])
    inputs = DeltaInputs(*leaves[:3], leaves[3].sigmoid() / -8, leaves[4].sigmoid(), tuple(leaves[5:]))
    with in_small_pieces():
        found = RowRecurrence(row, CPU)(inputs)
    parts = []
    for run in row.runs:
        path, convolved = row.paths[run.line], []
        for each, filters in zip(inputs[:3], inputs.filters, strict=True):
            weight = filters.flatten(0, 1)[:, None]
            output = conv1d(each[:, path].flatten(2).mT, weight, padding=3, groups=len(weight))[..., : len(path)]
            convolved.append(silu(output).mT.unflatten(2, each.shape[2:]))
        parts.append(
            rule_by_transformers(*convolved, inputs.decay[:, path], inputs.strength[:, path])[0][:, run.shared :]
        )
    assert_same_with_gradients(found, torch.cat(parts, 1), leaves)


def test_a_group_takes_two_scans_however_its_replies_begin():
    row = row_of([(7,) * 256 + (8,) * alike + (9,) * 40 for alike in range(8)])
    assert [wave.scan._lengths.size for wave in RowRecurrence(row, CPU)._scans.waves] == [1, 8]


def chunk_rule(
    q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """These four need CUDA. They are their packages' signatures, around transformers' own plain functions."""
    assert torch.equal(cu_seqlens, cu_seqlens_cpu)
    plain, parts = inspect.unwrap(qwen.torch_chunk_gated_delta_rule), []
    for state, (start, stop) in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True):
        own = (each[:, start:stop] for each in (q, k, v, g, beta))
        parts.append(plain(*own, 64, state[None], output_final_state, use_qk_l2norm_in_kernel))
    outputs, states = zip(*parts, strict=True)
    return torch.cat(outputs, 1), torch.cat(states)


def next_rule(q, k, v, g, beta, **options):
    return inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)(q, k, v, g, beta, **options)


def causal_conv1d_fn(x, weight, activation):
    return inspect.unwrap(qwen.causal_conv1d_fn)(x, weight, activation=activation)


def causal_conv1d_update(x, conv_state, weight, activation):
    return inspect.unwrap(qwen.causal_conv1d_update)(x[..., None], conv_state, weight, activation=activation)[..., 0]


def forgetting_the_state(initial_state, **arguments):
    return chunk_rule(initial_state=0 * initial_state, **arguments)


@pytest.mark.parametrize(
    ("scan", "convolve", "causes"),
    [
        (chunk_rule, causal_conv1d_fn, {}),
        (
            forgetting_the_state,
            None,
            {"causal-conv1d": "ModuleNotFoundError", "flash-linear-attention": "a trial gave"},
        ),
    ],
)
def test_the_recurrent_kernels_are_used_only_if_they_are_there_and_right(scan, convolve, causes, caplog):
    model, scan, step = models.build("qwen3_5_text"), mock.Mock(side_effect=scan), mock.Mock(side_effect=next_rule)
    convolutions = SimpleNamespace(causal_conv1d_fn=convolve, causal_conv1d_update=causal_conv1d_update)
    packages = {
        "fla.ops.gated_delta_rule": SimpleNamespace(chunk_gated_delta_rule=scan, fused_recurrent_gated_delta_rule=step),
        "causal_conv1d": convolutions if convolve else None,
    }
    wanted = generate(decoder_for(model))
    with (
        mock.patch.dict(sys.modules, packages),
        mock.patch.object(recurrent_kernels, "available", lambda *_: True),
        mock.patch.object(convolution, "uses_kernels", cache(convolution.uses_kernels.__wrapped__)),
        mock.patch.object(delta_rule, "uses_kernels", cache(delta_rule.uses_kernels.__wrapped__)),
    ):
        assert_same(generate(decoder_for(model)), wanted)
    for notice, (package, cause) in zip(notices_in(caplog), causes.items(), strict=True):
        assert notice.startswith(f"going on without the kernels of {package}, which is slower: {cause}")
    assert (scan.call_count > 1, step.call_count > 1) == (not causes, not causes)


class _LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        sizes = [each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma2", "qwen3_5_text"])
def test_memory_grows_with_the_tokens_and_not_with_their_square(architecture):
    model = models.build(architecture, sliding_window=300)
    assert packed.switch_on(model, CPU, torch.float32) is None

    def kept_and_largest(tokens):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with _LargestTensor() as largest:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                logits = logits_of(model, row_of([[at % 40 for at in range(tokens)]]))
            logits.sum().backward()
        return torch.tensor([sum(kept.values()), largest.nbytes])

    assert (kept_and_largest(1024) / kept_and_largest(512)).max() < 2.05


def test_a_model_whose_window_is_only_in_its_mask_is_not_packed():
    """Its window is longer than the trial's lines, so the logits would agree."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PhimoeConfig(vocab_size=50, num_key_value_heads=1, sliding_window=500, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert "sliding windows of its config" in packed.switch_on(model, CPU, torch.float32)
