"""Slots with rings and recurrent states: every reply has the log-probabilities that transformers gives it alone."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
from msgspec.structs import replace

from shardwise.errors import InputError
from shardwise.rl.generator.builtin.scheduler import Room
from shardwise.rl.generator.builtin.slot_decoder import SlotDecoder
from shardwise.rl.generator.builtin.slots import SPARE_TOKENS
from shardwise.rl.generator.settings import WeightFiles
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Sampling
from tests.generator.test_scheduler import ENDLESS, count_prompt_tokens, next_turn, random_tokens, scheduler_for
from tests.generator.test_step import decoder_for, worker_for
from tests.model.test_mixing import with_flash_attention
from tests.support import models
from tests.support.episodes_with_images import check_turns_with_images
from tests.support.hybrids import HYBRIDS, in_small_pieces
from tests.support.replies import logprobs_by, serve


@pytest.mark.parametrize(
    ("architecture", "changes"), [*((name, {}) for name in HYBRIDS), ("gemma2", {"sliding_window": 30})]
)
def test_random_episodes_have_the_log_probabilities_of_transformers(architecture, changes):
    """Replies end between two reads, rows join and move, and turns go on from, or rewrite, any earlier one."""
    model, chance = models.build(architecture, **changes), random.Random(0)
    sampling, contexts, asked = Sampling(0.7, 11, 46, (1, 2, 3, 4), ()), [()], 0
    with in_small_pieces():
        scheduler = scheduler_for(model, rows=4, tokens_a_read=3)
        assert isinstance(scheduler.decoder, SlotDecoder)
        read = count_prompt_tokens(scheduler)
        for turn in range(4):
            requests = []
            for seed in range(6):
                context = chance.choice(contexts[-6:])
                kept = context[: chance.choice([len(context)] * 3 + [chance.randint(0, len(context))])]
                requests.append(Request(as_ids([*kept, *random_tokens(chance, not kept, 18)]), seed, sampling))
            for reply in serve(scheduler, [*requests, replace(requests[0], seed=9)], turn):
                expected = logprobs_by(model, reply.prompt, reply.response, sampling)
                assert reply.logprobs == pytest.approx(expected, abs=1e-4)
                contexts.append(reply.prompt + reply.response)
                asked += len(reply.prompt)
    assert sum(read) < 0.75 * asked


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
def test_a_later_turn_reads_from_just_before_the_last_reply(architecture):
    scheduler = scheduler_for(models.build(architecture), tokens_a_read=4)
    read, prompt = count_prompt_tokens(scheduler), as_ids(range(3, 43))
    replies = serve(scheduler, [Request(prompt, seed, ENDLESS) for seed in range(3)], turn=0)
    for seed, reply in enumerate(replies[:2]):  # one at a time, so the first must leave the group's copy to the others
        serve(scheduler, [next_turn(reply, 8, 9, seed)], turn=1)
    without_the_reply = Request(as_ids([*prompt[:-2], *range(5, 17)]), 0, ENDLESS)
    serve(scheduler, [without_the_reply], turn=1)
    assert read == [40, SPARE_TOKENS + 6 + 3, SPARE_TOKENS + 6 + 3, SPARE_TOKENS - 2 + 12]
    assert len(scheduler.decoder.prefixes._kept) == 3  # the group's has made way


def test_a_layer_with_a_window_or_a_state_holds_no_more_for_a_longer_context():
    def bytes_of_a_row(architecture, tokens):
        decoder = decoder_for(models.build(architecture))
        decoder.begin(Room(1, tokens, 1))
        return decoder.nbytes

    a_token_of_a_layer = 2 * 32 * 4
    assert bytes_of_a_row("mistral", 100_000) == 2 * (6 + SPARE_TOKENS) * a_token_of_a_layer
    for architecture in ("gemma3_text", "qwen3_5_text"):  # one of their two layers attends to everything
        assert bytes_of_a_row(architecture, 2000) - bytes_of_a_row(architecture, 1000) == 1000 * a_token_of_a_layer


@pytest.mark.parametrize(("architecture", "kernel"), [("qwen3_5", False), ("gemma3", False), ("gemma3", True)])
def test_turns_with_images(tiny, architecture, kernel):
    engine, read_prompts, images = (
        worker_for(tiny(architecture), files=WeightFiles())._engine,
        SlotDecoder._read_prompts,
        [],
    )

    def counting(decoder, row, *rest):
        images.append(len(row.images))
        return read_prompts(decoder, row, *rest)

    with mock.patch.object(SlotDecoder, "_read_prompts", counting), with_flash_attention() if kernel else nullcontext():
        check_turns_with_images(engine, tiny(architecture), 1e-4)
    assert images == [0, 1, 0, 2, 3]


def test_gemma_3_refuses_image_tokens_without_an_image_and_images_for_vllm(tiny):
    vision = Vision(tiny("gemma3"), {})
    for token in ("<start_of_image>", "<image_soft_token>"):
        with pytest.raises(ValueError, match=f"image token {token}, but no image"):
            vision.expand(f"a{token}", [])
    with pytest.raises(InputError, match=r"line 1: a gemma3 model's images need generator\.engine=builtin"):
        vision.check_for_vllm("line 1")
