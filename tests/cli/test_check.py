"""A healthy setting passes, and each check fails when its fault is put in."""

from functools import wraps

import pytest
import torch

from shardwise.rl.algorithms.objective import Objective
from shardwise.rl.generator.builtin import sampling
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.trainer.worker import TrainerWorker
from shardwise.weights import device
from shardwise.weights.checkpoint import ties
from shardwise.weights.sync.subscriber import Subscriber
from tests.support import models
from tests.support.runs import Runs


def failures(runs, *settings, prepare=None):
    outcome = runs.main(["check", *runs.arguments("run", *settings)[1:]], prepare)
    lines = outcome.out.splitlines()
    assert len(lines) == 6, outcome.err
    failed = [number for number, line in enumerate(lines, 1) if not line.startswith("pass")]
    assert outcome.code == bool(failed)
    assert {path.name for path in runs.root.iterdir()} == {"prompts.jsonl", "scratch"}
    return failed


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.kl_coef=0.1",
        "model.dtype=bfloat16 trainer.ranks=2 trainer.tp=2 sync.mode=direct",
        "lora.rank=2 launch.colocate=true trainer.offload.optimizer=disk",
    ],
)
def test_a_healthy_setting_passes(runs, settings):
    assert failures(runs, *settings.split()) == []


def around(owner, name):
    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *arguments, **options: function(original, *arguments, **options)))

    return replace


def a_stale_matrix():
    @around(BuiltinEngine, "pull")
    def _(original, self, address, version, timeout):
        kept = {name: each.clone() for name, each in self._model.named_parameters() if "mlp" in name}
        pulled = original(self, address, version, timeout)
        self._model.load_state_dict(kept if version else {}, strict=False)
        return pulled


def a_forgotten_temperature():
    around(sampling, "log_distribution")(lambda original, logits, _, *rest: original(logits, 1.0, *rest))


def a_mean_of_means():
    @around(Objective, "__call__")
    def _(original, self, logprobs, entropy, ids, sample, columns):
        weights = torch.ones_like(logprobs) / len(logprobs)
        return original(self, logprobs, entropy, ids, sample, {**columns, "weights": weights})


def a_lost_step_count():
    @around(TrainerWorker, "restore")
    def _(original, self, model, path):
        extra = original(self, model, path)
        for state in self.policy.optimizer.state.values():
            state["step"].zero_()
        return extra


def a_buffer_beyond_the_budget():
    around(Subscriber, "pull")(
        lambda original, *given, **options: torch.ones(1 << 24)[0] and original(*given, **options)
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (a_stale_matrix, [1, 2]),
        (a_forgotten_temperature, [2]),
        (a_mean_of_means, [3]),
        (a_lost_step_count, [4]),
        (a_buffer_beyond_the_budget, [5]),
    ],
)
@pytest.mark.one_in(2)
def test_each_fault_is_found(runs, fault, expected, dtype):
    found = failures(runs, "sync.budget=1MiB", f"model.dtype={dtype}", prepare=fault)
    assert found in (expected, expected[:1])


def a_mistake_that_trainer_and_generator_share():
    around(ties, "untie_what_differs")(lambda *_: [])


def test_transformers_finds_a_mistake_that_both_sides_share(tmp_path):
    models.save_with_own_head(tmp_path / "model")
    (root := tmp_path / "runs").mkdir()
    runs = Runs(root, tmp_path / "model")
    assert failures(runs, "model.dtype=bfloat16") == []
    assert 6 in failures(runs, "model.dtype=bfloat16", prepare=a_mistake_that_trainer_and_generator_share)


def little_memory():
    device.free_bytes = lambda _: 1000


def test_it_says_when_the_model_is_too_large_for_transformers(runs):
    outcome = runs.main(["check", *runs.arguments("run")[1:]], little_memory)
    last = outcome.out.splitlines()[5]
    assert (outcome.code, last[:8], "too large for one process" in last) == (0, "skip  6.", True)
