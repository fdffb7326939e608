"""The built-in engine and the trainer on the simulated accelerator: their results, and how often the host waits."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import Publisher
from shardwise.rl.algorithms.nucleus import restrict
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.generator.builtin import engine as builtin
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup
from shardwise.rl.model.lora import Adapters
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.requests import Sampling
from shardwise.rl.trainer.settings import OffloadSettings
from shardwise.weights import device
from tests.gpu.test_engine import engine_for, generate, mean_gap
from tests.gpu.test_trainer import BATCH, error, gradient_of, learner_for
from tests.simulated import accelerator
from tests.support import models
from tests.support.processes import Process
from tests.support.replies import Prompted, from_engine
from tests.trainer.test_learner import passes_of, plain_gradient, step
from tests.trainer.test_replay import DISTRIBUTION, sampled_and_then_changed


def start():
    accelerator.install()
    dist.init_process_group(device.collective_backend(device.select(0)), store=dist.HashStore(), rank=0, world_size=1)


@pytest.fixture(scope="module")
def simulated():
    with Process() as process:
        process.call(start)
        yield process.call


def waits_during(action, *arguments):
    before = accelerator.host_waits()
    action(*arguments)
    return accelerator.host_waits() - before


def gap_of(folder):
    return mean_gap(transformers.AutoModelForCausalLM.from_pretrained(folder), generate(engine_for(folder, "float32")))


@pytest.mark.parametrize("architecture", ["qwen2", "bloom", "gemma2", "qwen3_5_text"])
def test_the_samples_are_the_model_s(simulated, tiny, architecture):
    assert simulated(gap_of, tiny(architecture)) < 1e-4


def waits_of_33_tokens(folder):
    engine, sampling = engine_for(folder, "float32"), Sampling(1.0, 33, 46, (), ("a",), (5,), 0.98, 44)
    lengths = [len(each.response) for each in generate(engine, sampling)]
    assert min(lengths) < max(lengths) == 33
    with mock.patch.object(device, "return_freed_memory"):
        return waits_during(generate, engine, sampling)


def test_the_host_waits_for_the_prompts_and_then_once_for_eight_tokens(simulated, tiny):
    assert simulated(waits_of_33_tokens, tiny("qwen2")) == 1 + 32 // 8


def waits_within_nuclei():
    logits, targets, table, _ = sampled_and_then_changed()
    logits, targets = logits.to(device.select(0)), targets.to(device.select(0))
    return waits_during(restrict, logits, targets, table, DISTRIBUTION)


def test_the_host_does_not_wait_to_follow_nuclei(simulated):
    assert simulated(waits_within_nuclei) == 0


def rows_at_once(folder):
    engine, sizes = engine_for(folder, "float32"), []
    engine._model.get_output_embeddings().register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    from_engine(engine, [Prompted((0, 9), tuple(range(100)))], Sampling(1.0, 2, 46, (), ()))
    return max(sizes)


def test_an_accelerator_decodes_more_than_64_rows_at_once(simulated, tiny):
    assert simulated(rows_at_once, tiny("qwen2")) == 100


def sleep_with_adapters(folder):
    lora = LoraSettings(rank=2)
    trained = Adapters(models.on_meta(folder), lora, torch.float32).to_empty(device="cpu")
    for parameter in trained.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    model = ModelSettings(str(folder), dtype="float32")
    setup = GeneratorSetup(model, GeneratorSettings(), lora, "g", [0], 1 << 20, 200)
    engine = builtin.BuiltinEngine(setup, models.tokenizer())
    with Publisher(trained, "127.0.0.1:0") as publisher, mock.patch.object(builtin, "load_base", None):
        publisher.push(1)
        engine.pull(publisher.address, 1, 30)
        before = generate(engine)
        for _ in range(2):
            engine.sleep()
            engine.sleep()
            assert sum(each.untyped_storage().nbytes() for each in engine._model.parameters()) == 0
            engine.wake_weights()
            engine.wake_weights()
            engine.pull(publisher.address, 1, 30)
            assert generate(engine) == before
        engine.disconnect()


def test_the_base_of_lora_sleeps_on_the_host(simulated, tiny):
    simulated(sleep_with_adapters, tiny())


def waits_by_micro_batches(folder, activations):
    algorithm = AlgorithmSettings(loss="gspo", kl_coef=0.1, entropy_coef=0.1, importance="sequence", epochs=2)
    learner = learner_for(folder, "float32", algorithm, offload=OffloadSettings(activations=activations))
    passes, found = passes_of(learner), []
    for tokens in (2000, 2000, 120):  # the first step also makes the optimizer's state
        passes.clear()
        waits = waits_during(step, learner, BATCH[:6], tokens)
        found.append((len(passes), waits))
    return found[1:]


@pytest.mark.parametrize("activations", ["none", "host"])
def test_the_host_waits_no_more_for_many_micro_batches_than_for_one(simulated, tiny, activations):
    (few, waits), (many, waits_of_many) = simulated(waits_by_micro_batches, tiny("qwen2"), activations)
    assert many >= 3 * few
    assert waits_of_many == waits > 0


def error_of_the_gradient(folder):
    learner = learner_for(folder, "float32", offload=OffloadSettings(activations="host"))
    wanted = plain_gradient(folder, BATCH, 0.0)
    return error(gradient_of(learner), torch.cat([wanted[name].flatten() for name in sorted(wanted)]))


@pytest.mark.parametrize("architecture", ["qwen2", "bloom", "gemma2", "qwen3_5_text"])
def test_the_gradient_is_the_plain_one_with_activations_on_the_host(simulated, tiny, architecture):
    assert simulated(error_of_the_gradient, tiny(architecture)) < 1e-4
