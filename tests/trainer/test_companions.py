"""The critic, the teacher and reward models on real ranks, judged by plain transformers."""

import numpy as np
import pytest
import torch
import transformers

from shardwise import Datum, InputError
from tests.support import models
from tests.support.processes import Process
from tests.support.trainers import config_for, driven

TEMPERATURE, VOCABULARY = 0.7, 47
EVEN = {"num_attention_heads": 4, "num_key_value_heads": 2}
# Shared starts, a gap of tokens that are only read, and weights that differ.
SEQUENCES = [
    ([0, 5, 6, 7, 8, 9, 10, 11], [0, 0, 0, 1, 0.5, 0, 0, 2]),
    ([0, 5, 6, 12, 13], [0, 0, 0, 1, 1]),
    ([0, 20, 21, 22, 23, 24, 45], [0, 0.3, 1, 1, 1, 1, 1]),
]


def save_classifier(folder, config):
    torch.manual_seed(3)
    config.num_labels = 1
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def check_teacher(trainer, folder):
    teacher = transformers.AutoModelForCausalLM.from_pretrained(folder)
    data = [Datum(*each) for each in SEQUENCES]
    for datum, found in zip(data, trainer.forward(data, "teacher"), strict=True):
        tokens = torch.tensor(datum.tokens).long()
        logits = teacher(tokens[None]).logits[0, :-1, :VOCABULARY].detach() / TEMPERATURE
        expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].numpy()
        np.testing.assert_allclose(found, np.r_[0, expected] * (datum.weights != 0), atol=2e-5)
    with pytest.raises(InputError, match="the teacher is frozen"):
        trainer.forward_backward(data, "sft", "teacher")


def check_critic(trainer, body, head):
    """Three updates beside torch's AdamW. Some values are clipped, and one datum has no old ones."""
    parameters = [*body.parameters(), *head.parameters()]
    optimizer, rng = torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0), np.random.default_rng(0)
    data = [Datum(tokens, weights, returns=rng.normal(size=len(tokens))) for tokens, weights in SEQUENCES]
    for datum in data[:2]:
        datum.old_values = rng.normal(size=len(datum))
    for _ in range(3):
        loss = 0
        for datum, found in zip(data, trainer.forward(data, "critic"), strict=True):
            states = body(torch.tensor(datum.tokens).long()[None]).last_hidden_state[0]
            values = torch.cat([torch.zeros(1), head(states)[:-1, 0]])
            np.testing.assert_allclose(found, values.detach().numpy() * (datum.weights != 0), atol=1e-4)
            old = torch.tensor(datum.old_values) if "old_values" in datum else values.detach()
            errors = torch.stack([values, values.clamp(old - 0.5, old + 0.5)]) - torch.tensor(datum.returns)
            loss += torch.tensor(datum.weights) @ errors.square().amax(0) / 2
        loss.backward()
        result = trainer.forward_backward(data, "value", "critic")
        assert result.loss == pytest.approx(loss.item(), 1e-4) and result.metrics["clip_fraction"] > 0
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
        assert trainer.optim_step(0.01, "critic").grad_norm == pytest.approx(norm, 1e-4)
        optimizer.step()
        optimizer.zero_grad()
    for arguments, message in [
        ((data, "ppo", "critic"), "go together"),
        ((data, "value"), "go together"),
        (([Datum(*SEQUENCES[0])], "value", "critic"), "it has no returns"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.forward_backward(*arguments)


def run_companions(folder, teacher, start, layout):
    settings = [f"rollout.temperature={TEMPERATURE}", "optim.eps=1e-3", "trainer.micro_batch_tokens=9"]
    settings += [f"teacher.path={teacher}", "trainer.offload.teacher=disk", *[f"critic.path={start}"] * bool(start)]
    if start:
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(start)
        body, weight = classifier.base_model, classifier.score.weight.detach()
    else:
        body = transformers.AutoModelForCausalLM.from_pretrained(folder).base_model
        weight = torch.zeros(1, body.config.hidden_size)
    head = torch.nn.Linear(weight.shape[1], 1)
    head.load_state_dict({"weight": weight, "bias": torch.zeros(1)})
    with driven(config_for(folder, *settings, *layout.split())) as trainer:
        before = trainer.sketch_weights()
        check_teacher(trainer, teacher)
        check_critic(trainer, body, head)
        assert trainer.sketch_weights() == before


@pytest.mark.parametrize(
    ("architecture", "changes", "from_classifier", "layout"),
    [
        ("llama", EVEN, False, "trainer.ranks=2 trainer.tp=2"),
        ("llama", {}, True, "trainer.ranks=2 lora.rank=2"),
        pytest.param("llama", EVEN, False, "trainer.ranks=2 trainer.cp=2", marks=pytest.mark.all_pairs),
        pytest.param(
            "qwen3_moe", {"num_experts": 4}, False, "trainer.ranks=2 trainer.ep=2", marks=pytest.mark.all_pairs
        ),
        pytest.param("gemma2", {}, False, "trainer.ranks=3 trainer.offload.params=disk", marks=pytest.mark.all_pairs),
        pytest.param("mamba", {}, False, "trainer.ranks=2 trainer.replicas=2", marks=pytest.mark.all_pairs),
    ],
)
def test_teacher_and_critic(tmp_path, tiny, architecture, changes, from_classifier, layout):
    """The teacher is of another family, has more spare rows, and has heads that two ranks cannot split."""
    start = save_classifier(tmp_path / "start", models.config("qwen2", hidden_size=32)) if from_classifier else None
    with Process() as driver:
        driver.call(run_companions, tiny(architecture, **changes), tiny("qwen3", vocab_size=64), start, layout)


def run_classifiers(folder, classifiers):
    sequences = [np.array(tokens, np.int32) for tokens in ([4, 5, 0], [0, 6, 7, 8, 9, 1], [5, 1, 2, 1], [0, 3] * 9)]
    settings = ["trainer.ranks=2", "trainer.micro_batch_tokens=20", "trainer.offload.reward_model=disk"]
    with driven(config_for(folder, *settings, f"reward=model:{classifiers[0]}")) as trainer:
        for path in classifiers:
            plain = transformers.AutoModelForSequenceClassification.from_pretrained(path)
            expected = [plain(torch.tensor(tokens).long()[None]).logits.item() for tokens in sequences]
            assert trainer.classify(sequences, str(path)) == pytest.approx(expected, abs=1e-5)
            assert trainer.classify(sequences[:1], str(path)) == pytest.approx(expected[:1], abs=1e-5)
        (found,) = trainer.forward([Datum(sequences[0], [0, 0, 1])], "reward")
        assert found == pytest.approx([0, 0, *trainer.classify(sequences[:1], str(classifiers[0]))])
        with pytest.raises(InputError, match="it has 41 tokens, and the model's context is 40"):
            trainer.classify([np.ones(41, np.int32)], str(classifiers[-1]))


def test_reward_models_give_what_they_give_each_sequence_alone(tmp_path, tiny):
    encoder = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    encoder |= {"num_attention_heads": 2, "max_position_embeddings": 40, "initializer_range": 0.3, "pad_token_id": 45}
    configs = [
        models.config("llama"),  # which names no padding
        models.config("qwen3", pad_token_id=1),  # which some of the sequences end with
        transformers.DebertaV2Config(**encoder, pooler_hidden_size=32, relative_attention=True),
        transformers.BertConfig(**encoder),
    ]
    classifiers = [save_classifier(tmp_path / config.model_type, config) for config in configs]
    with Process() as driver:
        driver.call(run_classifiers, tiny(), classifiers)
