"""Whole runs whose checkpoints and models lie in a bucket."""

import shutil

import peft
import torch
import transformers

from shardwise.cli.main import main
from shardwise.weights.checkpoint.places import Url, download, upload
from shardwise.weights.store import Store


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_a_run_lives_in_a_bucket_from_its_model_to_its_export(runs, bucket, tmp_path):
    model, home = f"{bucket.url}/model", f"{bucket.url}/run"
    for path in runs.model.iterdir():
        upload(path, Url.open(model) / path.name)

    def train(name, *settings):
        outcome = runs.attempt(name, *settings, prepare=bucket.prepare(tmp_path))
        assert outcome.code == 0, outcome.err
        return outcome

    runs.train("on-disk")
    settings = (f"model.path={model}", f"checkpoint.url={home}", "checkpoint.every=1", "checkpoint.keep=2")
    train("lost", *settings, "run.steps=2", "checkpoint.background=true")
    assert not (tmp_path / "lost/checkpoints").exists()
    shutil.rmtree(tmp_path / "lost")
    Store(model).delete_folder("")
    (newest,) = Url.open(f"{home}/checkpoints/step-2").glob("rank-*")
    newest.store.write(newest.key, newest.read_bytes()[:-1] + b"?")

    outcome = train("resumed", *settings)
    assert f"resuming from {home}/checkpoints/step-1" in outcome.err
    assert runs.results("resumed") == runs.results("on-disk")
    assert Store(home).children("checkpoints").folders == ["damaged-step-2", "step-2", "step-3"]

    assert main(["export", str(tmp_path / "on-disk"), str(tmp_path / "expected")]) == 0
    assert main(["export", str(tmp_path / "resumed"), str(tmp_path / "of-the-folder")]) == 0
    assert main(["export", home, f"{bucket.url}/exported"]) == 0
    assert main(["export", home, f"{bucket.url}/exported"]) == 2
    download(Url.open(f"{bucket.url}/exported"), Store(bucket.url).objects("exported"), tmp_path / "of-the-url")
    train("next", f"model.path={home}", "run.steps=1")
    for name in ("of-the-folder", "of-the-url", "next/base-model"):
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "expected"), rtol=0, atol=0)
        visible = [{path.name for path in (tmp_path / each).glob("[!.]*")} for each in (name, "expected")]
        assert visible[0] == visible[1]


def test_adapters_in_a_bucket_are_merged_into_a_base_that_lies_there(runs, bucket, tmp_path):
    for path in runs.model.iterdir():
        upload(path, Url.open(bucket.url) / "model" / path.name)
    settings = (f"model.path={bucket.url}/model", f"checkpoint.url={bucket.url}/run", "lora.rank=2", "run.steps=1")
    outcome = runs.attempt("run", *settings, prepare=bucket.prepare(tmp_path))
    assert outcome.code == 0, outcome.err
    shutil.rmtree(tmp_path / "run")
    assert main(["export", f"{bucket.url}/run", str(tmp_path / "adapter"), "--model", f"{bucket.url}/model"]) == 0
    assert main(["export", f"{bucket.url}/run/checkpoints/step-1", str(tmp_path / "merged"), "--merge"]) == 0
    base = transformers.AutoModelForCausalLM.from_pretrained(runs.model)
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(weights(tmp_path / "merged"), expected.state_dict())
