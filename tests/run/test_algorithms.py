import json
import os
from functools import wraps
from pathlib import Path

import pytest
import torch

from shardwise import Trajectory
from shardwise.rl.rewards.worker import RewardWorker
from shardwise.rl.trainer.worker import TrainerWorker
from shardwise.run.figures import pass_figures
from shardwise.run.groups import Group
from tests.support.runs import REWARDS
from tests.sync.support import until

DAPO = ["algorithm.clip_high=0.28", "algorithm.overlong_buffer=3", "algorithm.filter_by=even", "rollout.n=2"]


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.advantage=dr_grpo algorithm.kl_coef=0.1 algorithm.kl=k2",
        "algorithm.advantage=rloo algorithm.loss=gspo algorithm.mini_batches=2 algorithm.entropy_coef=0.01",
        "algorithm.advantage=reinforce++ algorithm.loss=cispo algorithm.epochs=2 algorithm.importance=sequence",
    ],
)
def test_algorithms_combine_and_learn(runs, settings):
    runs.train("run", "run.steps=12", "rollout.n=6", *settings.split())
    rewards = [line["reward/mean"] for line in runs.lines("run")]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 1


def test_a_users_own_advantage_and_loss(runs, undisturbed):
    runs.train("run", f"algorithm.advantage={REWARDS}:own_advantage", f"algorithm.loss={REWARDS}:own_loss")
    first, expected = runs.lines("run")[0], undisturbed()[0][0]
    assert first["grad_norm"] == pytest.approx(6 * expected["grad_norm"], rel=1e-4)


def test_dapo_samples_until_the_batch_varies_and_shapes_long_responses(runs):
    runs.train("run", f"reward={REWARDS}:in_parts", *DAPO)
    lines, samples = runs.lines("run"), runs.lines("run", "samples/step-1.jsonl")
    assert all(line["groups/trained"] == 3 and line["groups/sampled"] == 3 * line["groups/rounds"] for line in lines)
    assert max(line["groups/rounds"] for line in lines) > 1
    assert lines[0]["reward/parts/overlong"] < 0 < lines[0]["reward/parts/even"]
    for sample in samples:
        assert sample["parts"]["overlong"] == pytest.approx(min(0, (6 - len(sample["tokens"])) / 3))
        assert sample["reward"] == pytest.approx(sum(sample["parts"].values()))

    for steps in (1, 3):
        runs.train("halves", f"reward={REWARDS}:in_parts", *DAPO, f"run.steps={steps}")
    assert runs.results("halves") == runs.results("run")


def test_dynamic_sampling_gives_up_at_its_cap(runs):
    runs.data.write_text(json.dumps({"prompt": "a", "score": 1}))
    outcome = runs.train("run", f"reward={REWARDS}:by_row", "algorithm.filter_by=reward", "algorithm.filter_rounds=2")
    assert [line["groups/rounds"] for line in runs.lines("run")] == [2] * 3
    assert "2 rounds of dynamic sampling found only 0 of 3 groups" in outcome.err


def test_running_ahead_is_bounded_recorded_and_learns(runs):
    runs.train("run", "rollout.ahead=2", "run.steps=16", "rollout.n=6", f"data.val={runs.data}", "val.every=8")
    lines = runs.lines("run")
    for line in lines:
        versions = {each["version"] for each in runs.lines("run", f"samples/step-{line['step']}.jsonl")}
        assert min(versions) == line["step"] - 1 - line["staleness"] and max(versions) < line["step"]
    assert max(line["staleness"] for line in lines) in (1, 2)
    assert all(line["logprob_gap"] < 1e-4 for line in lines if not line["staleness"])
    assert any(line["logprob_gap"] > 1e-4 for line in lines)
    assert lines[-1]["reward/mean"] > lines[0]["reward/mean"] + 0.5
    runs.train("run", "rollout.ahead=2", "run.steps=18", "rollout.n=6")
    assert [line["step"] for line in runs.lines("run")] == list(range(1, 19))


def hold_the_first_update_until_two_batches_are_out():
    score, step, counter = RewardWorker._call, TrainerWorker.optim_step, Path(os.environ["PIDS"], "scored")
    counter.write_text("")

    def counting(*arguments):
        with counter.open("a") as file:
            file.write("x")
        return score(*arguments)

    @wraps(step)
    def waiting(*arguments):
        until(lambda: len(counter.read_text()) == 2 * 9, 30)
        return step(*arguments)

    RewardWorker._call, TrainerWorker.optim_step = counting, waiting


def test_the_loss_corrects_for_stale_samples(runs):
    norms = {}
    for importance in ("null", "token", "none"):
        settings = ["rollout.ahead=1", "run.steps=2", f"algorithm.importance={importance}", "optim.lr=0.03"]
        assert runs.attempt(importance, *settings, prepare=hold_the_first_update_until_two_batches_are_out).code == 0
        assert runs.lines(importance)[1]["staleness"] == 1
        norms[importance] = runs.lines(importance)[1]["grad_norm"]
    assert norms["null"] == pytest.approx(norms["token"], rel=1e-4)
    assert norms["token"] != pytest.approx(norms["none"], rel=1e-2)


def test_validation_has_its_own_settings_and_figures_for_each_source(runs, undisturbed):
    rows = [{"prompt": "a", "data_source": "easy"}, {"prompt": "b", "data_source": "hard"}]
    (runs.root / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ["val.n=5", "val.temperature=1.5", "val.top_k=9", "val.max_new_tokens=4", "val.passing=0.4"]
    runs.train("run", f"data.val={runs.root / 'val.jsonl'}", *settings)
    first, samples = runs.lines("run", "validation.jsonl")[0], runs.lines("run", "samples/val-0.jsonl")
    assert (first["step"], len(samples), max(len(each["tokens"]) for each in samples)) == (0, 10, 4)
    assert first["val/hard/mean@5"] == pytest.approx(sum(each["reward"] for each in samples[5:]) / 5)
    assert first["val/easy/pass@1"] == pytest.approx(sum(each["reward"] >= 0.4 for each in samples[:5]) / 5)
    torch.testing.assert_close(runs.tensors("run"), undisturbed()[1], rtol=0, atol=0)


def test_pass_at_k():
    example = type("Example", (), {"source": "s"})
    groups = [
        Group(example, "", [Trajectory([], [], reward, "eos") for reward in each], [])
        for each in ((1, 0, 0, 0), (0, 0, 0, 0.5))
    ]
    assert pass_figures(groups, 1) == {"mean@4": 0.1875, "pass@1": 0.125, "pass@2": 0.25, "pass@4": 0.5}
