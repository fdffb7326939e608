"""Replies that come and go on real vLLM: set aside and taken up again, in later turns, and with images."""

import subprocess

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from shardwise import Publisher
from shardwise.rl.generator.settings import WeightFiles
from shardwise.rl.model.lora import Adapters
from shardwise.rl.model.settings import LoraSettings
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Sampling
from tests.support import models
from tests.support.episodes_with_images import check_turns_with_images
from tests.support.processes import Process, kept
from tests.support.replies import finish, logprobs_by, serve
from tests.vllm.support import LONG, SIZES, python_for_images, start_engine, vllm_model

ENDLESS = Sampling(0.7, 12, 46, (), ())
BLOCK = 128  # tokens; vLLM's cache keeps only whole blocks


def assert_sampled_by(model, context, tokens, logprobs, sampling=ENDLESS, tolerance=5e-4):
    assert list(logprobs) == pytest.approx(logprobs_by(model, context, tokens, sampling), abs=tolerance)


def check_different_samplings_together(engine, model):
    kinds = [ENDLESS, replace(ENDLESS, temperature=1.3, max_new_tokens=3), replace(ENDLESS, max_new_tokens=7)]
    replies = serve(engine, [Request(as_ids([0, 9]), seed, kind) for seed, kind in enumerate(kinds)])
    assert [len(each.response) for each in replies] == [12, 3, 7]
    for each, kind in zip(replies, kinds, strict=True):
        assert_sampled_by(model, each.prompt, each.response, each.logprobs, kind)


def check_a_stop_string_across_an_abort(engine):
    greedy = Request(as_ids([0, 9, 17]), 0, replace(ENDLESS, temperature=0.0))
    (whole,) = serve(engine, [greedy])
    stop = models.tokenizer().decode(whole.response[:4])
    engine.add(0, replace(greedy, sampling=replace(greedy.sampling, stop=(stop,))), as_ids(whole.response[:2]))
    output = finish(engine, 1)[0]
    assert (tuple(output.tokens), len(output.logprobs), output.stop_reason) == (whole.response[2:4], 2, "stop")


def check_replies():
    """Returns how many tokens vLLM read for a first turn, a second, and that second again after a pull."""
    engine, read = kept.worker._engine, []
    vllm_model().model.embed_tokens.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    model, newer = models.build(seed=1, **SIZES), models.build(seed=2, **SIZES)

    def tokens_read_for(prompt):
        read.clear()
        (reply,) = serve(engine, [Request(as_ids(prompt), 0, ENDLESS)], turn=0)
        assert_sampled_by(model, reply.prompt, reply.response, reply.logprobs)
        return read[0], (*reply.prompt, *reply.response, 5, 6)

    with Publisher(model, "127.0.0.1:0") as publisher:
        publisher.push(1)
        engine.pull(publisher.address, 1, 30)
        check_different_samplings_together(engine, model)
        check_a_stop_string_across_an_abort(engine)
        first, next_prompt = tokens_read_for(LONG[:250])
        second, _ = tokens_read_for(next_prompt)

        requests = [Request(as_ids([0, 5 + id]), id, ENDLESS) for id in range(5)]
        for id, request in enumerate(requests):
            engine.add(id, request)
        for _ in range(4):
            assert engine.step() == []
        assert (engine.capacity, engine.queued()) == (3, [3, 4])
        begun = [engine.abort(id) for id in range(5)]
        assert [len(each.tokens) > 1 for each in begun] == [True, True, True, False, False]
        assert_sampled_by(model, requests[0].prompt, begun[0].tokens, begun[0].logprobs)

        model.load_state_dict(newer.state_dict())
        publisher.push(2)
        engine.start_fetch(publisher.address, 2, 30)
        while not engine.has_fetched():
            pass
        engine.pull(publisher.address, 2, 30)
        for id, request in enumerate(requests):
            engine.add(id, request, begun[id].tokens)
        for id, rest in finish(engine, 5).items():
            assert len(begun[id].tokens) + len(rest.tokens) == 12
            assert_sampled_by(
                newer, np.concatenate([requests[id].prompt, begun[id].tokens]), rest.tokens, rest.logprobs
            )
        again, _ = tokens_read_for(next_prompt)
        engine.disconnect()
    return first, second, again


def test_replies_go_on_across_a_pull_and_later_turns_reuse_the_cache_until_then(tiny, host):
    with Process(host) as engine:
        engine.call(start_engine, tiny("llama", **SIZES), max_num_seqs=3, transport="tcp")
        assert engine.call(check_replies) == (250, 264 - 2 * BLOCK, 264)


def check_adapters_from_files(folder, adapter_folder):
    import peft

    adapters = Adapters(models.on_meta(folder), LoraSettings(rank=4), torch.float32).to_empty(device="cpu")
    for parameter in adapters.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    adapters.write(adapter_folder)
    start_engine(folder, files=WeightFiles(3, str(adapter_folder)), lora=4, dtype="bfloat16")
    (reply,) = serve(kept.worker._engine, [Request(as_ids([0, 9]), 0, ENDLESS)])
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert reply.logprobs != pytest.approx(logprobs_by(base, reply.prompt, reply.response, ENDLESS), abs=0.5)
    adapted = peft.PeftModel.from_pretrained(base, adapter_folder)
    assert_sampled_by(adapted, reply.prompt, reply.response, reply.logprobs, tolerance=0.2)


@pytest.mark.all_pairs
def test_an_engine_with_no_trainer_takes_adapters_from_files(tiny, tmp_path, host):
    with Process(host) as engine:
        engine.call(check_adapters_from_files, tiny("llama", **SIZES), tmp_path)


def check_images(folder):
    start_engine(folder, files=WeightFiles())
    check_turns_with_images(kept.worker._engine, folder, 5e-4)


@pytest.mark.all_pairs
def test_images_in_later_turns(tiny, tmp_path, host):
    program = f"from tests.vllm.test_replies import check_images; check_images('{tiny('qwen2_5_vl')}')"
    command = host.command(python_for_images(tmp_path), "-c", program)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
