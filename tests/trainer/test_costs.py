"""What a step costs an accelerator, by counts; and its kernels, which are used only if they are right."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise.rl.algorithms import scores
from shardwise.rl.model import attention, norms
from shardwise.rl.trainer import activations
from shardwise.rl.trainer.fsdp import forward
from shardwise.weights.device import kernels
from tests.data.test_packing import as_the_kernel_is_documented
from tests.support import models
from tests.support.counting import WideTensors
from tests.support.processes import run_ranks
from tests.support.trainers import micro_batch_of
from tests.trainer.test_learner import DISTRIBUTION, compare_with_plain, learner_for, passes_of, samples, step

CPU = torch.device("cpu")


def micro_batch(count, **options):
    return micro_batch_of([each.datum for each in samples(count, **options)])


def all_reduces_by_micro_batches(folder):
    learner = learner_for(folder, replicas=2)
    passes, found = passes_of(learner), []
    for tokens in (1000, 18):
        passes.clear()
        with mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as all_reduce:
            step(learner, samples(12), tokens)
        found.append((len(passes), all_reduce.call_count))
    compare_with_plain(folder, samples(11), 18, replicas=2)
    return found


@pytest.mark.parametrize("ranks", [2, 4])
def test_replicas_add_up_their_gradients_once_an_update(tiny, ranks):
    (one, all_reduces), (many, all_reduces_of_many) = run_ranks(ranks, all_reduces_by_micro_batches, tiny())[0]
    assert one == 1 < many
    assert all_reduces == all_reduces_of_many


@pytest.mark.parametrize("train_entropy", [False, True])
def test_no_more_than_a_chunk_of_logits_is_ever_in_fp32(train_entropy):
    model = models.build(num_hidden_layers=1).to(torch.bfloat16)
    run = forward.Forward(model, CPU, torch.bfloat16, None, packing=True)
    batch = run.collate(micro_batch(6, lengths=(250, 300)))
    with WideTensors((DISTRIBUTION.vocabulary, model.config.vocab_size)) as wide:
        sum(each.sum() for each in run(batch, DISTRIBUTION, train_entropy=train_entropy)).backward()
    assert len(batch.targets) > 2 * activations.LOGITS_AT_ONCE
    assert 0 < wide.most_rows <= activations.LOGITS_AT_ONCE


@pytest.mark.parametrize("temperature", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["log-probabilities", "entropies", "both"])
def test_scores_and_their_gradients_are_those_of_a_categorical(temperature, used):
    torch.manual_seed(0)
    logits, weights = torch.randn(300, 20, requires_grad=True), torch.randn(2, 300)
    allowed = torch.tensor([each for each in range(17) if each not in (2, 9)])
    places = torch.randint(len(allowed), (300,))
    found = scores.score(logits, allowed[places], scores.Distribution(temperature, 17, (2, 9)), fused=False)
    categorical = torch.distributions.Categorical(logits=logits[:, allowed] / (temperature or 1))
    wanted = categorical.log_prob(places), categorical.entropy()
    torch.testing.assert_close(found, wanted)
    gradients = [torch.autograd.grad(sum(weights[at] @ each[at] for at in used), logits) for each in (found, wanted)]
    torch.testing.assert_close(*gradients)


def raising(*arguments, **options):
    raise RuntimeError("no kernel image")


def without_the_scale(*arguments, scale, **options):
    return as_the_kernel_is_documented(*arguments, scale=None, **options)


def with_no_gradient_for_the_keys(query, key, *arguments, **options):
    return as_the_kernel_is_documented(query, key.detach() + 0 * key, *arguments, **options)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (as_the_kernel_is_documented, None),
        (raising, "RuntimeError: no kernel image"),
        (without_the_scale, "a trial gave other values"),
        (with_no_gradient_for_the_keys, "a trial gave other values"),
    ],
)
def test_rows_stay_packed_if_the_attention_kernel_fails(kernel, cause, caplog):
    model, kernel = models.build(), mock.Mock(side_effect=kernel)
    attention.uses_kernel.cache_clear()
    try:
        with mock.patch.multiple(kernels, has_varlen_attention=lambda *_: True, varlen_attn=kernel):
            run = forward.Forward(model, CPU, torch.float32, None, packing=True)
    finally:
        attention.uses_kernel.cache_clear()
    notices = [f"going on without the attention kernel for packed rows, which is slower: {cause}"] if cause else []
    assert (run.obstacle, caplog.messages, kernel.call_count > 1) == (None, notices, not cause)


def zeros_for_a_summary(logits, *_):
    return torch.zeros(len(logits)), torch.zeros(len(logits))


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(raising, "RuntimeError: no kernel image"), (zeros_for_a_summary, "a trial gave other values")],
)
def test_a_kernel_for_log_probabilities_that_fails_gives_the_plain_path(kernel, cause, caplog):
    plain = forward.Forward(models.build(), CPU, torch.float32, None, packing=True)
    fakes = {"summarise_logits": kernel, "gradient_of_logits": lambda logits, *_: logits}
    with mock.patch.multiple(kernels, available=lambda on: True, **fakes):
        run = forward.Forward(models.build(), CPU, torch.float32, None, packing=True)
        found = run(run.collate(micro_batch(5)), DISTRIBUTION)
    assert caplog.messages == [f"going on without the fused kernel for log-probabilities, which is slower: {cause}"]
    torch.testing.assert_close(found, plain(plain.collate(micro_batch(5)), DISTRIBUTION))


@pytest.mark.parametrize(("architecture", "count"), [("llama", 5), ("qwen3", 9), ("gemma", 0), ("gpt2", 0)])
def test_only_the_usual_norms_are_fused(architecture, count, caplog):
    model = models.build(architecture)
    before = models.logits(model)
    with mock.patch.object(kernels, "available", lambda on: True):
        assert norms.fuse(model, CPU, torch.float32) == count
    torch.testing.assert_close(models.logits(model), before)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (raising, "RuntimeError: no kernel image"),
        (lambda states, _, weight, eps: states * weight, "a trial gave other values"),
    ],
)
def test_a_kernel_for_norms_that_fails_gives_the_plain_path(kernel, cause, caplog):
    model = models.build().to(torch.bfloat16)
    before = models.logits(model)
    with mock.patch.object(kernels, "available", lambda on: True), mock.patch.object(norms, "rms_norm", kernel):
        assert norms.fuse(model, CPU, torch.bfloat16) == 0
    assert torch.equal(models.logits(model), before)
    assert caplog.messages == [f"going on without the fused kernel for norms, which is slower: {cause}"]


def gradient_with_fused_norms(folder):
    with (
        mock.patch.object(kernels, "available", lambda on: True),
        mock.patch.object(scores, "can_fuse", lambda *_: False),
        mock.patch.object(norms, "_fused", side_effect=norms._fused) as fused,
    ):
        compare_with_plain(folder, samples(11), 40, tp=2)
    return fused.call_count


def test_fused_norms_train_under_fsdp_and_tensor_parallelism(tiny):
    assert (
        min(run_ranks(2, gradient_with_fused_norms, tiny("qwen3", num_attention_heads=4, num_key_value_heads=2))) > 20
    )
