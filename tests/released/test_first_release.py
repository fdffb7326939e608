"""What the first release computed, stored and sent. Commit ddef579 made every other file in this folder.

Processors round differently, so metrics may differ in their last digits. On the kind that made them (x86 with AVX2),
`SHARDWISE_TEST_BITS=1` asks for equal bits.
"""

import importlib
import json
import os
import pkgutil
import shutil
from pathlib import Path

import pytest

from shardwise.base.wire import Message
from shardwise.weights import sync, transport

HERE = Path(__file__).parent
METRICS = json.loads((HERE / "metrics.json").read_text())


@pytest.fixture
def project(runs):
    return shutil.copytree(HERE / "project", runs.root, dirs_exist_ok=True)


def train(runs, name, *settings):
    outcome = runs.main(["train", runs.root / "config.yaml", f"run.dir={runs.root / name}", *settings])
    assert outcome.code == 0, outcome.err
    return outcome


def assert_as_released(lines, released):
    assert len(lines) == len(released)
    for line, expected in zip(lines, released, strict=True):
        found = {key: line[key] for key in expected}
        assert found == (expected if os.environ.get("SHARDWISE_TEST_BITS") else pytest.approx(expected, 1e-4, 1e-5))


@pytest.mark.parametrize("settings", METRICS)
def test_a_seeded_run_has_the_released_metrics(runs, project, settings):
    train(runs, "new", *settings.split())
    released = METRICS[settings]
    if "replicas" in settings:  # they now share the prompts by tokens, and other batches round differently
        released = [{key: value for key, value in line.items() if key != "logprob_gap"} for line in released]
    assert_as_released(runs.lines("new"), released)


def test_a_released_run_folder_resumes_and_exports(runs, project):
    before = json.loads((project / "run" / "origin.json").read_text())
    assert "resuming from" in train(runs, "run").err
    assert_as_released(runs.lines("run"), METRICS[""])
    after = json.loads((project / "run" / "origin.json").read_text())
    assert before.keys() <= after.keys() and before["config"].keys() <= after["config"].keys()
    assert after["fingerprints"] == before["fingerprints"]
    assert runs.main(["export", project / "run", project / "exported"]).code == 0


def test_messages_keep_their_tags_and_only_gain_fields():
    for package in (sync, transport):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    fields = {kind.__struct_config__.tag: kind.__struct_fields__ for kind in Message.__subclasses__()}
    for tag, released in json.loads((HERE / "wire.json").read_text()).items():
        assert list(fields[tag][: len(released.split())]) == released.split(), tag
