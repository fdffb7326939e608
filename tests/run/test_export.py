"""An export has everything that the original folder had, with what the run changed. transformers is the judge."""

import argparse
import json
import re
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from shardwise import InputError, load, restore, save
from shardwise.cli import export as command
from shardwise.rl.model.build import auto_class
from shardwise.rl.model.vision import Vision
from shardwise.weights.checkpoint import manifest
from tests.support import models
from tests.support.begun import begin
from tests.support.runs import Runs

OTHER_FILES = {
    "README.md": "a card",
    "LICENSE": "terms",
    ".gitattributes": "*.safetensors lfs",
    "modeling_own.py": "pass",
    "figures/loss.svg": "<svg/>",
    "additional_chat_templates/tool_use.jinja": "tools: {{ messages[0].content }}",
}
USER = [{"role": "user", "content": "hi"}]


@pytest.fixture
def export(tmp_path, caplog):
    """Runs the command in this process. Gives the new folder; what it said is in `caplog`."""

    def run(*flags, source=tmp_path / "run"):
        parser = argparse.ArgumentParser()
        command.add_to(parser.add_subparsers())
        out = tmp_path / f"out-{len(list(tmp_path.glob('out-*')))}"
        caplog.clear()
        command.run(parser.parse_args(["export", str(source), str(out), *map(str, flags)]))
        return out

    return run


def pretrained(folder, **options):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def copy_of(source, tmp_path, dtype="float32", **saving):
    """With other files beside the weights, and in another dtype as transformers itself would save it."""
    folder = shutil.copytree(source, tmp_path / "base")
    if dtype != "float32" or saving:
        for path in folder.glob("model*.safetensors*"):
            path.unlink()
        pretrained(source, dtype=getattr(torch, dtype)).save_pretrained(folder, **saving)
    for name, text in OTHER_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_folder(exported, original):
    ours, theirs = contents(exported), contents(original)
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(exported / name), load_file(original / name), rtol=0, atol=0)
        else:
            assert ours[name] == theirs[name], name


def add_prediction_layer(folder, file="model.safetensors"):
    """GLM-4's files have one layer more than its class builds."""
    last = {name: each for name, each in models.tensors_in(folder).items() if ".layers.1." in name}
    extra = {name.replace(".layers.1.", ".layers.2."): each + 1 for name, each in last.items()}
    models.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    homes = dict.fromkeys(load_file(folder / "model.safetensors"), "weights.safetensors") | dict.fromkeys(extra, file)
    if file == "model.safetensors":
        models.edit_weights(folder / file, extra)
    else:
        (folder / "model.safetensors").rename(folder / "weights.safetensors")
        save_file(extra, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return extra


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", [*models.available(), "qwen2_5_vl"])
@pytest.mark.one_in(2)
def test_with_no_update_it_equals_the_original(tmp_path, tiny, export, architecture, dtype):
    base = copy_of(tiny(architecture), tmp_path, dtype, max_shard_size="100KB")
    begin(tmp_path, base)
    moved = base.rename(tmp_path / "moved")
    assert_same_folder(export("--dtype", dtype, "--budget=24KiB"), moved)


@pytest.mark.parametrize("architecture", [*models.available(), "qwen2_5_vl"])
@pytest.mark.one_in(2)
def test_after_an_update_transformers_loads_the_trained_weights(tmp_path, tiny, export, architecture):
    trained = begin(tmp_path, tiny(architecture), update=0.01)
    torch.testing.assert_close(pretrained(export()).state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_real_run_at_a_rate_of_0_gives_the_original_back(tmp_path, tiny):
    base = copy_of(tiny("ernie4_5_moe"), tmp_path, "bfloat16")
    name = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
    assert name in models.tensors_in(base)
    models.edit_weights(base / "model.safetensors", {name: 7 + 0.003 * torch.arange(4.0)[None], "mtp.x": torch.ones(3)})
    runs = Runs(tmp_path, base)
    runs.train("run", "optim.lr=0", "run.steps=1", "model.dtype=bfloat16", "trainer.ranks=2")
    outcome = runs.main(["export", tmp_path / "run", tmp_path / "out", "--dtype=bfloat16"])
    assert "warning" not in outcome.err
    assert_same_folder(tmp_path / "out", base)


def with_a_prediction_layer(folder):
    add_prediction_layer(folder)


def with_that_layer_in_its_own_file(folder):
    add_prediction_layer(folder, "mtp.safetensors")


def with_weights_of_another_name(folder):
    (folder / "weights").mkdir()
    (folder / "model.safetensors").rename(folder / "weights" / "own.safetensors")
    models.edit_json(folder / "config.json", transformers_weights="weights/own.safetensors")


def with_the_head_stored_too(folder):
    tensors = models.tensors_in(folder)
    models.edit_weights(folder / "model.safetensors", {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def with_a_head_of_its_own(folder):
    models.edit_weights(folder / "model.safetensors", {"lm_head.weight": torch.randn(53, 64)})


def with_only_the_head_stored(folder):
    with_the_head_stored_too(folder)
    models.edit_weights(folder / "model.safetensors", {"model.embed_tokens.weight": None})


def without_the_base_prefix(folder):
    tensors = {name.removeprefix("model."): each for name, each in models.tensors_in(folder).items()}
    save_file(tensors, folder / "model.safetensors")


def with_stacked_experts(folder):
    pretrained(folder).save_pretrained(folder.with_name("stacked"), save_original_format=False)
    shutil.copy(folder.with_name("stacked") / "model.safetensors", folder)


def without_a_generation_config(folder):
    (folder / "generation_config.json").unlink()


@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("glm4_moe", with_a_prediction_layer),
        ("glm4_moe", with_that_layer_in_its_own_file),
        ("mixtral", with_stacked_experts),
        ("llama", with_weights_of_another_name),
        ("llama", with_the_head_stored_too),
        ("llama", with_a_head_of_its_own),
        ("llama", with_only_the_head_stored),
        ("llama", without_the_base_prefix),
        ("llama", without_a_generation_config),
    ],
)
def test_an_unusual_folder_is_trained_as_transformers_reads_it_and_comes_back(
    tmp_path, tiny, export, architecture, change
):
    change(base := copy_of(tiny(architecture), tmp_path))
    assert torch.equal(models.logits(begin(tmp_path, base)), models.logits(pretrained(base)))
    assert_same_folder(export(), base)
    regrouped = export("--file-size=100KB")
    torch.testing.assert_close(models.tensors_in(regrouped), models.tensors_in(base), rtol=0, atol=0)
    assert torch.equal(models.logits(pretrained(regrouped)), models.logits(pretrained(base)))


@pytest.mark.parametrize("rounded_original", [False, True])
def test_what_transformers_keeps_in_fp32_is_not_rounded(tmp_path, tiny, export, rounded_original):
    base = copy_of(tiny("ernie4_5_moe"), tmp_path)
    if rounded_original:
        pretrained(base).bfloat16().save_pretrained(base)
    trained = begin(tmp_path, base, update=0.01).state_dict()
    exported = pretrained(export("--dtype=bfloat16")).state_dict()
    assert {each.dtype for each in exported.values()} == {torch.float32, torch.bfloat16}
    torch.testing.assert_close(exported, {k: trained[k].to(each.dtype) for k, each in exported.items()}, rtol=0, atol=0)


def test_stale_weights_and_secrets_stay_behind(tmp_path, tiny, export, caplog):
    base = copy_of(tiny(), tmp_path)
    expected = contents(base).keys()
    (base / "original").mkdir()
    for name in ("pytorch_model.bin", "original/consolidated.pth", "original/params.json", ".env"):
        (base / name).write_text("old")
    with caplog.at_level("INFO", "shardwise"):
        begin(tmp_path, base)
    assert "leaves them out: original, pytorch_model.bin" in caplog.text
    assert contents(export()).keys() == expected


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_the_runs_template_replaces_all_of_the_bases(tmp_path, tiny, export, flags):
    base, template = copy_of(tiny(), tmp_path), tmp_path / "mine.jinja"
    models.edit_json(base / "tokenizer_config.json", chat_template="older")
    template.write_text("mine:{{ messages[0].content }}")
    begin(tmp_path, base, f"data.template={template}", "lora.rank=2")
    template.unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(export(*flags))
    for tools in (None, [{"type": "function"}]):
        assert tokenizer.apply_chat_template(USER, tools=tools, tokenize=False) == "mine:hi"


def test_it_has_the_runs_context_image_options_and_template_for_images(tmp_path, tiny, export):
    base, template = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "base"), tmp_path / "mine.jinja"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": models.VISION_TEMPLATE}))
    template.write_text(models.VISION_TEMPLATE + " ")
    options = {"min_pixels": 28 * 28, "max_pixels": 56 * 56}
    settings = [f"model.image_options.{key}={value}" for key, value in options.items()]
    begin(tmp_path, base, "model.context=40000", f"data.template={template}", *settings)
    out, image = export(), Image.new("RGB", (140, 140))
    assert transformers.AutoConfig.from_pretrained(out).text_config.max_position_embeddings == 40000
    exported, own = Vision(out, {}).processor, Vision(base, {}).processor
    assert exported.chat_template == template.read_text()
    as_trained = own.image_processor(image, **options)["image_grid_thw"].tolist()
    assert exported.image_processor(image)["image_grid_thw"].tolist() == as_trained
    assert own.image_processor(image)["image_grid_thw"].tolist() != as_trained


def test_what_a_folder_cannot_hold_of_the_prompts_is_said(tmp_path, tiny, export, caplog):
    begin(tmp_path, tiny(), "data.template=raw")
    export()
    assert "without the run's data.template=raw" in caplog.text


@pytest.mark.parametrize("architecture", models.available("gpt2", "olmo_hybrid", "sarvam_moe", "glm4_moe"))
def test_a_merge_has_the_form_of_its_base(tmp_path, tiny, export, architecture):
    base = copy_of(tiny(architecture), tmp_path)
    models.edit_weights(base / "model.safetensors", {"mtp.weight": torch.ones(2, 2)})
    adapted = begin(tmp_path, base, "lora.rank=2", update=0.02)
    out = export("--merge", "--budget=24KiB")
    assert (contents(out).keys(), models.tensors_in(out).keys()) == (
        contents(base).keys(),
        models.tensors_in(base).keys(),
    )
    torch.testing.assert_close(models.logits(pretrained(out)), models.logits(adapted), rtol=1e-3, atol=1e-3)


def as_the_first_release_left_it(run):
    shutil.rmtree(run / "model" / ".weights")
    recorded = json.loads((run / "origin.json").read_text())
    kept = {key: recorded[key] for key in ("format_version", "fingerprints", "config", "packages")}
    (run / "origin.json").write_text(json.dumps(kept))
    path = run / "checkpoints" / "step-1"
    saved = manifest.read(path)
    del saved.values["extra"]["provenance"]
    manifest.write(path / manifest.NAME, saved)


@pytest.mark.parametrize("checkpoint", ["in its run", "copied", "of the first release"])
def test_a_merge_into_a_changed_base_is_refused(tmp_path, tiny, export, caplog, checkpoint):
    base, source = copy_of(tiny(), tmp_path), tmp_path / "run"
    begin(tmp_path, base, "lora.rank=2", update=0.02)
    if checkpoint == "copied":
        source = shutil.copytree(source / "checkpoints" / "step-1", tmp_path / "copied")
    elif checkpoint == "of the first release":
        as_the_first_release_left_it(source)
    expected, spare = export("--merge", source=source), shutil.copytree(base, tmp_path / "spare")
    models.edit_weights(base / "model.safetensors", {"model.norm.weight": torch.ones(64)})
    with pytest.raises(InputError, match=r"changed since the run began: the model's model\.safetensors"):
        export("--merge", source=source)
    assert_same_folder(export("--merge", "--model", spare, source=source), expected)
    assert "warning" not in caplog.text.lower()
    export("--merge", "--model", shutil.copytree(base, tmp_path / "other"), source=source)
    assert "is not the model that the adapters were trained on" in caplog.text


def test_a_run_of_the_first_release_follows_its_base_while_that_is_there(tmp_path, tiny, export, caplog):
    base = copy_of(tiny("glm4_moe"), tmp_path)
    extra = add_prediction_layer(base)
    begin(tmp_path, base)
    as_the_first_release_left_it(tmp_path / "run")
    assert_same_folder(export(), base)
    names = models.tensors_in(base).keys() - extra.keys()
    shutil.rmtree(base)
    assert models.tensors_in(export()).keys() == names
    assert "are missing from the export" in caplog.text


def test_it_says_how_much_of_the_update_rounding_loses(tmp_path, tiny, export, caplog):
    base = copy_of(tiny(), tmp_path, "bfloat16")
    trained = begin(tmp_path, base, update=2e-4)
    exported = pretrained(export("--dtype=bfloat16"))
    before, after, rounded = (
        torch.nn.utils.parameters_to_vector(each.parameters()).float() for each in (pretrained(base), trained, exported)
    )
    undone = ((after != before) & (rounded == before)).sum() / (after != before).sum()
    error = (rounded - after).norm() / (after - before).norm()
    said = [float(each) / 100 for each in re.findall(r"([\d.]+)%", caplog.text)]
    assert said == pytest.approx([undone.item(), error.item()], abs=1e-3)
    assert undone > 0.2
    export()
    assert "rounding" not in caplog.text
    shutil.rmtree(base)
    export("--dtype=bfloat16")
    assert "may lose much of a small update" in caplog.text


def test_nothing_is_lost_if_the_run_computed_with_the_rounded_weights(tmp_path, tiny, export, caplog):
    begin(tmp_path, tiny(), update=2e-4, compute_dtype="bfloat16")
    export("--dtype=bfloat16")
    assert "rounding" not in caplog.text


def test_an_overflow_of_float16_is_named(tmp_path, tiny, export, caplog):
    base = copy_of(tiny(), tmp_path)
    models.edit_weights(base / "model.safetensors", {"model.norm.weight": torch.full((64,), 1e5)})
    begin(tmp_path, base)
    export("--dtype=float16")
    assert "model.norm.weight has values that are infinite in float16" in caplog.text


@pytest.mark.parametrize("architecture", ["granitemoe", "ernie4_5_moe"])
def test_a_checkpoint_with_no_run_takes_the_form_of_save_pretrained(tmp_path, tiny, export, architecture):
    model = models.build(architecture)
    save(tmp_path / "saved", model=model)
    out = export("--dtype=bfloat16", source=tmp_path / "saved")
    pretrained(tiny(architecture), dtype=torch.bfloat16).save_pretrained(tmp_path / "expected")
    torch.testing.assert_close(models.tensors_in(out), models.tensors_in(tmp_path / "expected"), rtol=0, atol=0)


def test_a_named_model_that_lacks_a_trained_tensor_does_not_cost_it(tmp_path, tiny, export):
    save(tmp_path / "saved", model=models.build(), state={"value_head.weight": torch.ones(3)})
    assert "value_head.weight" in models.tensors_in(export("--model", tiny(), source=tmp_path / "saved"))


def test_a_model_that_no_run_would_take_is_still_exported(tmp_path, export):
    sizes = {
        "vocab_size": 9,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    model = transformers.DebertaV2Model(transformers.DebertaV2Config(**sizes))
    model.save_pretrained(tmp_path / "base")
    save(tmp_path / "saved", model=model)
    exported = transformers.AutoModel.from_pretrained(export("--model", tmp_path / "base", source=tmp_path / "saved"))
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_urls_of_other_kinds_are_refused_by_name(tmp_path, monkeypatch, export):
    monkeypatch.chdir(tmp_path)
    state, url = {"w": torch.ones(1)}, "ftp://bucket/x"
    save("saved", state=state)
    for call in (
        lambda: save(url, state=state),
        lambda: restore(url, state=state),
        lambda: load(state, url),
        lambda: export(source=url),
        lambda: export("--model", url, source="saved"),
    ):
        with pytest.raises(InputError, match="bucket/x is a URL"):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
