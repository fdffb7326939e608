"""What the engine reads, and the tree that records it."""

import asyncio
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import trl
from openai.types.chat import ChatCompletionMessage
from PIL import Image

from shardwise.errors import InputError, LimitError
from shardwise.rl.agents.pool import EpisodeFailedError
from shardwise.rl.data.examples import Example
from tests.support import models
from tests.support.episodes import ROW, call, showing

DROPS_EARLIER = showing("message.content if loop.last else message.content.split('</think>')[-1]")
DROPS_ALL = showing("message.content.split('</think>')[-1]")
QUESTION = [{"role": "user", "content": "q"}]


def talk(turns, change=lambda message: message, **options):
    async def rollout(policy, row):
        messages = [{"role": "user", "content": row["prompt"]}]
        for turn in range(turns):
            reply = await policy.chat(messages, **options)
            messages += [change(reply.message), {"role": "user", "content": f"more {turn}"}]
        return 1.0

    return rollout


def contexts(trajectory):
    """For each sampled span, its ancestors joined."""
    return [
        [token for at in trajectory.path(index)[:-1] for token in trajectory.spans[at].tokens.tolist()]
        for index, span in enumerate(trajectory.spans)
        if span.sampled
    ]


def test_sampled_ids_are_kept_though_the_tokenizer_would_give_others(stage):
    on = stage()
    spelled = [*(token for letter in "the" for token in on.encode(letter)), *on.encode("<end>")]
    assert spelled != on.encode("the<end>")
    trajectory = on.play(talk(3), spelled)
    assert on.requests[1].prompt.tolist() == [
        *on.encode("<bos>user: what is 2+3?<end>\nassistant: "),
        *spelled,
        *on.encode("\nuser: more 0<end>\nassistant: "),
    ]
    assert contexts(trajectory) == [request.prompt.tolist() for request in on.requests]
    assert [(span.parent, span.turn) for span in trajectory.spans] == [
        (None, 0),
        (0, 0),
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
    ]
    assert (trajectory.completion, trajectory.reward, len(trajectory.messages)) == ("the", 1.0, 6)
    seeds = [request.seed for request in on.requests]
    assert (seeds[0], len(set(seeds))) == (7, 3)


@pytest.mark.parametrize(
    ("reply", "options", "reason", "then"),
    [
        ("wxyz", {"max_tokens": 2}, "length", "wx<end>\nuser"),
        ("wxyz", {"stop": "y"}, "stop", "wxy<end>\nuser"),
        ("wx<eos>", {}, "eos", "wx<eos><end>\nuser"),
    ],
)
def test_the_template_closes_a_reply_that_did_not_close_itself(stage, reply, options, reason, then):
    on = stage()
    trajectory = on.play(talk(2, **options), reply)
    assert f"assistant: {then}" in on.read()
    assert (len(trajectory.leaves), trajectory.stop_reason) == (1, reason)


@pytest.mark.parametrize(
    ("template", "change", "shown", "leaves"),
    [
        (DROPS_EARLIER, dict, "assistant:  y <end>", 3),
        (DROPS_ALL, dict, "assistant:  y <end>", 3),
        (None, lambda message: {**message, "content": "z"}, "assistant: z<end>", 3),
        (showing("message.content | trim"), dict, "x</think> y <end>", 1),
        (None, lambda message: ChatCompletionMessage(**message), "x</think> y <end>", 1),
    ],
)
def test_history_forks_the_tree_if_it_is_rewritten(stage, template, change, shown, leaves):
    on = stage(template=template)
    trajectory = on.play(talk(3, change), "x</think> y ")
    assert (on.read().count(shown), len(trajectory.leaves)) == (2, leaves)
    assert contexts(trajectory) == [request.prompt.tolist() for request in on.requests]
    given = sum(len(span.tokens) for span in trajectory.spans if not span.sampled)
    assert given <= len(on.requests[-1].prompt)  # what the branches share is kept once


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "phi3", "gemma"])
def test_under_real_templates_the_engine_reads_what_the_template_renders(stage, name):
    on = stage(template=Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text())
    trajectory = on.play(talk(3, max_tokens=2), "xyz")
    assert on.read() == on.tokenizer.apply_chat_template(
        trajectory.messages[:-1], tokenize=False, add_generation_prompt=True
    )
    assert len(trajectory.leaves) == (3 if name == "qwen3" else 1)  # which opens only the last reply with <think>


@pytest.mark.parametrize(
    "data",
    [
        {"system": "be brief", "template_options": {"bos_token": "!"}},
        {"template": "raw"},
        {"overlong": "truncate_middle", "max_prompt_tokens": 9},
    ],
)
def test_the_first_turn_is_the_single_turn_prompt(stage, data):
    on = stage(data=data)
    example = ROW._replace(variables={"tools": [{"type": "function", "function": {"name": "of_the_row"}}]})
    trajectory = on.play(talk(2), "x", example=example)
    (prompt,) = on.renderer.render([example])
    assert on.requests[0].prompt.tolist() == on.renderer.truncated(prompt, data.get("max_prompt_tokens", 999)).tokens
    assert len(trajectory.leaves) == 1


def test_sample_matches_ids(stage):
    async def rollout(policy, row):
        first = await policy.sample([5, 6])
        assert (first.tokens, first.logprobs, first.versions) == ([9, 2], [-1, -1], [0, 0])
        await policy.sample(np.array([5, 6, *first.tokens]))
        await policy.sample([5, 6, 9, 7])
        return {"a": 1, "b": 0.5}

    trajectory = stage().play(rollout, [9, 2])
    found = [(span.parent, span.tokens.tolist(), span.sampled) for span in trajectory.spans]
    assert found == [(None, [5, 6], False), (0, [9, 2], True), (1, [9, 2], True), (0, [9, 7], False), (3, [9, 2], True)]
    assert (trajectory.reward, trajectory.parts) == (1.5, {"a": 1, "b": 0.5})


@pytest.mark.parametrize(("settings", "reason", "turns"), [({"max_turns": 2}, "turns", 2), ({"room": 40}, "length", 1)])
def test_an_episode_that_raises_after_a_limit_has_returned_none(stage, settings, reason, turns):
    async def rollout(policy, row):
        with pytest.raises(LimitError):
            await talk(9)(policy, row)
        raise ValueError("as a client would")

    on = stage(**settings)
    trajectory = on.play(rollout, "a long enough reply")
    assert (trajectory.reward, trajectory.stop_reason, trajectory.turns) == (None, reason, turns)
    assert sum(len(span.tokens) for span in trajectory.spans) <= settings.get("room", 999)


def test_calls_within_the_limit_are_kept_when_one_beside_them_meets_it(stage):
    async def rollout(policy, row):
        await asyncio.gather(*map(policy.chat, "abc"))

    trajectory = stage(max_turns=2).play(rollout, "x")
    assert (trajectory.turns, trajectory.messages[0]["content"], trajectory.stop_reason) == (2, "b", "turns")


def test_a_bad_argument_is_refused_and_takes_no_turn(stage):
    async def rollout(policy, row):
        for arguments in ([[]], [[{"content": "q"}]], [QUESTION, [3]], [QUESTION, None, 0], [QUESTION, None, 1, [""]]):
            with pytest.raises(InputError):
                await policy.chat(*arguments)
        for ids in ([], [-1], [10**6], [0.5], "text", [[1], [1, 2]]):
            with pytest.raises(InputError):
                await policy.sample(ids)
        await policy.chat([{"role": "user", "content": "\ud800", "extra": {1: 10**30, "n": float("nan")}}])

    trajectory = stage(max_turns=1).play(rollout, "x")
    assert json.dumps(trajectory.messages, ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize("result", ["one", float("nan"), [1]])
def test_a_result_that_is_no_reward_fails_the_episode(stage, result):
    async def rollout(policy, row):
        return result

    with pytest.raises(EpisodeFailedError, match=r"failed on row 1: it gave .* not a finite number"):
        stage().play(rollout)


@pytest.mark.parametrize("by_template", [False, True])
def test_a_call_that_is_spelled_otherwise_than_the_template_would_does_not_fork(stage, by_template):
    on = stage()
    if by_template:
        on.tokenizer.response_template = {
            "start_anchor": "assistant: ",
            "fields": {
                "tool_calls": {
                    **{"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
                    "transform": {"type": "function", "function": "{content}"},
                },
                "content": {"close": "<end>", "content": "text"},
            },
        }
    reply = 'so<tool_call>{ "arguments":{"a":1.50},"name":"f"}</tool_call>'
    trajectory = on.play(talk(2, lambda message: ChatCompletionMessage(**message)), reply)
    assert (len(trajectory.leaves), trajectory.tool_calls, on.read().count(reply)) == (1, 2, 1)
    message = trajectory.messages[-1]
    assert (message["content"], message["tool_calls"][0]["function"]) == (
        "so",
        {"name": "f", "arguments": '{"a": 1.5}'},
    )


def test_a_call_whose_closing_tag_is_a_stop_string_is_read(stage):
    trajectory = stage().play(talk(1, stop="</tool_call>"), call("f"))
    assert (trajectory.tool_calls, trajectory.tool_errors) == (1, 0)


def test_images_belong_to_the_span_that_has_their_tokens(stage, tmp_path):
    models.save_tiny_vision(tmp_path)
    red, blue = (Image.new("RGB", (56, 56), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "red.png")
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "q"}]}]
    example = Example("row 1", "<image>q", None, {}, images=(tmp_path / "red.png",), in_parts=parts)

    async def rollout(policy, row):
        messages = [{"role": "user", "content": row["prompt"]}]
        for picture in (blue, red):
            reply = await policy.chat(messages)
            messages += [reply.message, {"role": "user", "content": [{"type": "image", "image": picture}]}]
        await policy.chat(messages)
        messages[2]["content"][0]["image"] = red  # the same text, with another image
        await policy.chat(messages)

    on = stage(tmp_path)
    trajectory = on.play(rollout, "x", example=example)
    assert on.requests[0].prompt.tolist() == on.renderer.render([example])[0].tokens
    assert [len(request.images) for request in on.requests] == [1, 2, 3, 3]
    assert [datum.images for datum in trajectory.data()] == [request.images for request in on.requests[2:]]
    assert [(span.parent, len(span.images)) for span in trajectory.spans[::2]] == [(None, 1), (1, 1), (3, 1), (1, 2)]
    assert trajectory.messages[2]["content"] == [{"type": "image"}]


def random_agent(seed, replies):
    """Goes on from any earlier conversation, in any way, and several times at once."""
    choose = random.Random(seed)

    async def rollout(policy, row):
        conversations, ids = [QUESTION], [[0, 5]]

        async def act():
            options = {"max_tokens": choose.randint(1, 6), "stop": choose.choice([None, list("abcdefghijklmnop")])}
            if choose.random() < 0.2:
                prompt = choose.choice(ids)
                reply = await policy.sample(prompt, **options)
                ids.append([*prompt, *reply.tokens, *choose.choice([[], [8]])])
            else:
                messages = choose.choice(conversations[-3:])
                reply = await policy.chat(messages, **options)
                said = choose.choice([reply.message, reply.message, {"role": "assistant", "content": "so"}])
                conversations.append([*messages, said, {"role": choose.choice(["user", "tool"]), "content": "the"}])
            replies.append(reply)

        for _ in range(5):
            await asyncio.gather(*(act() for _ in range(choose.randint(1, 3))))

    return rollout


@pytest.mark.parametrize("template", [None, DROPS_EARLIER, DROPS_ALL])
def test_transformers_gives_each_recorded_logprob_on_the_recorded_context(stage, chat_model, template):
    # Here reasoning ends at any digit, so that a random model does some.
    digits = "message.content" + "".join(f".split('{digit}')[-1]" for digit in range(10))
    on = stage(template=template and template.replace("message.content.split('</think>')[-1]", digits))
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    forks = 0
    for seed in range(4):
        replies, on.requests[:] = [], []
        trajectory = on.submit(on.sampled_by(model), random_agent(seed, replies), seed=seed).result(60)
        assert contexts(trajectory) == [request.prompt.tolist() for request in on.requests]
        data = trajectory.data()
        assert sum(datum.weights.sum() for datum in data) == sum(len(reply.tokens) for reply in replies)
        for datum in data:
            tokens = torch.tensor(datum.tokens).long()
            with torch.no_grad():
                found = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].numpy()
            trained = datum.weights[1:] > 0
            np.testing.assert_allclose(found[trained], datum.rollout_logprobs[1:][trained], atol=1e-4, rtol=0)
        forks += len(data) - 1
    assert forks > 10
