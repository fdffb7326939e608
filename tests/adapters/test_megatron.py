"""A Megatron model's weights, against the real Megatron Core on gloo."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import InputError, LayoutError, MegatronModel, Publisher, Subscriber, load, restore, save
from shardwise.weights.adapters.module import unwrap
from tests.support import models
from tests.support.megatron_loop import (
    EXPERTS,
    SIZES,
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
from tests.support.processes import free_address, kept, on_all, ranks, results, run_ranks


def on_the_last_stage(losses_by_rank):
    return torch.tensor([loss for losses in losses_by_rank for loss in losses]).mean()


def build_and_load(folder, layout):
    stages, config = build_stages(folder, layout)
    for stage in stages:
        for parameter in stage.eval().parameters():
            parameter.data.fill_(torch.nan)  # as memory that was never set may be
    kept.state = MegatronModel(stages, config)
    load(kept.state, folder)


def publish_and_compute(address, mode):
    state, stages = kept.state, list(kept.state.stages)
    with Publisher(state, address, mode=mode) as publisher:
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        with mock.patch.object(stages[0], "sharded_state_dict", side_effect=AssertionError):
            for version in (1, 2):
                publisher.push(version)
                publisher.wait(version)
                publisher.reclaim()
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
    assert all(parameter.isfinite().all() for parameter in state.parameters())
    with torch.no_grad():
        return run_schedule(stages, batch(0), forward_only=True)


@pytest.mark.parametrize(
    ("architecture", "layout", "mode"),
    [
        ("qwen2", Layout(tp=2), "staged"),
        ("qwen3", Layout(tp=4), "direct"),  # more ranks than query groups, so a group is cut
        ("llama", Layout(tp=2, pp=2), "direct"),
        ("llama", Layout(pp=2, virtual=2), "staged"),
        ("mixtral", Layout(ep=2), "staged"),
        ("qwen3_moe", Layout(pp=2, ep=2), "staged"),
        ("mixtral", Layout(tp=2, ep=2), "direct"),
    ],
)
@pytest.mark.one_in(2)
def test_files_to_megatron_to_transformers(tmp_path, architecture, layout, mode):
    source = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(architecture, tmp_path))
    engine, address = models.build(architecture, 1, **SIZES | EXPERTS.get(architecture, {})), free_address()
    with ranks(layout.tp * layout.pp * layout.ep) as processes, Subscriber(engine, address) as subscriber:
        on_all(processes, build_and_load, tmp_path, layout)
        for process in processes:
            process.start(publish_and_compute, address, mode)
        for version in (1, 2):
            assert subscriber.pull(version, timeout=30).bytes == sum(each.nbytes for each in source.parameters())
        loss = on_the_last_stage(results(processes))
    torch.testing.assert_close(engine.state_dict(), source.state_dict(), rtol=0, atol=0)
    # A wrong description would pass the round trip too, but not this. Nor would padding that takes probability.
    torch.testing.assert_close(loss, plain_loss(source, 0).detach(), rtol=0, atol=1e-5)


def gathered_logits(folder):
    (stage,), config = build_stages(folder, Layout(tp=2))
    load(MegatronModel(stage, config), folder)
    future = torch.ones(1, 1, 17, 17, dtype=torch.bool).triu(1)
    return stage(torch.arange(3, 20)[None], torch.arange(17)[None], future, runtime_gather_output=True).tolist()


def test_padding_takes_no_probability_from_gathered_logits(tmp_path):
    wanted = models.logits(transformers.AutoModelForCausalLM.from_pretrained(save_tiny("llama", tmp_path)))
    for logits in map(torch.tensor, run_ranks(2, gathered_logits, tmp_path)):
        torch.testing.assert_close(logits[..., : wanted.shape[-1]], wanted, rtol=0, atol=2e-5)
        assert not logits.softmax(-1)[..., wanted.shape[-1] :].any()


def train_and_publish(folder, address, wrapped):
    loop = Loop(folder, Layout(), overlap=True)
    state = loop.state if wrapped else MegatronModel(unwrap(loop.stages[0]), loop.state.counterpart.config)
    load(state, folder)
    with Publisher(state, address, mode="staged" if wrapped else "direct") as publisher:
        for step in range(2):
            publisher.reclaim()
            loop.train(step)
            publisher.push(step)
            publisher.wait(step)
    save(folder / "weights", model=state)


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_push_is_one_steps_weights_while_the_gather_is_put_off(tmp_path, wrapped):
    plain = plain_training(save_tiny("llama", tmp_path))
    engine, address = models.build("llama", 1, **SIZES), free_address()
    with ranks(2) as processes, Subscriber(engine, address) as subscriber:
        for process in processes:
            process.start(train_and_publish, tmp_path, address, wrapped)
        for step in range(2):
            subscriber.pull(step, timeout=30)
            torch.testing.assert_close(engine.state_dict(), next(plain)[0].state_dict(), rtol=0, atol=1e-4)
        results(processes)
    saved = tensors_of(tmp_path / "weights")
    torch.testing.assert_close(saved, dict(engine.named_parameters()), rtol=0, atol=0)


def train_and_publish_one_copy(folder):
    loop = Loop(folder, Layout())
    load(loop.state, folder)
    loop.train(0)
    engine = models.build("llama", 1, **SIZES)
    with Publisher(loop.state, "127.0.0.1:0", rank=0, world_size=1) as publisher:
        publisher.push(1)
        with Subscriber(engine, publisher.address) as subscriber:
            subscriber.pull(1)
    torch.testing.assert_close(engine.state_dict(), next(plain_training(folder))[0].state_dict(), rtol=0, atol=1e-4)


def test_with_no_overlap_any_one_data_parallel_copy_can_publish(tmp_path):
    run_ranks(2, train_and_publish_one_copy, save_tiny("llama", tmp_path))


WITH_MASTERS = {
    "whole": {"dtype": torch.bfloat16, "distributed": False},
    "distributed": {"dtype": torch.bfloat16},
    "offloaded": {"dtype": torch.bfloat16, "optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5},
    "offloaded-fp32": {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0},
}


def pull_from_transformers(state, folder):
    source = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with Publisher(source, "127.0.0.1:0", rank=0, world_size=1) as publisher:
        publisher.push(0)
        with Subscriber(state, publisher.address) as subscriber:
            subscriber.pull(0)


def fill_and_take_an_idle_step(folder):
    for name, options in WITH_MASTERS.items():
        loop = Loop(folder, Layout(), lr=0.0, **options)
        if name == "distributed":
            restore(folder / "whole", model=loop.state)
        elif name == "offloaded":
            pull_from_transformers(loop.state, folder)
        else:
            load(loop.state, folder)
        loop.train(0)
        save(folder / name, model=loop.state, optimizer=loop.optimizer)


def test_a_load_reaches_the_masters_of_an_optimizer_that_exists_already(tmp_path):
    wanted = models.tensors_in(save_tiny("qwen3", tmp_path))
    run_ranks(2, fill_and_take_an_idle_step, tmp_path)
    for name in WITH_MASTERS:
        weights = {key: each for key, each in tensors_of(tmp_path / name).items() if key in wanted}
        torch.testing.assert_close(weights, wanted, rtol=0, atol=0)


def try_what_is_not_mapped(folder, with_experts, with_own_head):
    (stage,), config = build_stages(folder, Layout())
    for setting, value in [
        ("layernorm_zero_centered_gamma", True),
        ("moe_mlp_glu_interleave_size", 32),
        ("rotary_interleaved", True),
        ("gated_linear_unit", False),
        ("num_layers", 2),
        ("num_attention_heads", 4),
    ]:
        with (
            mock.patch.object(stage.config, setting, value, create=True),
            pytest.raises(LayoutError, match=f"{setting}={value}"),
        ):
            MegatronModel(stage, config)
    for setting, value, message in [
        ("intermediate_size", 96, r"linear_fc1\.weight is .*gate_proj.* but the config has \(96, 64\)"),
        ("tie_word_embeddings", False, "share_embeddings_and_output_weights=True"),
        ("attention_bias", True, r"Megatron model lacks: model\.layers\.0\.self_attn\.q_proj\.bias"),
    ]:
        with mock.patch.object(config, setting, value), pytest.raises(LayoutError, match=message):
            load(MegatronModel(stage, config), folder)
    with pytest.raises(InputError, match="different values for lm_head"):
        load(MegatronModel(stage, config), with_own_head)
    with pytest.raises(InputError, match="takes a GPTModel"):
        MegatronModel(stage.decoder, config)

    sharded = stage.sharded_state_dict()
    projection = sharded["decoder.layers.0.self_attention.linear_proj.weight"]
    projection.data = projection.data.clone()
    with (
        mock.patch.object(stage, "sharded_state_dict", lambda: sharded),
        pytest.raises(LayoutError, match=r"linear_proj\.weight is a rearranged copy"),
    ):
        load(MegatronModel(stage, config), folder)

    (stage,), config = build_stages(with_experts, Layout(ep=2))
    with pytest.raises(InputError, match="split over ranks"):
        save(folder / "refused", model=stage)

    loop = Loop(folder, Layout(), distributed=False)
    loop.stages[0].use_forward_hook = True  # as under a layer-wise optimizer, which 0.16 cannot overlap
    with pytest.raises(InputError, match="a mix of two steps"):
        save(folder / "refused", model=loop.state)

    loop = Loop(folder, Layout(), torch.bfloat16)
    bare = MegatronModel(unwrap(loop.stages[0]), loop.state.counterpart.config)
    gc.freeze()
    with pytest.raises(InputError, match="hides this model's optimizer"):
        load(loop.state, folder)
    with pytest.raises(InputError, match="hides this model's DDP"):
        save(folder / "refused", model=bare)


def test_what_is_not_mapped_is_refused_by_name(tmp_path):
    models.save_tiny("llama", tmp_path / "head", **SIZES, tie_word_embeddings=False)
    folders = save_tiny("llama", tmp_path / "llama"), save_tiny("mixtral", tmp_path / "mixtral"), tmp_path / "head"
    run_ranks(2, try_what_is_not_mapped, *folders)
