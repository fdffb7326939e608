"""One's own loop on `shardwise.Session`, judged by plain transformers and by `shardwise train`."""

import os

import numpy as np
import psutil
import pytest
import torch
import transformers

import shardwise
from shardwise import Datum, InputError, RunError
from shardwise.config import parsing
from tests.support.processes import Process
from tests.support.runs import PROMPTS, alive, fork_workers

ROWS = [{"prompt": prompt, "answer": "7"} for prompt in PROMPTS]


def config_of(runs, name, *settings, data=False):
    values = parsing.read_arguments(runs.arguments(name, *settings)[1:])
    return values if data else {key: value for key, value in values.items() if key != "data.train"}


def in_a_driver(runs, loop, *arguments):
    with Process() as driver:
        return driver.call(_with_forked_workers, runs.root, loop, *arguments)


def _with_forked_workers(root, loop, *arguments):
    os.environ["PIDS"] = str(root)
    fork_workers()
    result = loop(*arguments)
    assert alive(psutil.Process().children()) == []
    return result


def plain_logprobs(model, datum, temperature=0.8):
    tokens = torch.tensor(datum.tokens, dtype=torch.int64)
    logits = model(tokens[None]).logits[0, :-1, :-6] / temperature  # the last six rows are no token's
    return torch.cat([torch.zeros(1), logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]])


def follow_plain_transformers(config):
    model = transformers.AutoModelForCausalLM.from_pretrained(config["model.path"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    with shardwise.Session(config) as session:
        assert session.restore() is None
        groups = session.rollout(ROWS[:2], n=2).result(60)
        assert [[each.version for each in group] for group in groups] == [[0, 0], [0, 0]]
        data = [
            datum for group in groups for sign, each in zip((1, -1), group, strict=True) for datum in each.data(sign)
        ]
        for datum, ours in zip(data, session.forward(data), strict=True):
            expected = plain_logprobs(model, datum).detach().numpy() * datum.weights
            np.testing.assert_allclose(ours, expected, atol=1e-5)
            np.testing.assert_allclose(datum.rollout_logprobs, expected, atol=1e-5)

        # The gradient accumulates, also while the generator has the devices in between.
        losses = [session.forward_backward(data[:1]).loss]
        session.rollout(ROWS[:1], n=1).result(60)
        losses.append(session.forward_backward(data[1:]).loss)
        assert sum(losses) == pytest.approx(-sum(datum.weights @ datum.advantages for datum in data), abs=1e-4)
        for datum in data:
            (-plain_logprobs(model, datum) @ torch.tensor(datum.weights * datum.advantages)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert session.optim_step(0.01).grad_norm == pytest.approx(float(norm), rel=1e-4)

        def assert_sampled_by_the_plain_model(version):
            ((trajectory,),) = session.rollout(ROWS[:1], n=1).result(60)
            (datum,) = trajectory.data()
            expected = plain_logprobs(model, datum).detach().numpy() * datum.weights
            np.testing.assert_allclose(datum.rollout_logprobs, expected, atol=2e-3)
            assert trajectory.version == version

        assert_sampled_by_the_plain_model(0)
        optimizer.step()
        assert session.sync() == 1
        assert_sampled_by_the_plain_model(1)
        np.testing.assert_allclose(session.forward(data, "reference")[0], data[0].rollout_logprobs, atol=1e-5)


@pytest.mark.parametrize("layout", ["", "trainer.ranks=2 generator.replicas=2 launch.colocate=true"])
def test_the_verbs_do_what_plain_transformers_does(runs, layout):
    in_a_driver(runs, follow_plain_transformers, config_of(runs, "run", *layout.split()))


def reinforce(config, until, sync_before_saving):
    """Returns the rewards and the gradient norm of each step that it took."""
    seen = []
    with shardwise.Session(config) as session:
        extra = session.restore() or {"done": (0, "steps")}
        assert extra.keys() == {"done"} and extra["done"][1:] == ("steps",)
        for step in range(extra["done"][0] + 1, until + 1):
            trajectories = [
                each for group in session.rollout(session.rows[3 * step - 3 :][:3]).result(60) for each in group
            ]
            weight = 1 / sum(each.length for each in trajectories)
            session.forward_backward(
                [datum for each in trajectories for datum in each.data(each.reward, weight=weight)]
            )
            seen.append(([each.reward for each in trajectories], session.optim_step().grad_norm))
            if sync_before_saving:
                assert session.sync() == step
            session.save(step, {"done": (step, "steps")})
            if not sync_before_saving:
                assert session.sync() == step
    return seen


@pytest.mark.parametrize("sync_before_saving", [True, False])
def test_a_resumed_loop_equals_shardwise_train(runs, undisturbed, sync_before_saving):
    settings = ["algorithm.advantage=reinforce", "data.shuffle=false", "run.steps=2"]
    config = config_of(runs, "run", *settings, f"checkpoint.background={sync_before_saving}", data=True)
    seen = [step for until in (1, 2) for step in in_a_driver(runs, reinforce, config, until, sync_before_saving)]
    results, tensors = undisturbed(*settings)
    for (rewards, norm), line in zip(seen, results, strict=True):
        assert (np.mean(rewards), norm) == pytest.approx((line["reward/mean"], line["grad_norm"]))
    torch.testing.assert_close(runs.tensors("run"), tensors)
    assert runs.main(["export", runs.root / "run", runs.root / "exported"]).code == 0


async def never_ends(policy, row):
    import asyncio

    await asyncio.sleep(1000)


def make_mistakes(config):
    datum = Datum([1, 2, 3], [0, 1, 1])
    with shardwise.Session(config) as session:
        mistakes = {
            "not one row": lambda: session.rollout(ROWS[0]),
            r"rows\[1\]: the column 'prompt' is missing": lambda: session.rollout([ROWS[0], {"answer": "1"}]),
            r"rows\[0\]: the reward contains needs an answer": lambda: session.rollout(["1+1"]),
            "n must be a whole number": lambda: session.rollout(ROWS, n=0),
            "longer than": lambda: session.rollout([{"prompt": "a" * 99, "answer": "1"}]).result(60),
            "restore must come before": session.restore,
            "advantages": lambda: session.forward_backward([datum]),
            "set teacher.path": lambda: session.forward([datum], model="teacher"),
            "lr must be a finite": lambda: session.optim_step(float("nan")),
            "cannot have the key provenance": lambda: session.save(1, {"provenance": 1}),
            "not plain data": lambda: session.save(1, {"a": object()}),
            "would never be restored": lambda: (session.save(5), session.save(4)),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(InputError, match=words):
                mistake()
        assert session.rollout([]).result(60) == []
        assert session.forward_backward([datum], "sft").loss > 0
        outstanding = session.rollout(ROWS[:1], never_ends)
    with pytest.raises(RunError, match="stopped"):
        outstanding.result(60)
    for call in (lambda: session.forward([datum]), session.sync, lambda: session.rollout(ROWS)):
        with pytest.raises(InputError, match="has been closed"):
            call()


def test_a_mistake_is_named_and_the_session_goes_on(runs):
    in_a_driver(runs, make_mistakes, config_of(runs, "run", "reward=contains"))
