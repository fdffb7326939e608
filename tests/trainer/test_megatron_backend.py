"""The Megatron back end on real ranks, judged by the FSDP2 one and by plain transformers."""

import math

import numpy as np
import pytest
import torch
import transformers

from shardwise.errors import InputError, RunError
from shardwise.rl.model.build import on_meta
from shardwise.rl.records.datum import Datum
from shardwise.rl.trainer.megatron.architecture import read_architecture
from shardwise.rl.trainer.megatron.layout import RankLayout
from shardwise.rl.trainer.megatron.start import start_megatron
from shardwise.weights.adapters.describe import describe
from tests.support import backends, megatron, models
from tests.support.backends import FUSSY_LOSS, LR, MEGATRON, TEMPERATURE, VOCABULARY, some_data
from tests.support.processes import Process, run_ranks
from tests.support.trainers import config_for, driven

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0, **STRETCHED}
YARN = {"rope_type": "yarn", **STRETCHED}
MODELS = {
    "llama": {"num_hidden_layers": 3, "rope_parameters": LLAMA3, "pad_token_id": 5},  # which is tied
    "qwen2": {"rope_parameters": YARN, "max_position_embeddings": 32, "pad_token_id": 5},  # one key-value head
    "qwen3": {**HEADS, "tie_word_embeddings": True},
    "qwen3_moe": {**HEADS, "num_experts": 4, "num_hidden_layers": 3, "mlp_only_layers": [2]},
    "mixtral": {**HEADS, "num_local_experts": 4},
}
ROUTING = {"qwen3_moe": (2, 4), "mixtral": (2, 4)}


def rarely(*values):
    return pytest.param(*values, marks=pytest.mark.all_pairs)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    for architecture, changes in MODELS.items():
        models.save_tiny(architecture, root / architecture, **changes)
    return root


@pytest.fixture(scope="module")
def updates(folders):
    known = {}

    def figures(architecture, settings=""):
        if architecture in ROUTING:
            settings += " trainer.replay_routing=true"
        if (architecture, settings) not in known:
            with Process() as process:
                arguments = folders / architecture, settings, ROUTING.get(architecture)
                known[architecture, settings] = process.call(backends.three_updates, *arguments)
        return known[architecture, settings]

    return figures


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        ("llama", "ranks=2 pp=2"),
        ("qwen2", "ranks=2 tp=2"),
        ("qwen3", "ranks=4 tp=2 pp=2"),
        ("qwen3_moe", "ranks=2 ep=2"),
        rarely("llama", "ranks=3 pp=3 offload.activations=host"),
        rarely("llama", "ranks=4 pp=2 gradient_checkpointing=false"),
        rarely("qwen2", "ranks=3 offload.optimizer=host offload.optimizer_fraction=0.5"),
        rarely("qwen3_moe", "ranks=4 ep=2 pp=2"),  # the last stage has no experts
        rarely("qwen3_moe", "ranks=4 ep=2 gradient_checkpointing=false"),
        rarely("mixtral", "ranks=2 tp=2 ep=2"),
        rarely("mixtral", "ranks=4 tp=2 pp=2"),
    ],
)
def test_three_updates_equal_those_of_fsdp2(updates, architecture, layout):
    settings = " ".join([MEGATRON, *(f"trainer.{each}" for each in layout.split())])
    backends.assert_alike(updates(architecture, settings), updates(architecture))


def plain_updates(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer, figures = torch.optim.AdamW(model.parameters(), LR, weight_decay=0), []
    for step in range(3):
        loss = 0
        for datum in some_data(step):
            tokens = torch.tensor(datum.tokens).long()
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
            loss -= torch.tensor(datum.weights[1:]) @ logprobs
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    tokens = torch.arange(3, 20)
    logits = model(tokens[None]).logits[0, :-1, :VOCABULARY] / TEMPERATURE
    return figures, logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()


def updates_between_mishaps(folder):
    megatron.without_cuda()
    settings = f"{MEGATRON} trainer.ranks=2 trainer.pp=2 trainer.micro_batch_tokens=1 rollout.temperature={TEMPERATURE}"
    figures = []
    with driven(config_for(folder, *settings.split())) as trainer:
        for step in range(3):
            with pytest.raises(RunError, match="an id that it does not like"):
                trainer.forward_backward([Datum([1, 2, 45], [0, 1, 1], bonus=1), *some_data(0)], FUSSY_LOSS)
            with pytest.raises(InputError, match="there is no gradient"):
                trainer.optim_step(LR)
            trainer.forward_backward([Datum([1, 2, 3], [0, 1, 1], bonus=0)], FUSSY_LOSS)
            assert trainer.optim_step(LR).skipped

            data = some_data(step)
            loss = trainer.forward_backward(data[:5], "sft").loss
            for part in ("optimizer", "params"):
                trainer.park(part)
            for part in ("params", "optimizer"):
                trainer.unpark(part)
            loss += trainer.forward_backward(data[5:], "sft").loss
            figures += [loss, trainer.optim_step(LR).grad_norm]
        many = trainer.forward([Datum(np.arange(3, 20), np.arange(17) > 0)] * 40)  # more than a call's micro-batches
        return figures, many


def test_updates_are_those_of_transformers_whatever_fails_is_skipped_or_is_parked_between_them(tmp_path):
    models.save_with_own_head(tmp_path)
    with Process() as process:
        figures, many = process.call(updates_between_mishaps, tmp_path)
    wanted, logprobs = plain_updates(tmp_path)
    assert all(map(math.isfinite, wanted))
    np.testing.assert_allclose(figures, wanted, rtol=1e-4)
    np.testing.assert_allclose(many, [[0, *logprobs]] * 40, atol=1e-3)


def compare_with_the_forecast(folder, layout):
    megatron.without_cuda()
    setup = backends.setup_of_this_rank(folder, MEGATRON, *layout.split())
    state = start_megatron(setup).state()
    forecast = RankLayout(read_architecture(state.counterpart, None), setup.trainer, setup.rank)
    shapes = {piece.name: piece.shape for piece in describe(dict(state.counterpart.named_parameters())).pieces}
    for real, boxes in ((state.state_to_fill(), forecast.held), (state.logical_state(), forecast.published)):
        counts = {name: torch.zeros(shape) for name, shape in shapes.items()}
        for piece in describe(real).pieces:
            counts[piece.name][piece.box.slices] += 1
        for name, shape in shapes.items():
            if box := boxes(name, shape):
                counts[name][box.slices] -= 1
        assert [name for name, count in counts.items() if count.any()] == []


@pytest.mark.parametrize("experts", ["trainer.ep=2", rarely("trainer.ep=1")])
def test_the_forecast_has_the_boxes_that_megatron_holds_and_publishes(tiny, experts):
    folder = tiny("qwen3_moe", num_experts=4, num_hidden_layers=3, mlp_only_layers=[0], tie_word_embeddings=True)
    run_ranks(4, compare_with_the_forecast, folder, f"trainer.ranks=4 trainer.tp=2 trainer.pp=2 {experts}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("trainer.backend=fsdp trainer.ranks=2 trainer.pp=2", "trainer.pp needs trainer.backend=megatron"),
        ("lora.rank=4", "with lora.rank"),
        ("trainer.ranks=2 trainer.cp=2", "with trainer.cp"),
        ("trainer.ranks=2 trainer.replicas=2", "with trainer.replicas"),
        ("trainer.offload.optimizer=disk", "with trainer.offload.optimizer=disk"),
        ("trainer.offload.params=host trainer.offload.reference=host", "offload.params, trainer.offload.reference"),
        ("trainer.ranks=2 trainer.tp=2 trainer.pp=2", "multiple of trainer.tp times trainer.pp"),
        ("trainer.ranks=2 trainer.ep=2 trainer.pp=2", "multiple of trainer.ep times trainer.pp"),
    ],
)
def test_settings_that_it_cannot_take_are_refused_with_the_config(settings, message):
    with pytest.raises(InputError, match=message):
        config_for("model", MEGATRON, *settings.split())


@pytest.mark.parametrize(
    ("architecture", "changes", "layout", "message"),
    [
        ("gemma", {}, "", "and not gemma"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "", "with attention_bias, mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "", "hidden_act=gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "", "rope_type=dynamic"),
        ("llama", {"rope_parameters": {**YARN, "partial_rotary_factor": 0.5}}, "", "partial_rotary_factor"),
        ("mixtral", {"sliding_window": 8}, "", "sliding_window=8"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "", "sliding_window=4096"),
        ("mixtral", {"num_experts_per_tok": 1}, "", "num_experts_per_tok=1"),
        ("llama", {}, "pp=3", "more than the model's 2 layers"),
        ("llama", {}, "ep=2", "this model has none"),
        ("mixtral", {}, "ep=2", "does not divide the model's 3 experts"),
        ("llama", {}, "tp=4", "does not divide the model's 2 attention heads"),
        ("qwen2", {"num_attention_heads": 6, "num_key_value_heads": 3}, "tp=2", "3 key-value heads"),
        ("llama", {"intermediate_size": 89}, "tp=2", "89 rows of an MLP"),
        ("qwen3_moe", {"moe_intermediate_size": 25}, "tp=2", "25 rows of an expert"),
    ],
)
def test_models_that_it_would_compute_otherwise_are_refused_by_name(architecture, changes, layout, message):
    model = on_meta("", torch.float32, models.config(architecture, **changes))
    config = config_for("model", MEGATRON, "trainer.ranks=12", *(f"trainer.{each}" for each in layout.split()))
    with pytest.raises(InputError, match=message):
        read_architecture(model, None).check_divides(config.trainer)
