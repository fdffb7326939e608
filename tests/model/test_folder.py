"""What is in a model's folder is used as `from_pretrained` uses it, or refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardwise import InputError, load, restore, save
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.files import read_facts
from shardwise.rl.model.vision import Vision
from shardwise.run.driver import dry_run
from tests.support import models
from tests.support.begun import begin, inputs_for

pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def run_dry(folder, *settings):
    inputs = inputs_for(folder.parent, folder, "run.dry=true", *settings)
    return list(dry_run(inputs.config, inputs))


@pytest.mark.parametrize("architecture", models.available())
def test_in_bf16_every_tensor_has_the_dtype_and_value_that_transformers_gives_it(tiny, architecture):
    model = on_meta(tiny(architecture), torch.bfloat16)
    load(model, tiny(architecture))
    expected = pretrained(tiny(architecture), dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


def test_a_head_that_differs_in_one_element_is_not_tied(folder):
    head = models.tensors_in(folder)["model.embed_tokens.weight"]
    models.edit_weights(folder / "model.safetensors", {"lm_head.weight": head})
    tied = on_meta(folder, torch.float32)
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    head[-1, -1] += 1
    models.edit_weights(folder / "model.safetensors", {"lm_head.weight": head})
    untied = on_meta(folder, torch.float32)
    assert untied.lm_head.weight is not untied.model.embed_tokens.weight
    load(model := models.on_meta(folder), folder, budget="4KiB")
    torch.testing.assert_close(model.state_dict(), pretrained(folder).state_dict(), rtol=0, atol=0)


def test_a_tie_that_is_too_late_to_undo_is_refused(tmp_path):
    models.save_with_own_head(tmp_path)
    with pytest.raises(InputError, match=r"different values for lm_head\.weight and model\.embed_tokens\.weight"):
        load(models.build(), tmp_path)


def test_a_weight_stored_only_as_the_head_fills_an_emptied_model(folder):
    embedding = models.tensors_in(folder)["model.embed_tokens.weight"]
    models.edit_weights(folder / "model.safetensors", {"lm_head.weight": embedding, "model.embed_tokens.weight": None})
    load(model := models.on_meta(folder).to_empty(device="cpu"), folder)
    assert torch.equal(models.logits(model), models.logits(pretrained(folder)))


def other_weights(folder):
    return {name: 2 * each for name, each in load_file(folder / "model.safetensors").items()}


def write_index(folder, homes, name="model.safetensors.index.json"):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def a_named_file_beside_the_usual_one(folder):
    save_file(other_weights(folder), folder / "other.safetensors")
    models.edit_json(folder / "config.json", transformers_weights="other.safetensors")


def a_named_index(folder):
    save_file(tensors := other_weights(folder), folder / "other.safetensors")
    write_index(folder, dict.fromkeys(tensors, "other.safetensors"), "other.safetensors.index.json")
    models.edit_json(folder / "config.json", transformers_weights="other.safetensors.index.json")


def a_stale_index_beside_the_single_file(folder):
    save_file(tensors := other_weights(folder), folder / "model-00001-of-00001.safetensors")
    write_index(folder, dict.fromkeys(tensors, "model-00001-of-00001.safetensors"))


def a_tensor_in_two_files(folder, home="b.safetensors"):
    save_file({"model.norm.weight": torch.ones(64), "unused": torch.ones(1)}, folder / "b.safetensors")
    homes = dict.fromkeys(load_file(folder / "model.safetensors"), "a.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    write_index(folder, homes | {"model.norm.weight": home, "unused": "b.safetensors"})


@pytest.mark.parametrize(
    "change",
    [a_named_file_beside_the_usual_one, a_named_index, a_stale_index_beside_the_single_file, a_tensor_in_two_files],
)
def test_of_several_weight_files_those_are_read_that_transformers_reads(folder, change):
    change(folder)
    load(model := on_meta(folder, torch.float32), folder)
    assert torch.equal(models.logits(model), models.logits(pretrained(folder)))


def only_a_pickle_and_a_stray_file(folder):
    (folder / "model.safetensors").rename(folder / "older.safetensors")
    (folder / "pytorch_model.bin").touch()


def only_an_adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")


def config_with(**changes):
    return lambda folder: models.edit_json(folder / "config.json", **changes)


def file_called(name):
    return lambda folder: (folder / name).write_text("{}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (file_called("adapter_config.json"), "has an adapter_config.json"),
        (only_an_adapter, "holds only an adapter"),
        (file_called("shard-00001-model-00001-of-00001.safetensors"), "one rank's part"),
        (file_called(".metadata"), "holds a training checkpoint"),
        (only_a_pickle_and_a_stray_file, "pytorch_model.bin is a pickle"),
        (lambda folder: a_tensor_in_two_files(folder, "a.safetensors"), "model.norm.weight is in both"),
        (config_with(transformers_weights="../model.safetensors"), "outside its folder"),
        (config_with(transformers_weights="adapter_model.bin"), "not in the safetensors format"),
        (config_with(quantization_config={"quant_method": "gptq"}), "is quantised with gptq"),
        (config_with(tie_word_embeddings=False), "(?s)do not fit its config.*lm_head.weight"),
        (config_with(intermediate_size=90), r"(?s)do not fit its config.*shape \(88, 64\)"),
        (config_with(model_type="own", auto_map={"AutoConfig": "own.Config"}), "never runs a model's own code"),
    ],
)
def test_a_dry_run_refuses_by_name(folder, change, message):
    change(folder)
    with pytest.raises(InputError, match=message):
        run_dry(folder)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("lora.rank=2 lora.targets=query", "no linear layer"), ("trainer.ranks=7 trainer.tp=7", "7 ways")],
)
def test_a_dry_run_finds_what_does_not_suit_the_model(folder, setting, message):
    with pytest.raises(InputError, match=message):
        run_dry(folder, *setting.split())


def test_a_dry_run_finds_that_its_folder_cannot_be_resumed(folder):
    begin(folder.parent, folder)
    assert run_dry(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("new")
    with pytest.raises(InputError, match=r"cannot be resumed.*additional_chat_templates/tool_use\.jinja"):
        run_dry(folder)


def test_a_quantised_language_model_inside_a_vision_model_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    models.edit_json(folder / "config.json", text_config={**text, "quantization_config": {"quant_method": "awq"}})
    with pytest.raises(InputError, match="is quantised"):
        read_facts(folder)


def test_with_no_generation_config_a_response_ends_where_generate_ends_it(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    models.edit_json(folder / "config.json", eos_token_id=[1, 2])
    expected = transformers.AutoModelForImageTextToText.from_pretrained(folder).generation_config.eos_token_id
    assert list(read_facts(folder).eos_ids) == expected == [1, 2]


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        (
            lambda folder: models.edit_weights(folder / "model.safetensors", {"score.weight": torch.ones(1)}),
            "score.weight",
        ),
        (config_with(auto_map={"AutoModelForCausalLM": "own.Model"}), "config.json names code of its own"),
        (
            lambda folder: models.edit_json(folder / "generation_config.json", repetition_penalty=1.1),
            "repetition_penalty",
        ),
        (a_stale_index_beside_the_single_file, "model-00001-of-00001.safetensors, model.safetensors.index.json"),
    ],
)
def test_what_is_not_used_is_named(folder, caplog, change, notice):
    caplog.set_level("INFO", "shardwise")
    run_dry(folder)
    assert caplog.text == ""
    change(folder)
    run_dry(folder)
    assert notice in caplog.text


def test_images_are_refused_for_a_model_that_attends_both_ways_within_them(tmp_path):
    transformers.PaliGemmaConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="attends both ways"):
        Vision(tmp_path, {}).expand("<image>", [b"an image"])


def test_a_checkpoint_that_tied_the_head_goes_on_in_a_model_that_does_not(tmp_path):
    tied, untied = models.build(), models.build(tie_word_embeddings=False)
    before, after = torch.optim.AdamW(tied.parameters()), torch.optim.AdamW(untied.parameters())
    tied(torch.arange(9)[None]).logits.square().sum().backward()
    before.step()
    save(tmp_path, model=tied, optimizer=before)
    restore(tmp_path, model=untied, optimizer=after)
    assert torch.equal(models.logits(untied), models.logits(tied))
    for parameter in (untied.lm_head.weight, untied.model.embed_tokens.weight):
        torch.testing.assert_close(after.state[parameter], before.state[tied.lm_head.weight], rtol=0, atol=0)
