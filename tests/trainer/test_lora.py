"""LoRA under tensor and expert parallelism, and on stacked experts, judged by peft."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import InputError, load
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.generator.vllm_loading import check_adapters
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.trainer.messages import TrainerSetup
from shardwise.rl.trainer.settings import OptimSettings, TrainerSettings
from shardwise.run.export import ExportOptions, export
from tests.run.test_layouts import assert_close_runs
from tests.support import models
from tests.support.begun import begin
from tests.support.processes import run_ranks
from tests.support.runs import Runs
from tests.support.trainers import OwnRank
from tests.trainer.test_learner import DISTRIBUTION, EVEN, samples, step

MIXTURE = {**EVEN, "num_experts": 4}
LAYOUTS = [{"tp": 2}, {"ep": 4}, {"ep": 2, "cp": 2}]


def gradient_by_peft(adapted, batch):
    """By our names, and in our shapes."""
    total = 0
    for sample in batch:
        tokens, sampled = torch.tensor(sample.datum.tokens).long(), torch.tensor(sample.datum.weights != 0)
        logprobs = torch.distributions.Categorical(logits=adapted(tokens[None]).logits[0, :-1, :46] / 0.7)
        total -= sample.advantage * logprobs.log_prob(tokens[1:])[sampled[1:]].sum()
    (total / sum(sample.trajectory.length for sample in batch)).backward()
    found = {}
    for path, layer in adapted.base_model.model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            path, down, up = path.removesuffix(".base_layer"), layer.lora_A.default.weight, layer.lora_B.default.weight
            if matrix := getattr(layer, "parameter_name", None):
                found[f"{path}.lora_A.{matrix}"] = down.grad.unflatten(0, (layer.num_experts, -1))
                found[f"{path}.lora_B.{matrix}"] = up.grad.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            else:
                found |= {f"{path}.lora_A.default.weight": down.grad, f"{path}.lora_B.default.weight": up.grad}
    return found


def gradients_on(layouts, folder, checkpoint, targets):
    found = []
    for layout in layouts:
        settings = TrainerSettings(ranks=dist.get_world_size(), **layout)
        parts = OptimSettings(max_grad_norm=None), AlgorithmSettings(), LoraSettings(3, 5.0, targets)
        learner = OwnRank(
            TrainerSetup(ModelSettings(str(folder)), settings, *parts, DISTRIBUTION, str(folder), 1 << 20)
        )
        load(learner.sharded.adapters, checkpoint)
        learner.optimizer.step = lambda learner=learner: found.append(learner.gradient())
        norm = step(learner, samples(7), 60).metrics["grad_norm"]
        assert norm == pytest.approx(torch.nn.utils.get_total_norm(found[-1].values()).item(), rel=1e-4)
    return [{name: each.numpy() for name, each in gradient.items()} for gradient in found]


def in_all_pairs(*values):
    return pytest.param(*values, marks=pytest.mark.all_pairs)


@pytest.mark.parametrize(
    ("architecture", "changes", "targets", "layouts"),
    [
        ("qwen3_moe", MIXTURE, ["all-linear"], [{"ep": 2, "tp": 2}]),
        in_all_pairs("qwen3_moe", MIXTURE, ["all-linear"], LAYOUTS),
        in_all_pairs("qwen2", EVEN, ["all-linear"], [{"tp": 2}, {"tp": 2, "replicas": 2}]),
        in_all_pairs("qwen3", EVEN, ["peft-default", "down_proj"], [{"tp": 2}]),
        in_all_pairs("gpt_oss", {**EVEN, "num_local_experts": 4}, ["experts"], LAYOUTS[:2]),
        in_all_pairs("mixtral", {**EVEN, "num_local_experts": 4}, ["mlp.experts.gate_up_proj"], [{"ep": 2}]),
        in_all_pairs("deepseek_v3", {}, ["all-linear"], [{"ep": 2}]),
        in_all_pairs("qwen3_5_moe_text", {}, ["all-linear"], [{"ep": 2}]),
    ],
)
def test_every_layout_has_the_gradient_of_peft_and_both_exports_its_logits(
    tiny, tmp_path, architecture, changes, targets, layouts
):
    folder, checkpoint = tiny(architecture, **changes), tmp_path / "run" / "checkpoints" / "step-1"
    ours = begin(tmp_path, folder, "lora.rank=3", "lora.alpha=5", f"lora.targets=[{','.join(targets)}]", update=0.05)
    export(checkpoint, tmp_path / "adapter", ExportOptions("float32", 1 << 16))
    export(checkpoint, tmp_path / "merged", ExportOptions("float32", 1 << 16, merge=True))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True).eval()
    for model in (adapted, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(models.logits(model), models.logits(ours), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(models.logits(adapted), models.logits(models.build(architecture, **changes)), atol=1e-2)

    expected = {name: each.numpy() for name, each in gradient_by_peft(adapted, samples(7)).items()}
    for gradient in run_ranks(4, gradients_on, layouts, folder, checkpoint, targets)[0]:
        torch.testing.assert_close(gradient, expected, rtol=1e-4, atol=5e-6)


def test_a_run_with_adapters_on_experts_goes_on_in_any_layout(tiny, tmp_path):
    runs = Runs(tmp_path, tiny("qwen3_moe", **MIXTURE))
    lora = ["lora.rank=3", "lora.targets=all-linear", "algorithm.kl_coef=0.05", "optim.lr=0.01"]
    runs.train("plain", *lora)
    runs.train("run", *lora, "run.steps=2", "trainer.ranks=2", "trainer.tp=2")
    runs.train("run", *lora, "trainer.ranks=2", "trainer.ep=2", "launch.colocate=true")
    assert_close_runs(runs, "run", "plain")
    lines = runs.lines("run")
    assert lines[0]["kl"] == 0 < lines[-1]["kl"]
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    assert runs.tensors("run")["model.layers.0.mlp.experts.lora_B.down_proj"].any()


def test_with_its_adapters_switched_off_a_mixture_is_its_base(tiny):
    model = models.on_meta(tiny("qwen3_moe"))
    adapters = Adapters(model, LoraSettings(2, targets=["experts"]), torch.float32)
    load_base(model, str(tiny("qwen3_moe")), 1 << 20)
    for parameter in adapters.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    with adapters.switched_off():
        torch.testing.assert_close(base := models.logits(model), models.logits(models.build("qwen3_moe")))
    assert not torch.allclose(models.logits(model), base, atol=1e-2)


def adapt(folder, *targets):
    model = models.on_meta(folder)
    return model, Adapters(model, LoraSettings(2, targets=list(targets)), torch.float32).facts


def test_a_name_of_dense_layers_leaves_the_experts_alone(tiny):
    _, facts = adapt(tiny("deepseek_v3"), "down_proj")
    assert list(facts.weights) == ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.shared_experts.down_proj"]
    assert facts.experts == adapt(tiny("deepseek_v3"))[1].experts == {}
    with pytest.raises(InputError, match="no linear layer 'down_proj', only q_proj, k_proj, v_proj, o_proj, experts"):
        adapt(tiny("qwen3_moe"), "down_proj")
    with pytest.raises(InputError, match="no linear layer 'experts'"):
        adapt(tiny("llama"), "experts")


def test_what_vllm_cannot_run_is_refused(tiny):
    check_adapters(*adapt(tiny("qwen3_moe"), "experts"), on_a_cpu=False)
    check_adapters(*adapt(tiny("llama")), on_a_cpu=True)
    with pytest.raises(InputError, match="only for gate_up_proj and down_proj together"):
        check_adapters(*adapt(tiny("qwen3_moe"), "experts.down_proj"), on_a_cpu=False)
    with pytest.raises(InputError, match="on a CPU vLLM has no kernel"):
        check_adapters(*adapt(tiny("qwen3_moe")), on_a_cpu=True)
