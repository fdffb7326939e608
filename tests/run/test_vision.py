import base64
import io
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from shardwise.rl.model.vision import Vision
from tests.support import models
from tests.support.runs import Runs

SETTINGS = ["trainer.micro_batch_tokens=200", "algorithm.kl_coef=0.05", "rollout.prompts=4", "data.shuffle=false"]


def picture(seed, size):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))


PICTURES = [picture(0, (56, 112)), picture(1, (140, 84)), picture(2, (56, 112))]
ROWS = [("what is <image>?", [0]), ("what is <image>?", [2]), ("<image> or <image>", [1, 0]), ("no picture", [])]


@pytest.fixture
def runs(tmp_path, tiny):
    runs, stored = Runs(tmp_path, tiny("qwen2_5_vl")), ["0.png", "1.png"]
    for name, image in zip(stored, PICTURES, strict=False):
        image.save(tmp_path / name)
    PICTURES[2].save(file := io.BytesIO(), "png")
    stored.append("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
    runs.data.write_text("\n".join(json.dumps({"prompt": p, "images": [stored[at] for at in ats]}) for p, ats in ROWS))
    return runs


def logprobs_by_transformers(model, processor, sample):
    pictures = [PICTURES[at] for at in ROWS[sample["group"]][1]]
    inputs = dict(processor(text=[sample["prompt"]], images=pictures or None, add_special_tokens=False))
    tokens = torch.tensor([inputs["input_ids"][0] + sample["tokens"]])
    pixels = {name: torch.as_tensor(inputs[name]) for name in ("pixel_values", "image_grid_thw") if pictures}
    model.model.rope_deltas = None
    logits = model(tokens, mm_token_type_ids=(tokens == model.config.image_token_id).int(), **pixels).logits
    return (logits[0, -len(sample["tokens"]) - 1 : -1, :49] / 0.8).log_softmax(-1)  # 49 and 50 stand for images


def test_the_gradient_is_transformers_own(runs):
    runs.train("run", *SETTINGS, "run.steps=1", "trainer.ranks=2")
    model = transformers.AutoModelForImageTextToText.from_pretrained(runs.model)
    samples, processor = runs.lines("run", "samples/step-1.jsonl"), Vision(runs.model, {}).processor
    rewards = torch.tensor([sample["reward"] for sample in samples]).view(4, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    total = 0
    for sample, advantage in zip(
        samples, advantages.flatten() * (rewards.std(1) > 1e-5).repeat_interleave(3), strict=True
    ):
        chosen = logprobs_by_transformers(model, processor, sample)[range(len(sample["tokens"])), sample["tokens"]]
        total -= advantage * chosen.sum() / sum(len(each["tokens"]) for each in samples)
    total.backward()
    (line,), moments = runs.lines("run"), runs.tensors("run")
    gradients = {name: each.grad for name, each in model.named_parameters()}
    assert line["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-4)
    assert line["logprob_gap"] < 1e-5
    (moment,) = (each for name, each in moments.items() if "exp_avg/" in name and "patch_embed" in name)
    expected = gradients["model.visual.patch_embed.proj.weight"] * 0.1 / max(1, line["grad_norm"])
    torch.testing.assert_close(moment, expected, rtol=1e-3, atol=1e-7)
    assert expected.abs().max() > 1e-5


def test_it_syncs_resumes_and_exports(runs):
    runs.train("whole", *SETTINGS)
    for steps in (1, 3):
        runs.train("run", *SETTINGS, f"run.steps={steps}")
    assert runs.results("run") == runs.results("whole")
    assert max(line["logprob_gap"] for line in runs.lines("run")) < 1e-5
    assert runs.main(["export", runs.root / "run", runs.root / "out"]).code == 0
    model = transformers.AutoModelForImageTextToText.from_pretrained(runs.root / "out")
    (trained,) = (
        each for name, each in runs.tensors("run").items() if name.endswith("ln_q.weight") and "/" not in name
    )
    assert torch.equal(model.model.visual.merger.ln_q.weight, trained)
    assert (runs.root / "out" / "preprocessor_config.json").exists()


@pytest.mark.parametrize("architecture", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.all_pairs)])
def test_a_hybrid_trains_on_images_as_it_sampled_them(runs, tiny, architecture):
    runs.train("run", *SETTINGS, "run.steps=2", f"model.path={tiny(architecture)}")
    for line in runs.lines("run"):
        assert line["logprob_gap"] < 1e-5 < line["grad_norm"]


@pytest.mark.all_pairs
@pytest.mark.parametrize(
    ("architecture", "setting"), [("qwen3_5", "model.dtype=bfloat16"), ("gemma3", "trainer.ranks=2")]
)
def test_check_passes_with_images_on_a_hybrid(runs, tiny, architecture, setting):
    outcome = runs.main(["check", *runs.arguments("run", *SETTINGS, setting, f"model.path={tiny(architecture)}")[1:]])
    assert {line[:4] for line in outcome.out.splitlines()} == {"pass"}, outcome.out + outcome.err


def test_check_passes_with_images(runs):
    outcome = runs.main(["check", *runs.arguments("run", *SETTINGS)[1:]])
    assert [line[:4] for line in outcome.out.splitlines()] == ["pass"] * 6, outcome.err


def test_bad_images_are_named_before_anything_starts(runs, tiny):
    assert "line 1 has images, but the model takes only text" in runs.attempt("run", f"model.path={tiny()}").err
    (runs.root / "1.png").write_bytes(b"")
    outcome = runs.attempt("run")
    assert (outcome.code, (runs.root / "run").exists()) == (2, False)
    assert "line 3: cannot read" in outcome.err


def test_a_processor_keeps_its_stored_settings(tmp_path):
    transformers.Idefics3Config().save_pretrained(tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Idefics3ImageProcessor"}')
    (tmp_path / "processor_config.json").write_text('{"image_seq_len": 5}')
    assert Vision(tmp_path, {}).processor.image_seq_len == 5


@pytest.mark.all_pairs
def test_a_teacher_and_a_critic_see_the_images(runs):
    """A teacher that is the model itself agrees with the samples only if it does."""
    runs.train("run", *SETTINGS, "algorithm.advantage=gae", f"teacher.path={runs.model}", "trainer.ranks=2")
    first, *_, last = runs.lines("run")
    assert abs(first["teacher/kl"]) < 1e-5 < abs(last["teacher/kl"]) and last["critic/value"] != 0


def test_images_that_attend_both_ways_are_refused_for_vllm_before_it_starts(runs, tiny):
    engine = "generator.engine=vllm", f"generator.python={sys.executable}"
    outcome = runs.attempt("run", *SETTINGS, *engine, f"model.path={tiny('gemma3')}", "run.dry=true")
    assert (outcome.code, "images need generator.engine=builtin" in outcome.err) == (2, True)
