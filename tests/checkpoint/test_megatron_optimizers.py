"""Checkpoints of the real Megatron Core's optimizers. The judge is the unbroken run, in fp32 that of transformers."""

from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers

from shardwise import InputError, LayoutError, MegatronModel, load, restore, save
from shardwise.rl.trainer.fsdp.optimizer import StreamedAdamW
from shardwise.rl.trainer.settings import OffloadSettings, OptimSettings
from shardwise.weights.checkpoint import manifest
from tests.support import models
from tests.support.megatron_loop import (
    ADAM,
    Layout,
    Loop,
    batch,
    build_stages,
    plain_loss,
    plain_training,
    run_schedule,
    save_tiny,
    tensors_of,
)
from tests.support.processes import run_ranks

WRONG_RATE = 0.5  # of a job that is to get the right one from its checkpoint


class FusedAdam(torch.optim.Optimizer):
    """Keeps its state as Transformer Engine's does, which runs in tests/gpu: the step count is in each group."""

    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state |= {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
                mean = state["exp_avg"].lerp_(parameter.grad, 1 - first) / (1 - first ** group["step"])
                square = state["exp_avg_sq"].lerp_(parameter.grad**2, 1 - second) / (1 - second ** group["step"])
                parameter -= group["lr"] * mean / (square.sqrt() + group["eps"])


def offloaded(fraction, **options):
    return {"optimizer_cpu_offload": True, "optimizer_offload_fraction": fraction, **options}


def on_megatron(folder, source, steps, target, layout=None, fused=False, **options):
    with mock.patch("megatron.core.optimizer.Adam", FusedAdam) if fused else nullcontext():
        loop = Loop(folder, layout or Layout(), lr=WRONG_RATE if source else ADAM["lr"], **options)
    if source:
        restore(source, model=loop.state, optimizer=loop.optimizer)
    else:
        load(loop.state, folder)
    loop.train(*steps)
    save(target, model=loop.state, optimizer=loop.optimizer)


def on_megatron_with_torchs_adam(folder, source, steps, target, layout):
    stages, config = build_stages(folder, layout)
    state = MegatronModel(stages, config)
    optimizer = torch.optim.AdamW(state.parameters(), **ADAM | {"lr": WRONG_RATE})
    restore(source, model=state, optimizer=optimizer)
    for step in steps:
        optimizer.zero_grad()
        run_schedule(stages, batch(step), forward_only=False)
        optimizer.step()
    save(target, model=state, optimizer=optimizer)


def on_fsdp(folder, source, steps, target):
    model = models.shard(transformers.AutoModelForCausalLM.from_pretrained(folder))
    optimizer = StreamedAdamW(list(model.parameters()), OptimSettings(**ADAM), OffloadSettings(), folder)
    restore(source, model=model, optimizer=optimizer)
    for step in steps:
        optimizer.zero_grad()
        plain_loss(model, step).backward()
        optimizer.step()
    save(target, model=model, optimizer=optimizer)


class Job(NamedTuple):
    """It restores what the job `after` saved, takes its steps, and saves."""

    after: str | None
    ranks: int
    options: dict
    run: object = on_megatron
    steps: int = 1


DENSE = {
    "dp2": Job(None, 2, {}, steps=2),
    "dp1": Job("dp2", 1, {}),
    "dp3": Job("dp2", 3, {"overlap": True}),
    "pp2": Job("dp3", 2, {"layout": Layout(pp=2)}),
    "tp2-dp2": Job("pp2", 4, {"layout": Layout(tp=2)}),
    "fsdp": Job("tp2-dp2", 2, {}, on_fsdp),
    "virtual": Job("fsdp", 2, {"layout": Layout(pp=2, virtual=2), "distributed": False}),
    "offloaded": Job("dp2", 2, offloaded(0.5, fused=True), steps=2),
    "offloaded-less": Job("offloaded", 1, offloaded(0.2, fused=True)),
    "torch": Job("dp2", 2, {"layout": Layout(tp=2)}, on_megatron_with_torchs_adam),
}
WITH_EXPERTS = {
    "unstepped": Job(None, 1, {}, steps=0),
    "fsdp-first": Job("unstepped", 2, {}, on_fsdp),
    "ep2": Job("fsdp-first", 2, {"layout": Layout(ep=2)}),
    "dp2": Job("ep2", 2, {}),
    "fsdp": Job("ep2", 1, {}, on_fsdp),
}
WIDER = {
    "tp2-pp2": Job(None, 4, {"layout": Layout(tp=2, pp=2)}),
    "pp2-dp3": Job("tp2-pp2", 6, {"layout": Layout(pp=2), "overlap": True}),
    "tp4": Job("pp2-dp3", 4, {"layout": Layout(tp=4)}),
    "virtual-dp2": Job("tp4", 4, {"layout": Layout(pp=2, virtual=2), **offloaded(1.0)}),
}
WIDER_WITH_EXPERTS = {
    "ep2-pp2": Job(None, 4, {"layout": Layout(pp=2, ep=2)}),
    "ep2-dp3": Job("ep2-pp2", 6, {"layout": Layout(ep=2), "overlap": True}),
    "whole": Job("ep2-dp3", 2, {"layout": Layout(ep=2), "distributed": False}),
    "fsdp": Job("whole", 3, {}, on_fsdp),
}


def run_jobs(root, folder, jobs):
    """Yields each job's name, once it has saved, and how many steps its checkpoint has behind it."""
    done = {None: 0}
    for name, job in jobs.items():
        done[name] = done[job.after] + job.steps
        source, steps = job.after and root / job.after, range(done[job.after], done[name])
        run_ranks(job.ranks, job.run, folder, source, steps, root / name, **job.options)
        yield name, done[name]


def records_of(checkpoint):
    values = manifest.read(checkpoint).values
    return {key: each["tensors"] for key, each in values.items() if key.startswith("optimizer/parameter/")}


def assert_same_state(found, wanted, tolerance):
    """Relative to each tensor's norm, as the moments have many sizes."""
    found, wanted = tensors_of(found), tensors_of(wanted)
    assert {name: each.dtype for name, each in found.items()} == {name: each.dtype for name, each in wanted.items()}
    assert [name for name, each in wanted.items() if not (found[name] - each).norm() <= tolerance * each.norm()] == []


@pytest.mark.parametrize(
    ("architecture", "jobs"),
    [
        ("llama", DENSE),
        ("mixtral", WITH_EXPERTS),
        pytest.param("llama", WIDER, marks=pytest.mark.all_pairs),
        pytest.param("qwen3_moe", WIDER_WITH_EXPERTS, marks=pytest.mark.all_pairs),
    ],
)
def test_each_layout_goes_on_as_the_unbroken_run_does(tmp_path, runs, architecture, jobs):
    folder = save_tiny(architecture, tmp_path / "model")
    plain, logits = plain_training(folder), []
    for name, steps in run_jobs(tmp_path, folder, jobs):
        while len(logits) < steps:
            model, optimizer = next(plain)
            logits.append(models.logits(model))
            save(tmp_path / f"plain-{len(logits)}", model=model, optimizer=optimizer)
        if steps:
            assert_same_state(tmp_path / name, tmp_path / f"plain-{steps}", 1e-4)
            assert records_of(tmp_path / name) == records_of(tmp_path / f"plain-{steps}")
            if jobs[name].run is on_megatron:
                newest = name, steps
    assert runs.main(["export", tmp_path / newest[0], tmp_path / "exported"]).code == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(models.logits(exported), logits[newest[1] - 1], rtol=0, atol=1e-3)


def test_masters_of_bf16_weights_are_saved_in_fp32_and_restored(tmp_path):
    bf16 = {"dtype": torch.bfloat16}
    jobs = {
        "unbroken": Job(None, 1, bf16, steps=2),
        "dp2": Job(None, 2, bf16),
        "whole": Job("dp2", 2, bf16 | {"layout": Layout(pp=2), "distributed": False}),
        "offloaded": Job("dp2", 1, bf16 | offloaded(0.4, use_precision_aware_optimizer=True)),
    }
    for name, steps in run_jobs(tmp_path, save_tiny("qwen3", tmp_path / "model"), jobs):
        if steps == 2:
            assert_same_state(tmp_path / name, tmp_path / "unbroken", 1e-3)
    head = tensors_of(tmp_path / "whole")["lm_head.weight"]
    assert (head != head.bfloat16().float()).float().mean() > 0.9


def keep_the_scale_and_the_generators(folder):
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    def dropout_state():
        return get_cuda_rng_tracker().get_states()["model-parallel-rng"]

    def restored(layout):
        loop = Loop(folder, layout, **options)
        restore(folder / "saved", model=loop.state, optimizer=loop.optimizer)
        return loop.optimizer.get_loss_scale().item(), dropout_state().max().item()

    options = {"dtype": torch.float16, "initial_loss_scale": 4.0, "loss_scale_window": 1}
    loop = Loop(folder, Layout(), **options)
    loop.train(0)
    dropout_state().fill_(7)
    save(folder / "saved", model=loop.state, optimizer=loop.optimizer)
    assert restored(Layout()) == (8.0, 7)
    assert restored(Layout(tp=2)) == (8.0, 0)


def test_the_loss_scale_is_restored_and_on_the_same_layout_the_generators(tmp_path):
    run_ranks(2, keep_the_scale_and_the_generators, save_tiny("llama", tmp_path))


def try_what_does_not_fit(folder):
    loop = Loop(folder, Layout(), distributed=False)
    with pytest.raises(InputError, match=r"ChainedOptimizer needs model=shardwise\.MegatronModel"):
        save(folder / "refused", model=loop.stages[0], optimizer=loop.optimizer)
    with (
        mock.patch.object(loop.optimizer.config, "use_precision_aware_optimizer", True),
        pytest.raises(InputError, match="use_precision_aware_optimizer"),
    ):
        save(folder / "refused", model=loop.state, optimizer=loop.optimizer)
    with pytest.raises(InputError, match="not the MegatronModel's"):
        save(folder / "refused", model=loop.state, optimizer=torch.optim.AdamW([torch.ones(2, requires_grad=True)]))

    loop.train(0)
    factored = torch.optim.Adafactor(loop.state.parameters())
    factored.step()
    with pytest.raises(InputError, match=r"cannot save row_var of embedding\.word_embeddings\.weight"):
        save(folder / "refused", model=loop.state, optimizer=factored)

    sgd = torch.optim.SGD(loop.state.parameters(), momentum=0.9)
    sgd.step()
    save(folder / "sgd", model=loop.state, optimizer=sgd)
    with pytest.raises(LayoutError, match="another kind of optimizer: it has no exp_avg"):
        restore(folder / "sgd", model=loop.state, optimizer=loop.optimizer)

    loop.optimizer.param_groups[0]["lr"] *= 2
    save(folder / "groups", model=loop.state, optimizer=loop.optimizer)
    with pytest.raises(LayoutError, match=r"in another parameter group .* with another lr"):
        restore(folder / "groups", model=loop.state, optimizer=torch.optim.AdamW(loop.state.parameters()))
    with pytest.raises(LayoutError, match="another kind of optimizer: it has no dampening"):
        restore(folder / "groups", model=loop.state, optimizer=torch.optim.SGD([next(loop.state.parameters())]))


def test_what_does_not_fit_is_refused(tmp_path):
    run_ranks(1, try_what_does_not_fit, save_tiny("llama", tmp_path))
