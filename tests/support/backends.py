"""The same three updates on either back end, through real ranks, so that their figures can be compared."""

from pathlib import Path
from unittest import mock

import numpy as np
import torch.distributed as dist

from shardwise.rl.algorithms.distribution import MODELS_OWN
from shardwise.rl.records.choices import Choices, Nuclei
from shardwise.rl.records.datum import Datum
from shardwise.rl.trainer import activations
from shardwise.rl.trainer.messages import TrainerSetup
from tests.support import megatron
from tests.support.trainers import config_for, driven

TEMPERATURE, VOCABULARY, LR = 0.7, 47, 3e-3
MEGATRON = "trainer.backend=megatron"
SETTINGS = (
    f"rollout.temperature={TEMPERATURE} trainer.micro_batch_tokens=30 algorithm.kl_coef=0.3 algorithm.entropy_coef=0.1 "
    "optim.weight_decay=0.5 optim.betas=[0.8,0.9] optim.eps=1e-4 optim.max_grad_norm=20 model.dtype=float32"
)
OWN_LOSS, FUSSY_LOSS = (f"{Path(__file__).with_name('losses.py')}:{name}" for name in ("own", "fussy"))


def some_data(seed, count=9, routing=None):
    """Weights of both signs, with gaps. Every third datum has nuclei, and with `routing` every second has experts."""
    rng, data = np.random.default_rng(seed), []
    for index in range(count):
        length = int(rng.integers(4, 14))
        tokens = np.array([4, 5, *rng.integers(45, size=length - 2)])
        weights = rng.normal(size=length) * (rng.random(length) < 0.7)
        weights[0], weights[-1] = 0, 1
        nuclei = experts = None
        if index % 3 == 2:
            others = (tokens[1:, None] + [1, 22]) % 45
            nuclei = Nuclei(np.full(length - 1, 3, np.int32), others.ravel().astype(np.int32))
        if routing and index % 2:
            layers, number = routing
            experts = rng.random((length - 1, layers, number)).argsort()[..., :2].astype(np.uint8)
        columns = {name: rng.normal(size=length) for name in ("advantages", "bonus")}
        data.append(Datum(tokens, weights, choices=[Choices(1, nuclei, experts)], **columns))
    return data


def setup_of_this_rank(folder, *settings):
    """For a process that builds a back end itself."""
    config = config_for(folder, *settings)
    sections = config.model, config.trainer, config.optim, config.algorithm, config.lora
    return TrainerSetup(*sections, MODELS_OWN, str(folder), 256 << 20, rank=dist.get_rank())


def with_reference(trainer, data):
    for datum, logprobs in zip(data, trainer.forward(data, "reference"), strict=True):
        datum.reference_logprobs = logprobs
    return data


def three_updates(folder, settings, routing=None, **launching):
    """Call it in a `Process`. Each update has three passes, and the last of them leaves some ranks with no datum."""
    if MEGATRON in settings:
        megatron.without_cuda()
    config = config_for(folder, *SETTINGS.split(), *settings.split())
    with mock.patch.object(activations, "LOGITS_AT_ONCE", 7), driven(config, **launching) as trainer:
        trainer.forward_backward(some_data(9), "sft")
        figures = {"gradient": trainer.sketch_gradient(), "loss": [], "grad_norm": [], "others": []}
        for step in range(3):
            data = with_reference(trainer, some_data(step, routing=routing))
            for loss, part in (("ppo", data), (OWN_LOSS, data[:4]), ("sft", data[:1])):
                metrics = trainer.forward_backward(part, loss).metrics
                figures["loss"].append(metrics.pop("loss"))
                figures["others"] += [value for key, value in sorted(metrics.items()) if key != "tokens/computed"]
            figures["grad_norm"].append(trainer.optim_step(LR * (step + 1)).grad_norm)
        return figures | {"weights": trainer.sketch_weights(), "logprobs": np.concatenate(trainer.forward(data))}


def assert_alike(found, wanted, limit=1e-4):
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(found[name], wanted[name], rtol=limit, err_msg=name)
    for name in ("gradient", "others", "weights", "logprobs"):
        np.testing.assert_allclose(found[name], wanted[name], rtol=limit, atol=10 * limit, err_msg=name)
