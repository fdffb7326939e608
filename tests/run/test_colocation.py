from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from shardwise import RunError
from shardwise.rl.model.parking import Parking
from shardwise.run.refit import ColocatedRefit
from tests.support.runs import Runs

UP = ["park optimizer", "wake_weights", "push", "pull", "park params", "wake_cache"]


class Device:
    """Stands in for both roles: what each holds, and a fault in the middle of the nth call."""

    replicas, address, has_requests = (), "", False
    failures = SimpleNamespace(check=lambda: None)

    def __init__(self, failing=None):
        self.calls, self.holds, self.version = [], {"optimizer", "params"}, None
        self._failing, self._numbers = failing, count()

    def _call(self, name, gains=(), loses=(), needs=()):
        assert self.holds >= set(needs), f"{name} with only {self.holds}"
        self.calls.append(name)
        self.holds |= set(gains)
        assert not ({"optimizer", "weights"} <= self.holds or {"params", "cache"} <= self.holds), name
        if next(self._numbers) == self._failing:
            raise RunError(name)
        self.holds -= set(loses)

    def park(self, part):
        self._call(f"park {part}", loses=[part])

    def unpark(self, part):
        self._call(f"unpark {part}", gains=[part])

    def push(self, version):
        self._call("push", needs=["params"])

    def hold(self, finishing):
        pass

    def wait_until_at_rest(self):
        pass

    def resume(self, replicas):
        assert self.holds == {"weights", "cache"}

    def pull(self, address, version, replicas):
        self.version = None
        self._call("pull", needs=["weights"])
        self.version = version

    def on_all(self, method):
        method = method.__name__
        if method == "sleep":
            self.version = None
            self._call(method, loses=["weights", "cache"])
        else:
            self._call(method, gains=[method.removeprefix("wake_")])


def refit_on(device):
    rollout, launch = SimpleNamespace(ahead=0, in_flight="finish"), SimpleNamespace(restarts=0)
    config = SimpleNamespace(rollout=rollout, launch=launch, sync=SimpleNamespace(mode="staged"))
    return ColocatedRefit(config, device, device, lambda _: nullcontext(), shares=False)


def train(refit):
    with refit.training():
        pass


def test_the_order_of_the_phases():
    refit = refit_on(device := Device())
    refit.publish(0)
    assert device.calls == UP
    train(refit)
    assert list(dict.fromkeys(device.calls[len(UP) :])) == ["sleep", "unpark params", "unpark optimizer"]


@pytest.mark.parametrize("then", ["train", "generate"])
@pytest.mark.parametrize("failing", range(10))
def test_after_an_error_in_any_phase_either_way_leads_to_a_whole_state(failing, then):
    refit = refit_on(device := Device(failing))
    with pytest.raises(RunError):
        refit.publish(0)
        train(refit)
    if then == "train":
        train(refit)
        assert device.holds == {"optimizer", "params"}
    refit.publish(0)
    assert (device.holds, device.version) == ({"weights", "cache"}, 0)


@pytest.mark.parametrize("failing", range(4))
def test_parking_that_fails_half_way_loses_nothing(tmp_path, monkeypatch, failing):
    from shardwise.rl.model import parking

    tensors, numbers, copy = [torch.arange(5.0), torch.arange(3.0)], count(), parking._copy
    monkeypatch.setattr(parking, "_copy", lambda *pair: 1 / (next(numbers) != failing) and copy(*pair))
    place = Parking("disk", tmp_path)
    with pytest.raises(ZeroDivisionError):
        place.park(tensors)
        place.unpark()
    place.park(tensors)
    assert [each.untyped_storage().nbytes() for each in tensors] == [0, 0]
    place.unpark()
    assert [each.tolist() for each in tensors] == [[0, 1, 2, 3, 4], [0, 1, 2]]


@pytest.mark.parametrize("settings", ["sync.mode=staged", "sync.mode=direct", "trainer.offload.optimizer=disk"])
@pytest.mark.one_in(2)
def test_taking_turns_changes_no_result(runs, undisturbed, settings):
    base = ("run.steps=6", "algorithm.kl_coef=0.05", "trainer.ranks=2")
    runs.train("run", *base, settings, "launch.colocate=true", "checkpoint.every=2")
    assert runs.results("run") == undisturbed(*base)[0]
    torch.testing.assert_close(runs.tensors("run"), undisturbed(*base)[1], rtol=0, atol=0)
    for phase in ("offload_optimizer", "wake_weights", "sync", "offload_params", "wake_cache", "sleep"):
        assert {f"time/refit/{phase}", f"memory/refit/{phase}/host"} <= runs.lines("run")[-1].keys()


def record_memory_of_both():
    """Anonymous and shared memory, which unlike a file's pages the system cannot take back."""
    import functools
    import os
    from pathlib import Path

    from shardwise.rl.generator.worker import GeneratorWorker
    from shardwise.rl.trainer.worker import TrainerWorker

    def held(worker):
        status = Path(f"/proc/{Path(os.environ['PIDS'], worker).read_text()}/status").read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in status if line.startswith(("RssAnon", "RssShmem")))

    def recording(method):
        @functools.wraps(method)
        def wrapper(*arguments, **keywords):
            Path(os.environ["PIDS"], method.__name__).write_text(f"{held('trainer rank 0')} {held('generator 0')}")
            return method(*arguments, **keywords)

        return wrapper

    GeneratorWorker._take = recording(GeneratorWorker._take)
    TrainerWorker.optim_step = recording(TrainerWorker.optim_step)


def test_each_side_really_frees_its_memory(tmp_path, tiny):
    runs, held = Runs(tmp_path, tiny(hidden_size=512, intermediate_size=8192)), {}
    weights = (runs.model / "model.safetensors").stat().st_size
    for colocate in (False, True):
        settings = [f"launch.colocate={colocate}", "sync.mode=direct", "sync.transport=shm", "run.steps=2"]
        assert runs.attempt(str(colocate), *settings, prepare=record_memory_of_both).code == 0
        for phase, method in (("generate", "_take"), ("step", "optim_step")):
            held[colocate, phase] = [
                int(each) / weights for each in (tmp_path / "scratch" / method).read_text().split()
            ]
    assert held[False, "generate"][0] - held[True, "generate"][0] > 2.8  # the trainer's weights and both moments
    assert held[True, "generate"][0] < held[True, "step"][0] - 2.8
    assert (
        held[True, "step"][1] < held[False, "step"][1] - 1.8
    )  # the generator's weights, and its view of the trainer's


@pytest.mark.parametrize("settings", ["", "launch.colocate=true"])
def test_a_one_rank_trainer_s_weights_are_read_in_place_with_the_same_results(runs, undisturbed, settings):
    outcome = runs.train("run", "run.memory_snapshot=true", *settings.split())
    assert "weights, which are the trainer's own" in outcome.err
    assert "staged weights" not in outcome.err
    copied = undisturbed("sync.transport=shm")
    assert runs.results("run") == copied[0]
    torch.testing.assert_close(runs.tensors("run"), copied[1], rtol=0, atol=0)


@pytest.mark.parametrize("settings", ["sync.delta=true", "sync.url={} sync.delta=true", "sync.relay=true"])
def test_the_way_that_weights_travel_changes_no_result(runs, undisturbed, settings):
    """In bfloat16, where a step changes few of them."""
    base = ("model.dtype=bfloat16", "optim.lr=1e-5", "generator.replicas=2")
    runs.train("run", *base, *settings.format((runs.root / "bucket").as_uri()).split())
    lines, expected = runs.results("run"), undisturbed(*base)[0]
    assert [line | {"sync/bytes": 0} for line in lines] == [line | {"sync/bytes": 0} for line in expected]
    assert (lines[-1]["sync/bytes"] < expected[-1]["sync/bytes"] / 2) == ("delta" in settings)
    assert (runs.root / "bucket").exists() == ("url" in settings)
