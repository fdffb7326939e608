"""Replies that come and go at any time, each with its own sampling, and later turns that reuse the earlier ones."""

import random
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from shardwise.rl.generator.builtin import slot_decoder
from shardwise.rl.generator.builtin.scheduler import Scheduler
from shardwise.rl.generator.settings import WeightFiles
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Sampling
from tests.generator.test_step import assert_same, decoder_for, worker_for
from tests.support import models, replay
from tests.support.episodes_with_images import check_turns_with_images
from tests.support.replies import finish, logprobs_by, sampled, serve

ENDLESS = Sampling(0.7, 6, 46, (), ())
KINDS = [
    Sampling(0.7, 14, 46, (1, 2), ()),
    Sampling(0.7, 40, 46, (), ("7", "m4")),
    Sampling(0.0, 5, 46, (1,), ()),
    Sampling(1.2, 9, 40, (1,), (), (5,), 0.9, 30),
]


def scheduler_for(model, rows=64, tokens_a_read=1, **options):
    return Scheduler(decoder_for(model, **options), models.tokenizer(), rows, tokens_a_read)


def count_prompt_tokens(scheduler):
    """A list that gets the number of tokens in each pass over prompts."""
    counts, decoder = [], scheduler.decoder
    read = decoder._read_prompts
    decoder._read_prompts = lambda row, *rest: counts.append(len(row.tokens)) or read(row, *rest)
    return counts


def random_tokens(chance, least, most):
    return [chance.randrange(3, 40) for _ in range(chance.randint(least, most))]


def next_turn(before, *tokens, seed=0):
    return Request(as_ids([*before.prompt, *before.response, *tokens]), seed, ENDLESS)


@pytest.mark.parametrize(
    ("architecture", "tokens_a_read"), [("llama", 1), ("llama", 4), ("lfm2", 4), ("gemma2", 4), ("qwen3_5_text", 4)]
)
def test_a_reply_is_the_same_whatever_comes_and_goes_beside_it(architecture, tokens_a_read):
    model, chance = models.build(architecture), random.Random(tokens_a_read)
    requests = [Request(as_ids(random_tokens(chance, 1, 3 + 3 * id)), id, KINDS[id % 4]) for id in range(24)]
    alone = scheduler_for(model)
    wanted = [serve(alone, [request])[0] for request in requests]

    with replay.graphs_on_the_cpu():
        scheduler = scheduler_for(model, 20, tokens_a_read)
        parts, ended, added = [[] for _ in requests], {}, 0
        while len(ended) < len(requests):
            for id in range(added, added := min(added + chance.randint(0, 5), len(requests))):
                scheduler.add(id, requests[id], turn=id % 3 or None)
            outputs = scheduler.step()
            under_way = sorted(set(range(added)) - ended.keys() - {output.id for output in outputs})
            outputs += map(scheduler.abort, chance.sample(under_way, len(under_way) // 4))
            for output in outputs:
                parts[output.id].append(output)
                if output.stop_reason:
                    ended[output.id] = output.stop_reason
                else:
                    begun = np.concatenate([part.tokens for part in parts[output.id]])
                    scheduler.add(output.id, requests[output.id], begun, output.id % 3 or None)
    assert_same([sampled(request, parts[id], ended[id]) for id, request in enumerate(requests)], wanted)
    assert set(ended.values()) == {"eos", "stop", "length"}
    assert max(sum(len(part.tokens) > 0 for part in each) for each in parts) > 1


def test_only_replies_without_a_row_count_as_queued():
    scheduler = scheduler_for(models.build(), rows=2, tokens_a_read=4)
    for id in range(5):
        scheduler.add(id, Request(as_ids([5, 6 + id]), id, ENDLESS))
    scheduler.step()
    assert scheduler.queued() == [2, 3, 4]
    assert [len(scheduler.abort(id).tokens) for id in (0, 3)] == [1, 0]
    assert finish(scheduler, 3).keys() == {1, 2, 4}


def test_slots_are_made_for_what_is_asked_and_not_for_the_longest_context():
    scheduler = scheduler_for(models.build(), longest=1 << 40)
    scheduler.add(0, Request(as_ids([5, 6]), 0, ENDLESS))
    scheduler.step()
    assert (scheduler.decoder.slots.rows, scheduler.decoder.slots.tokens) == (1, 8)
    scheduler.add(1, Request(as_ids([7] * 80), 0, ENDLESS))
    scheduler.step()
    assert (scheduler.decoder.slots.rows, scheduler.decoder.slots.tokens) == (16, 96)


@pytest.mark.parametrize("tokens_a_read", [1, 4])
def test_a_later_turn_reads_only_what_is_new(tokens_a_read):
    scheduler = scheduler_for(models.build(), tokens_a_read=tokens_a_read)
    read = count_prompt_tokens(scheduler)
    (reply,) = serve(scheduler, [Request(as_ids(range(3, 33)), 0, ENDLESS)], turn=0)
    for turn in (1, 2):
        (reply,) = serve(scheduler, [next_turn(reply, 8, 9, 10)], turn)
    assert read == [30, 4, 4]  # the reply's last token, and the three that follow it
    assert len(scheduler.decoder.prefixes._kept) == 1

    rewritten = Request(as_ids([*range(3, 23), 4, 4]), 0, ENDLESS)
    serve(scheduler, [rewritten], turn=3)
    serve(scheduler, [rewritten])  # outside an episode nothing is reused, so that a run repeats
    scheduler.decoder.forget()
    serve(scheduler, [rewritten], turn=4)
    assert read[3:] == [2, 22, 22]


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v3"])
def test_every_branch_of_random_episodes_has_the_log_probabilities_of_transformers(architecture):
    model, chance = models.build(architecture), random.Random(0)
    scheduler, contexts, asked = scheduler_for(model, rows=5), [()], 0
    read = count_prompt_tokens(scheduler)
    for turn in range(5):
        requests = []
        for seed in range(7):
            context = chance.choice(contexts)
            kept = context[: chance.choice([len(context), chance.randint(0, len(context))])]
            requests.append(Request(as_ids([*kept, *random_tokens(chance, not kept, 4)]), seed, ENDLESS))
        for reply in serve(scheduler, requests, turn):
            expected = logprobs_by(model, reply.prompt, reply.response, ENDLESS)
            assert reply.logprobs == pytest.approx(expected, abs=1e-4)
            contexts.append(reply.prompt + reply.response)
            asked += len(reply.prompt)
    assert sum(read) < asked / 2


def test_2000_episodes_at_once_keep_their_cache_within_its_limit(monkeypatch):
    """Only a tenth of them fit, so a later turn must go before the episodes that have not started."""
    a_token, sampling, chance = 2 * 2 * 32 * 4, replace(ENDLESS, max_new_tokens=1), random.Random(0)
    limit = 200 * 12 * a_token
    monkeypatch.setattr(slot_decoder, "_PREFIXES_OF_A_HOST", limit / slot_decoder.psutil.virtual_memory().total)
    scheduler, ended = scheduler_for(models.build()), 0
    read, prompts = count_prompt_tokens(scheduler), [random_tokens(chance, 10, 10) for _ in range(2000)]
    for id, prompt in enumerate(prompts):
        scheduler.add(id, Request(as_ids(prompt), id, sampling), turn=0)
    while ended < 4000:
        for output in scheduler.step():
            ended += 1
            if output.id < 2000:
                prompt = as_ids([*prompts[output.id], *output.tokens, 5])
                scheduler.add(2000 + output.id, Request(prompt, 0, sampling), turn=1)
        assert scheduler.decoder.prefixes.nbytes <= limit
    assert sum(read) <= 2000 * (10 + 2)


def test_a_turn_reads_only_its_own_images_and_never_reuses_the_keys_of_another(tiny):
    folder, read = tiny("qwen2_5_vl"), []
    engine = worker_for(folder, files=WeightFiles())._engine
    read_prompts = slot_decoder.SlotDecoder._read_prompts

    def counting(decoder, row, *rest):
        read.append((len(row.tokens), len(row.images)))
        return read_prompts(decoder, row, *rest)

    with mock.patch.object(slot_decoder.SlotDecoder, "_read_prompts", counting):
        first, second, third, fourth = check_turns_with_images(engine, folder, 1e-4)
    # Three of a reply's four tokens were read as it was sampled.
    assert read[:4] == [(first, 0), (second - first - 3, 1), (third - second - 3, 0), (fourth - third - 3, 2)]
    assert read[4] == (fourth - first - 3, 3)
