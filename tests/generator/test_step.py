"""The decoding step as an accelerator runs it: replayed, read every few tokens, and with kernels that may fail."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch

from shardwise import Publisher, RunError
from shardwise.rl.generator.builtin import engine, noise, slots
from shardwise.rl.generator.builtin.padded_decoder import PaddedDecoder
from shardwise.rl.generator.builtin.scheduler import Room
from shardwise.rl.generator.builtin.slot_decoder import SlotDecoder
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.model import packed
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.model.lora import Adapters
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.requests import Sampling
from shardwise.weights import device
from shardwise.weights.device import kernels
from tests.support import models, replay
from tests.support.replies import Prompted, from_decoder, from_worker

SAMPLING = Sampling(0.7, 14, 46, (1, 2), ())
REQUESTS = [
    Prompted((0, 5, 6, 7, 8, 9, 10, 11), (1, 2**64 - 1, 3)),
    Prompted((0, 9), (4, 5)),
    Prompted((0, 8, 7), (7, 8, 9)),
]
MANY = [Prompted((0, *range(5, 6 + at)), (at, 100 + at, 200 + at)) for at in range(11)]
DECODE = models.tokenizer().decode


def decoder_for(model, **options):
    model = copy.deepcopy(model)
    rotary = Rotary(model)
    if packed.switch_on(model, model.device, model.dtype):
        return PaddedDecoder(model, rotary)
    return SlotDecoder(model, None, rotary, **options)


def generate(decoder, requests=REQUESTS, sampling=SAMPLING, rows=64, tokens_a_read=1):
    return from_decoder(decoder, requests, sampling, rows, tokens_a_read)


def assert_same(found, wanted):
    assert [(each.response, each.stop_reason) for each in found] == [
        (each.response, each.stop_reason) for each in wanted
    ]
    for one, other in zip(found, wanted, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def notices_in(caplog):
    """Ours. transformers has one for a recurrent layer's plain functions, once in a process."""
    return [record.getMessage() for record in caplog.records if record.name.startswith("shardwise")]


def worker_for(folder, batch=None, lora=None, **options):
    settings = GeneratorSettings(batch=batch)
    lora = lora or LoraSettings()
    return GeneratorWorker(GeneratorSetup(ModelSettings(str(folder)), settings, lora, "g", [0], 1 << 20, 99, **options))


@pytest.mark.parametrize(
    ("architecture", "batch", "sampling", "texts", "logprob"),
    [
        (
            "llama",
            None,
            SAMPLING,
            "m v?79fcwccc<eos>|kgvwm4y nkp   |<bos>?<eos>|r3<unk><end>|y7r?jn2j<end>|.<unk>04hg.<unk>l<end>|"
            "<unk><unk><unk>i<end>|i4geo<unk><unk><unk><unk><unk><unk><unk><unk>v",
            -221.5468,
        ),
        (
            "llama",
            4,
            Sampling(1.0, 14, 46, (1,), ("ab", "7"), (5, 9)),
            "mqs?89icvc<end><eos>|kgvwm42+nkp  <bos>|<bos>?<eos>|r0<unk><end><unk><unk>0nzulh?:|y7|"
            "..01h4.<unk>l<end>.7|<unk>nvi7|i4geo<unk>22:7",
            -253.4115,
        ),
        (
            "qwen3_moe",
            None,
            Sampling(1.3, 14, 46, (1, 2), (), (), 0.8, 20),
            "mka=58j<end>|kmv5m328kkp88<unk>|<end>|reav<eos>|s+re?<bos>24aw4=21|v=00j0?<unk>qm= =8| gvd75k=bj7:pb|"
            "ikijma00? kk<bos>w",
            -223.1326,
        ),
        (
            "gemma2",
            5,
            SAMPLING,
            "mkvw79tcwc<end>|kkwwm44+nkk  <bos>|<bos>?<unk>7vz+?xdw?+4|r0<unk><end>|y7r?jm2f<end>|..04h4.<unk>lk.7?8|"
            "<eos>|iyggoc22?7<bos><bos><bos>s",
            -284.6401,
        ),
    ],
    ids=["plain", "stops and banned ids", "top-k and top-p", "windows"],
)
def test_the_samples_are_those_of_version_0_1(tiny, architecture, batch, sampling, texts, logprob):
    as_then = {"attn_logit_softcapping": 50.0, "query_pre_attn_scalar": 256} if architecture == "gemma2" else {}
    rollouts = from_worker(worker_for(tiny(architecture, **as_then), batch, files=WeightFiles()), REQUESTS, sampling)
    assert "|".join(DECODE(each.response) for each in rollouts) == texts
    assert sum(sum(each.logprobs) for each in rollouts) == pytest.approx(logprob, abs=1e-3)


def test_the_noise_is_that_of_numpy_for_the_seed():
    seeds, drawn = [0, 1, 2**63, 2**64 - 1, 12345], [0, 0, 0, 780, 7]
    streams = noise.streams(seeds, drawn)
    found = torch.cat([noise.gumbel(streams, 780) for _ in range(20)], 1)
    for row, seed, skipped in zip(found, seeds, drawn, strict=True):
        wanted = np.random.default_rng(seed).gumbel(size=skipped + len(row))[skipped:]
        assert torch.equal(row, torch.from_numpy(wanted).float())


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.parametrize("sampling", [SAMPLING, Sampling(1.0, 21, 46, (1,), ("m4", "7", "2+nk"), (5, 9))])
def test_reading_every_few_tokens_changes_no_sample(architecture, sampling):
    decoder = decoder_for(models.build(architecture))
    assert_same(generate(decoder, MANY, sampling, 7, tokens_a_read=8), generate(decoder, MANY, sampling))


def test_a_row_is_never_fed_beyond_its_last_position():
    """GPT-2 has no embedding for it."""
    decoder = decoder_for(models.build("gpt2", max_position_embeddings=16))
    requests = [Prompted(tuple(range(3, 9)), (seed,)) for seed in range(12)]
    rollouts = generate(decoder, requests, Sampling(1.0, 10, 46, (1, 2, 3), ()), 3, tokens_a_read=8)
    assert max(len(each.prompt + each.response) for each in rollouts) == 16


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "deepseek_v3", "gpt2", "gemma2", "qwen3_5_text"])
def test_replaying_the_step_changes_no_sample(architecture, caplog):
    model = models.build(architecture)
    others = Sampling(1.2, 9, 46, (1,), (), (5,), 0.9, 30)
    with replay.graphs_on_the_cpu() as recorder:
        decoder = decoder_for(model)
        found = [generate(decoder, MANY, sampling, 26, 4) for sampling in (SAMPLING, others)]
        recorded = recorder.recorded
        generate(decoder, MANY, SAMPLING, 26, 4)
    assert (decoder.uses_graphs, notices_in(caplog)) == (True, [])
    assert recorder.recorded == recorded < recorder.replayed / 4
    for rollouts, sampling in zip(found, (SAMPLING, others), strict=True):
        assert_same(rollouts, generate(decoder_for(model), MANY, sampling))


class Raising(replay.Recorder):
    def record(self, step):
        step()
        raise RuntimeError("operation not permitted\nand more lines")


class Idle(replay.Recorder):
    def record(self, step):
        step()
        return lambda: None


class RaisingAfterTheTrial(replay.Recorder):
    def record(self, step):
        return Raising.record(self, step) if replay.Recorder.recorded > 1 else super().record(step)


@pytest.mark.parametrize(
    ("recorder", "cause"),
    [
        (Raising, "RuntimeError: operation not permitted"),
        (RaisingAfterTheTrial, "RuntimeError: operation not permitted"),
        (Idle, "a trial gave other values"),
    ],
)
def test_a_graph_that_fails_gives_the_plain_step_and_a_notice(recorder, cause, caplog):
    model = models.build("qwen3_5_text")  # a recurrent state must not take the failed step twice
    with replay.graphs_on_the_cpu(recorder):
        decoder = decoder_for(model)
        found = generate(decoder, MANY, tokens_a_read=4)
    assert notices_in(caplog) == [f"going on without CUDA graphs, which is slower: {cause}"]
    assert not decoder.uses_graphs
    assert_same(found, generate(decoder_for(model), MANY))


def test_experts_that_read_from_the_device_are_not_replayed(caplog):
    model = models.build("mixtral")
    model.set_experts_implementation("eager")
    with replay.graphs_on_the_cpu():
        found = generate(decoder_for(model))
    assert "without CUDA graphs" in caplog.text
    assert_same(found, generate(decoder_for(model)))


def right_kernel(query, key, value, keys, values, lengths, *rule):
    """A kernel reads only what a row holds, so the rest of its slot may be anything."""
    unused = (torch.arange(keys.shape[2]) >= lengths[:, None])[:, None, :, None]
    keys[: len(query)].masked_fill_(unused, 0)
    values[: len(query)].masked_fill_(unused, 0)
    return slots.MaskedAttention(lengths, keys.shape[2])(query, key, value, keys, values, AttentionRule(*rule))


def kernel_without_the_scale(*arguments):
    return right_kernel(*arguments[:6], None)


def kernel_that_stores_nothing(query, key, value, keys, values, *rest):
    return right_kernel(query, key, value, keys.clone(), values.clone(), *rest)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (right_kernel, None),
        (mock.Mock(side_effect=ImportError("no triton")), "ImportError: no triton"),
        (kernel_without_the_scale, "a trial gave other values"),
        (kernel_that_stores_nothing, "a trial gave other values"),
    ],
)
def test_the_attention_kernel_is_used_only_if_it_is_right(kernel, cause, caplog):
    model = models.build()
    with mock.patch.multiple(kernels, available=lambda on: True, attend_to_slots=kernel), replay.graphs_on_the_cpu():
        decoder = decoder_for(model)
        found = generate(decoder, MANY, rows=20, tokens_a_read=4)
    notices = [f"going on without the attention kernel for decoding, which is slower: {cause}"] if cause else []
    assert (caplog.messages, decoder.uses_kernel, decoder.uses_graphs) == (notices, not cause, True)
    assert_same(found, generate(decoder_for(model), MANY))


def test_slots_that_held_no_numbers_do_not_reach_a_sample():
    model, empty = models.build(), torch.empty
    long = Sampling(1.0, 90, 46, (), ())
    with mock.patch.object(slots.torch, "empty", lambda *shape, **rest: empty(*shape, **rest).fill_(torch.nan)):
        found = generate(decoder_for(model), sampling=long)
    assert_same(found, generate(decoder_for(model), sampling=long))


def test_logits_that_are_not_finite_stop_the_run():
    decoder = decoder_for(models.build())
    decoder._model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(decoder, tokens_a_read=8)


def test_slots_come_from_the_free_memory_within_the_engine_s_share():
    model, a_slot = models.build(), 2 * 2 * 32 * 4 * 100_012

    def rows(free, memory=None, most_rows=1024, prefixes=False):
        decoder = decoder_for(model, memory=memory)
        with mock.patch.multiple(device, HOST=None, free_bytes=lambda on: free, return_freed_memory=lambda: None):
            count = decoder.begin(Room(min(33, most_rows), 100_012, most_rows, prefixes))
        assert decoder.slots.nbytes == count * a_slot
        return count

    # Reading a prompt of that length takes the memory of 32 slots, and a tenth is left free.
    assert [rows(count * a_slot) for count in (1, 50, 60, 1000)] == [1, 12, 21, 33]
    assert rows(60 * a_slot, memory=50 * a_slot) == rows(50 * a_slot, memory=60 * a_slot) == 12
    assert rows(60 * a_slot, most_rows=5) == 5
    assert rows(60 * a_slot, prefixes=True) == 16  # a quarter is left for earlier turns


@pytest.mark.parametrize("rank", [None, 2])
def test_sleep_frees_the_slots_and_no_graph_outlives_it(tiny, rank):
    lora, trained = LoraSettings(rank=rank), models.build(seed=1)
    if rank:
        trained = Adapters(models.on_meta(tiny()), lora, torch.float32).to_empty(device="cpu")
        for parameter in trained.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
    with replay.graphs_on_the_cpu() as recorder, Publisher(trained, "127.0.0.1:0") as publisher:
        worker, rounds, blockers = worker_for(tiny(), lora=lora, sleeps=True), [], []
        publisher.push(1)
        for _ in range(2):
            with mock.patch.object(engine, "load_base", side_effect=AssertionError("read from the disk")):
                worker.wake_weights()
            worker.pull(publisher.address, 1, 10)
            worker.wake_cache()
            rounds.append((from_worker(worker, REQUESTS, SAMPLING), recorder.recorded))
            assert len(worker.memory_holders()) == 2
            sizes = [each.numel() for each in worker._engine._model.parameters()]
            worker.sleep()
            assert len(worker.memory_holders()) == 1
            blockers += [torch.empty(size) for size in sizes]  # so that the weights wake elsewhere
        worker.disconnect()
    assert rounds[0][0] == rounds[1][0]
    assert rounds[0][1] < rounds[1][1]


def test_no_graph_is_replayed_over_weights_that_moved():
    with replay.graphs_on_the_cpu():
        decoder = decoder_for(models.build())
        before = generate(decoder)
        weight = decoder._model.model.norm.weight
        weight.data = weight.data.clone()
        assert generate(decoder) == before


def test_the_engine_pulls_by_the_chosen_transport(tiny):
    with Publisher(models.build(), "127.0.0.1:0") as publisher:
        publisher.push(1)
        worker = worker_for(tiny(), transport="tcp")
        worker.pull(publisher.address, 1, 10)
        publisher.push(2)
        assert worker._engine._connection.subscriber.pull(2).transport == "tcp"
        worker.disconnect()
