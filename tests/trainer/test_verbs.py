"""The three verbs as the driver has them, on real ranks, judged by plain transformers."""

import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from shardwise.errors import DamagedCheckpointError, InputError, RunError
from shardwise.rl.records.datum import Datum
from shardwise.rl.workers import codec
from shardwise.run.update import update_policy
from tests.support.processes import Process, kept
from tests.support.trainers import config_for, driven, long_groups, without_computing

TEMPERATURE, VOCABULARY = 0.7, 47
LOSSES = """
def own(tokens, settings):
    return tokens.bonus * tokens.logprobs * (tokens.ids % 3) - settings.clip_low * tokens.entropy

def released(tokens, settings):
    return -tokens.advantages * tokens.logprobs + 0 * tokens.sample_sum(tokens.old_logprobs)

def fussy(tokens, settings):
    assert 45 not in tokens.ids, "an id that it does not like"
    return tokens.logprobs
"""


def start(folder):
    settings = [
        "trainer.ranks=2",
        "trainer.micro_batch_tokens=14",
        "model.context=30",
        f"rollout.temperature={TEMPERATURE}",
    ]
    kept.context = driven(config_for(folder, *settings))
    kept.trainer, kept.folder = kept.context.__enter__(), folder


@pytest.fixture(scope="module")
def driver(tiny):
    """Runs a function beside a trainer of two ranks, which it must leave with its first weights and no gradient."""
    with Process() as process:
        process.call(start, tiny())
        yield process.call
        process.call(stop)


def stop():
    kept.context.__exit__(None, None, None)


@pytest.fixture
def losses(tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    return tmp_path / "losses.py"


def some_data(count=15):
    """Weights of both signs that differ by token, with gaps. The last datum has none."""
    rng, data = np.random.default_rng(0), []
    for index in range(count):
        length = int(rng.integers(3, 14))
        weights = rng.normal(size=length) * (rng.random(length) < 0.7) * (index < count - 1)
        weights[0] = 0
        columns = {name: rng.normal(size=length) for name in ("advantages", "bonus")}
        data.append(Datum([5, 6, *rng.integers(45, size=length - 2)], weights, **columns))
    return data


def sketch_of(model):
    """As `Trainer.sketch_gradient` has it."""
    parameters = [(each.detach().double(), each.grad.double()) for each in model.parameters()]
    norms = [gradient.norm().item() for _, gradient in parameters]
    return norms + [((gradient * weights).sum() / weights.norm()).item() for weights, gradient in parameters]


def plain_pass(data, token_loss, own_logits=False):
    """The loss, the sketch of its gradient, and each datum's log-probabilities."""
    model, total, found = transformers.AutoModelForCausalLM.from_pretrained(kept.folder), 0, []
    for datum in data:
        ids, columns = torch.tensor(datum.tokens).long(), {name: torch.tensor(datum[name][1:]) for name in datum.names}
        logits = model(ids[None]).logits[0, :-1]
        distribution = torch.distributions.Categorical(
            logits=logits if own_logits else logits[:, :VOCABULARY] / TEMPERATURE
        )
        logprobs = distribution.log_prob(ids[1:])
        total += columns["weights"] @ token_loss(logprobs, distribution.entropy(), columns)
        found.append(np.r_[0, logprobs.detach()] * (datum.weights != 0))
    total.backward()
    return total.item(), sketch_of(model), found


def of_ppo(logprobs, entropy, columns):
    old = columns.get("old_logprobs", logprobs.detach())
    ratio, advantages = (logprobs - old).exp(), columns["advantages"]
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))


def compare(loss, data, token_loss):
    wanted, sketch, _ = plain_pass(data, token_loss, own_logits=loss == "sft")
    assert kept.trainer.forward_backward(data, loss).loss == pytest.approx(wanted, 1e-5, 1e-5)
    assert kept.trainer.sketch_gradient() == pytest.approx(sketch, 1e-4, 1e-4)


def each_loss(file):
    data = some_data()
    compare("sft", [*data, Datum([3, 50], [0, 1])], lambda logprobs, *_: -logprobs)
    compare("cispo", data, lambda logprobs, _, columns: -columns["advantages"] * logprobs)
    compare(f"{file}:released", data, lambda logprobs, _, columns: -columns["advantages"] * logprobs)
    compare(
        f"{file}:own",
        data,
        lambda logprobs, entropy, columns: columns["bonus"] * logprobs * (columns["tokens"] % 3) - 0.2 * entropy,
    )
    for datum, logprobs in zip(data[::2], kept.trainer.forward(data[::2]), strict=True):
        datum.old_logprobs = logprobs + 0.3 * datum.bonus
    compare("ppo", data, of_ppo)


def test_the_loss_is_the_sum_of_weight_times_token_loss(driver, losses):
    driver(each_loss, losses)


def accumulate():
    trainer, data = kept.trainer, some_data()
    _, sketch, logprobs = plain_pass(data, of_ppo)
    first = trainer.forward_backward(data[:6], logprobs=True)
    for model in ("policy", "reference"):
        for found, wanted in zip([*first.logprobs, *trainer.forward(data, model)[6:]], logprobs, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    for move in (trainer.park, trainer.unpark):
        move("optimizer")
        move("params")
    trainer.forward_backward(data[6:])
    assert trainer.sketch_gradient() == pytest.approx(sketch, 1e-4, 1e-4)


def test_a_gradient_accumulates_across_a_forward_and_parking(driver):
    driver(accumulate)


def refuse(file):
    trainer, good = kept.trainer, some_data(3)

    def bad(tokens=(5, 6, 7), weights=(0, 1, 1), **columns):
        return [*good, Datum(tokens, weights, **{"advantages": 1.0} | columns)]

    shortened = bad()
    shortened[3].tokens = [5, 6]
    trainer.forward_backward(good)
    for arguments, message in [
        ([bad([5, 53, 7], [0, 0, 1])], "datum 3: token 1 has the id 53, beyond the model's vocabulary of 53"),
        ([bad([5, 6, 47])], "datum 3: token 2 has a weight, but its id 47 is never sampled"),
        ([bad(weights=[1, 1, 1])], "datum 3: the weight of its first token must be 0"),
        ([shortened], "datum 3: it has 2 tokens, but 3 entries in its weights"),
        ([bad(advantages=[0, 1, math.nan])], "datum 3: its advantages must be finite, and entry 2 is nan"),
        ([bad([5] * 31, [0] + [1] * 30)], "datum 3: it is too long: it has 31 tokens, and the model's context is 30"),
        ([bad(images=[b"png"])], "datum 3: it has an image, and this model takes none"),
        ([[*good, Datum([5, 6], [0, 1])]], "datum 3: it has no advantages, and the loss ppo needs them"),
        ([[]], "there is no data"),
        ([[good]], "item 0 is a list"),
        ([good[0]], "not a Datum"),
        ([good, "pop"], "not 'pop'; did you mean ppo"),
        ([good, f"{file}:ow"], "has no function ow; did you mean own"),
        ([good, "ppo", "actor"], "model must be policy, reference, critic, teacher or reward, not 'actor'"),
        ([good, "ppo", "reference"], "the reference is frozen"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.forward_backward(*arguments)
    with pytest.raises(InputError, match="lr must be a finite number"):
        trainer.optim_step(math.nan)
    assert trainer.sketch_gradient() == pytest.approx(plain_pass(good, of_ppo)[1], 1e-4, 1e-4)
    with pytest.raises(InputError, match="there is no gradient"):
        trainer.optim_step(0.1)


def test_bad_data_is_named_and_loses_nothing(driver, losses):
    driver(refuse, losses)


def fail_in_the_loss(file):
    trainer, data = kept.trainer, [*some_data(), Datum([5, 45], [0, 1], advantages=1.0)]
    with pytest.raises(RunError, match=r"an id that it does not like .*losses.py, line 9"):
        trainer.forward_backward(data, f"{file}:fussy")
    with pytest.raises(InputError, match="not every datum has the column bonus"):
        trainer.forward_backward(data, f"{file}:own")
    compare("ppo", data, of_ppo)


def test_a_loss_that_fails_on_one_rank_leaves_no_gradient_and_a_usable_trainer(driver, losses):
    driver(fail_in_the_loss, losses)


def step_and_restore(path):
    trainer, data = kept.trainer, some_data()
    extra = {"pair": (1, "a"), "big": 2**100, "keys": {3: [math.inf]}}
    trainer.save(str(path), extra | {"nan": math.nan, "tensor": torch.eye(2).half()}, background=False)
    before = np.concatenate(trainer.forward(data))
    trainer.forward_backward(data)
    result = trainer.optim_step(0.01)
    assert result.grad_norm == pytest.approx(math.hypot(*np.split(np.array(plain_pass(data, of_ppo)[1]), 2)[0]), 1e-4)
    assert not np.allclose(np.concatenate(trainer.forward(data)), before, atol=1e-2)
    np.testing.assert_allclose(np.concatenate(trainer.forward(data, "reference")), before, atol=1e-6)

    back = trainer.restore(str(path))
    assert math.isnan(back.pop("nan")) and torch.equal(back.pop("tensor"), torch.eye(2).half()) and back == extra
    np.testing.assert_array_equal(np.concatenate(trainer.forward(data)), before)
    (path / "manifest.json").write_text("{")
    with pytest.raises(DamagedCheckpointError):
        trainer.restore(str(path))


def test_a_step_changes_the_policy_alone_and_a_checkpoint_undoes_it(driver, tmp_path):
    driver(step_and_restore, tmp_path / "saved")


def large_step(folder):
    """The rise of the driver's memory in bytes a token, the largest call, and the metrics."""
    groups, calls = long_groups(16, 16, 8192), []
    config, encode = config_for(folder), codec.encode
    with without_computing(), driven(config) as trainer:
        tracemalloc.start()
        with mock.patch.object(codec, "encode", lambda value: calls.append(len(raw := encode(value))) or raw):
            metrics = update_policy(trainer, groups, [[1.0] * 16] * 16, config, 0.1).metrics
    return tracemalloc.get_traced_memory()[1] / (256 * 8192), max(calls), metrics


def test_the_driver_never_holds_a_copy_of_a_step(tiny):
    with Process() as process:
        rise, largest_call, metrics = process.call(large_step, tiny())
    assert metrics["tokens/trained"] == 256 * 7168
    assert rise < 2
    assert largest_call < 3 * 8192 * 8
