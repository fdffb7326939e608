"""Top-p, top-k, routing replay and truncated responses, in whole runs and in a user's own loop."""

import asyncio

import numpy as np
import pytest
import torch
import transformers

import shardwise
from shardwise.rl.records.requests import Sampling
from tests.run.test_session import ROWS, config_of, in_a_driver
from tests.support import models
from tests.support.choices import mixtures_of, read_by, routed_as, sampled_from

MANY_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 3, "norm_topk_prob": True, "num_hidden_layers": 6}


async def forking(policy, row):
    start = [0, 5, 6, 7 + len(row["prompt"])]
    history = start + (await policy.sample(start)).tokens
    forks = await asyncio.gather(policy.sample([*history, 8, 9]), policy.sample([*history, 8, 9, 10]))
    await policy.sample([*history, 8, 9, *forks[0].tokens])
    return 1.0


def with_other_experts(datum):
    return datum.with_choices([each._replace(experts=each.experts[:, ::-1]) for each in datum.choices])


def follow_after_an_update(config):
    """The samples grow stale, and the trainer keeps to the ids and the experts with which they were drawn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(config["model.path"])
    with shardwise.Session(config) as session:
        groups = session.rollout(ROWS[:2], n=2).result(60) + session.rollout(ROWS[:2], forking, n=1).result(60)
        sampling = Sampling(0.8, 9, len(session.tokenizer), (), (), top_p=0.8, top_k=20)
        assert groups[0][0].spans[0] is groups[0][1].spans[0]
        trajectories = [each for group in groups for each in group]
        data = [datum for at, each in enumerate(trajectories) for datum in each.data((-1.0) ** at)]
        assert len(data) == 4 + 2 * 2

        masks, routings = [], []
        for each in trajectories:
            for path in map(each.path, each.leaves):
                logits, experts = read_by(model, np.concatenate([each.spans[at].tokens for at in path])[:-1])
                np.testing.assert_array_equal(np.concatenate([each.spans[at].experts for at in path])[1:], experts)
                masks.append(sampled_from(logits, sampling).isinf())
                routings.append(experts)

        def by_transformers(datum, mask, experts):
            tokens, trained = torch.tensor(datum.tokens).long(), torch.tensor(datum.weights[1:] != 0)
            with routed_as(model, experts):
                logits = model(tokens[None, :-1]).logits[0, :, : sampling.vocabulary] / 0.8
            return logits.masked_fill(mask, -torch.inf).log_softmax(1).gather(1, tokens[1:, None])[trained, 0]

        metrics = session.forward_backward(data).metrics
        assert metrics["logprob_gap"] < 1e-5 and metrics["routing/changed"] == 0
        for datum, *choices in zip(data, masks, routings, strict=True):
            (-by_transformers(datum, *choices) @ torch.tensor(datum.advantages[datum.weights != 0])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert session.optim_step(0.01).grad_norm == pytest.approx(float(norm), rel=1e-4)
        torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-4).step()

        reference = session.forward(list(map(with_other_experts, data)), "reference")  # which it does not follow
        for datum, ours, frozen, *choices in zip(data, session.forward(data), reference, masks, routings, strict=True):
            trained = datum.weights != 0
            np.testing.assert_allclose(ours[trained], by_transformers(datum, *choices).detach(), atol=1e-3)
            np.testing.assert_allclose(frozen[trained], datum.rollout_logprobs[trained], atol=1e-4)
        assert session.forward_backward(data).metrics["routing/changed"] > 0.05


@pytest.mark.parametrize(
    "layout",
    [
        "trainer.ranks=2 trainer.cp=2 trainer.ep=2",
        pytest.param("model.packing=false", marks=pytest.mark.all_pairs),
        pytest.param("trainer.ranks=2 trainer.tp=2 generator.replicas=2", marks=pytest.mark.all_pairs),
    ],
)
def test_a_users_loop_follows_replies_and_episodes(runs, tiny, layout):
    model = tiny("qwen3_moe", num_experts=6, num_key_value_heads=2)
    settings = f"model.path={model} rollout.top_p=0.8 rollout.top_k=20 trainer.replay_routing=true optim.eps=1e-4"
    in_a_driver(runs, follow_after_an_update, config_of(runs, "run", *settings.split(), *layout.split()))


def gaps_with_and_without_the_experts(config):
    with shardwise.Session(config) as session:
        data = [datum for group in session.rollout(ROWS, n=8).result(60) for each in group for datum in each.data(0.0)]
        replayed = session.forward_backward(data).metrics
        for datum in data:
            datum.choices = ()
        return replayed, session.forward_backward(data).metrics


def test_replay_narrows_the_gap_in_bf16(runs):
    """The routers' scores are close, so that rounding decides many choices and not only a few."""
    model, folder = models.build("qwen3_moe", **MANY_EXPERTS), runs.root / "model"
    for block in mixtures_of(model):
        block.gate.weight.data = block.gate.weight[:1].data + 0.01 * block.gate.weight.data
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    settings = f"model.path={folder} model.dtype=bfloat16 trainer.replay_routing=true rollout.max_new_tokens=32"
    replayed, free = in_a_driver(runs, gaps_with_and_without_the_experts, config_of(runs, "run", *settings.split()))
    print(f"logprob_gap: {free['logprob_gap']:.2g} without replay, and with it {replayed}")
    assert replayed["routing/changed"] > 0
    assert replayed["logprob_gap"] < 0.5 * free["logprob_gap"]


def test_a_run_with_all_of_them(runs, tiny):
    settings = "rollout.top_p=0.8 trainer.replay_routing=true algorithm.mask_truncated=true rollout.max_new_tokens=20"
    settings += f" run.steps=2 algorithm.kl_coef=0.1 data.val={runs.data} val.temperature=1 val.top_k=3"
    runs.train("run", f"model.path={tiny('mixtral')}", *settings.split())
    lines = runs.lines("run")
    assert lines[0]["kl"] < 1e-8
    for line in lines:
        samples = runs.lines("run", f"samples/step-{line['step']}.jsonl")
        whole = [each for each in samples if each["stop_reason"] != "length"]
        assert 0 < len(whole) < len(samples)
        assert line["tokens/trained"] == sum(len(each["tokens"]) for each in whole)
        assert line["logprob_gap"] < 1e-4 < line["grad_norm"]
        assert line["routing/changed"] == 0 and 1 < line["routing/load_max"] <= 3 / 2


@pytest.mark.all_pairs
def test_a_run_resumes_and_the_other_commands_take_it(runs, tiny):
    model = tiny("mixtral")
    settings = [f"model.path={model}", "rollout.top_p=0.8", "trainer.replay_routing=true"]
    settings += [f"data.val={runs.data}", "val.every=2"]
    signals = [f"teacher.path={model}", "algorithm.advantage=gae", "algorithm.epochs=2", "algorithm.mini_batches=2"]
    runs.train("whole", *settings, *signals)
    runs.train("resumed", *settings, *signals, "run.steps=2")
    runs.train("resumed", *settings, *signals)
    assert runs.results("resumed") == runs.results("whole")
    assert runs.lines("whole")[0]["teacher/kl"] == pytest.approx(0, abs=1e-5)
    assert runs.lines("whole")[-1]["routing/changed"] > 0

    options = runs.arguments("other", *settings, "algorithm.mask_truncated=true")[1:]
    folder, exported = runs.root / "whole", runs.root / "exported"
    for command in (["eval", folder], ["export", folder, exported], ["plan", *options], ["check", *options]):
        outcome = runs.main(command)
        assert outcome.code == 0, outcome.out + outcome.err


@pytest.mark.all_pairs
def test_an_agent_whose_replies_go_on_across_syncs(runs, tiny):
    """With a rate of 0 the versions are equal, so any gap is a nucleus or an expert in the wrong place."""
    settings = f"model.path={tiny('qwen3_next')} agent.rollout={__file__}:forking rollout.top_k=5 optim.lr=0"
    settings += " trainer.replay_routing=true rollout.ahead=1 rollout.in_flight=continue rollout.max_new_tokens=30"
    runs.train("run", *settings.split())
    assert all(line["logprob_gap"] < 1e-4 and line["routing/changed"] < 1e-3 for line in runs.lines("run"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "needs a mixture of experts, and this llama has no router"),
        ("algorithm.loss=sft", "has nothing to replay"),
        ("generator.engine=vllm generator.engine_args.enable_prefix_caching=false", "needs vLLM's prefix cache"),
    ],
)
def test_replay_is_refused_before_any_worker_starts(runs, settings, message):
    outcome = runs.attempt("run", "trainer.replay_routing=true", *settings.split())
    assert outcome.code == 2 and message in outcome.err
    assert not list((runs.root / "scratch").glob("trainer*"))
