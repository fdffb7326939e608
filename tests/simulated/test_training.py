"""Whole runs on simulated accelerators, judged by the same run on the CPU."""

import os
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardwise.base import memory
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.model import packed
from shardwise.rl.trainer.worker import TrainerWorker
from shardwise.weights import device
from tests.run.test_reward_model import save_classifier
from tests.simulated import accelerator
from tests.support.processes import Process
from tests.support.runs import Runs

COMMON = ("model.dtype=float32", "algorithm.kl_coef=0.05")
STREAMED = "trainer.offload.optimizer=host trainer.offload.budget=256KiB"


def simulate(devices):
    """Also has each worker write down, whenever it works, what it has touched and how torch is set."""
    accelerator.install(devices)

    def recording(method, role):
        @wraps(method)
        def wrapper(*arguments, **keywords):
            result = method(*arguments, **keywords)
            facts = (
                sorted(accelerator.contexts()),
                torch.backends.cuda.cudnn_sdp_enabled(),
                torch.are_deterministic_algorithms_enabled(),
            )
            Path(os.environ["PIDS"], role).write_text(repr(facts))
            return result

        return wrapper

    TrainerWorker.optim_step = recording(TrainerWorker.optim_step, "trainer facts")
    GeneratorWorker._take = recording(GeneratorWorker._take, "generator facts")


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory, tiny):
    runs = Runs(tmp_path_factory.mktemp("cpu"), tiny())
    assert "run on the CPU" in runs.train("run", *COMMON).err
    return runs.results("run")


def assert_same(lines, expected):
    for line, other in zip(lines, expected, strict=True):
        assert line == pytest.approx(other, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize(
    ("devices", "settings", "said"),
    [
        (1, "", "generator on sim:0; both stay in memory (launch.park); the generator reads the trainer's own"),
        (1, "sync.transport=shm", "both stay in memory (launch.park); weights are staged on the device"),
        (1, "launch.park=true sync.slots=host", "each parks its state for the other (launch.park); weights are"),
        (1, "launch.park=true sync.mode=direct sync.transport=shm trainer.offload.parked=disk", "each parks"),
        (
            2,
            "sync.mode=direct trainer.offload.optimizer=disk",
            "on sim:0 (a simulated accelerator); the generator on sim:1",
        ),
        (2, f"{STREAMED} trainer.offload.params=host trainer.offload.activations=host", "staged on the host"),
        (1, "trainer.ranks=2 launch.oversubscribe=true sync.transport=tcp", "staged on the host"),
    ],
)
@pytest.mark.one_in(2)
def test_a_run_on_accelerators_is_the_run_on_the_cpu(runs, on_the_cpu, devices, settings, said):
    outcome = runs.attempt("run", *COMMON, *settings.split(), prepare=partial(simulate, devices))
    assert (outcome.code, said in outcome.err, "warning" in outcome.err) == (0, True, False), outcome.err
    assert_same(runs.results("run"), on_the_cpu)
    last = runs.lines("run")[-1]
    assert ("time/refit/offload_params" in last, last["memory/train/device"] > 0) == ("parks" in said, True)


def simulate_for_experts():
    """transformers counts the experts' tokens in whole numbers, which the CPU's kernel under the simulation lacks."""
    simulate(1)
    count = torch.histc
    torch.histc = lambda values, **options: count(values.float(), **options).to(values.dtype)


@pytest.mark.all_pairs
def test_top_p_and_routing_replay(runs, tiny):
    settings = *COMMON, f"model.path={tiny('mixtral')}", "rollout.top_p=0.8", "trainer.replay_routing=true"
    runs.train("cpu", *settings)
    outcome = runs.attempt("run", *settings, prepare=simulate_for_experts)
    assert outcome.code == 0, outcome.err
    assert_same(runs.results("run"), runs.results("cpu"))


@pytest.mark.all_pairs
@pytest.mark.parametrize("settings", ["launch.park=true", f"{STREAMED} trainer.offload.teacher=host"])
def test_a_critic_a_teacher_and_a_reward_model(runs, tiny, settings):
    classifier = save_classifier(runs.root / "classifier")
    signals = [*COMMON, "algorithm.advantage=gae", f"teacher.path={tiny('qwen3')}", f"reward=model:{classifier}"]
    runs.train("cpu", *signals)
    outcome = runs.attempt("run", *signals, *settings.split(), prepare=partial(simulate, 1))
    assert outcome.code == 0, outcome.err
    assert_same(runs.results("run"), runs.results("cpu"))


def test_a_resume_and_a_background_save(runs, on_the_cpu):
    for steps in (2, 3):
        settings = [*COMMON, f"run.steps={steps}", "checkpoint.every=1", "checkpoint.background=true"]
        assert runs.attempt("run", *settings, prepare=partial(simulate, 1)).code == 0
    assert_same(runs.results("run"), on_the_cpu)


def test_each_worker_keeps_to_its_own_device_and_is_set_as_asked(runs):
    """The trainer's last rank is on device 1, and prefetches its moments on a thread."""
    settings = ["trainer.ranks=2", "run.steps=1", "run.deterministic=true", *STREAMED.split()]
    assert runs.attempt("run", *settings, prepare=only_the_last_rank_records).code == 0
    assert (runs.root / "scratch" / "trainer facts").read_text() == repr(([1], False, True))
    assert (runs.root / "scratch" / "generator facts").read_text() == repr(([2], False, True))


def only_the_last_rank_records():
    plain = TrainerWorker.optim_step
    simulate(3)
    recording = TrainerWorker.optim_step

    @wraps(plain)
    def optim_step(self, *given, **named):
        return (recording if self._setup.rank else plain)(self, *given, **named)

    TrainerWorker.optim_step = optim_step


def leave_the_inputs_on_the_host():
    simulate(1)
    inputs_for = packed.inputs_for
    packed.inputs_for = lambda model, row, on, *rest: inputs_for(model, row, device.HOST, *rest)


def do_not_wait_for_the_prefetch():
    simulate(1)
    mock.patch(
        "shardwise.rl.trainer.fsdp.optimizer.device", mock.Mock(wraps=device, HOST=device.HOST, finish_copies=len)
    ).start()


def test_the_simulation_catches_a_misplaced_tensor(runs):
    outcome = runs.attempt("run", prepare=leave_the_inputs_on_the_host)
    assert (outcome.code, "and on the host" in outcome.err) == (1, True), outcome.err


def test_the_simulation_catches_a_removed_wait_in_the_optimizer(runs, on_the_cpu):
    with pytest.raises(AssertionError):
        outcome = runs.attempt("run", *COMMON, *STREAMED.split(), prepare=do_not_wait_for_the_prefetch)
        assert outcome.code == 0
        assert_same(runs.results("run"), on_the_cpu)
    assert "the generator on sim:0" in outcome.err


def peak_in_a_fork():
    """As in a scorer for a reward that was passed from Python, after the driver has used its accelerator."""
    accelerator.install(1)
    kept = torch.ones(1000, device=device.select(0))
    assert memory.take_peak().device >= kept.nbytes
    if not (child := os.fork()):
        try:
            os._exit(memory.take_peak().device)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_fork_of_a_process_that_uses_its_accelerator_measures_memory_without_it():
    with Process() as process:
        assert process.call(peak_in_a_fork) == 0
