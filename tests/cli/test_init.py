import importlib.metadata
import os
import shlex
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest

import shardwise
from shardwise.cli import init
from shardwise.cli.main import main
from tests.support.runs import SHARDWISE

ROOT = Path(__file__).parents[2]
TRAINED = [kind for kind, starter in init.KINDS.items() if starter.commands[0][0] == "shardwise train"]


@pytest.mark.parametrize("kind", TRAINED)
def test_each_kind_trains_by_the_commands_that_it_prints(kind, runs, tiny, capsys):
    (runs.root / "HuggingFaceTB").mkdir()
    for size in ("135M", "360M"):
        (runs.root / "HuggingFaceTB" / f"SmolLM2-{size}-Instruct").symlink_to(tiny(max_position_embeddings=2048))
    assert main(["init", kind, str(runs.root / "my project")]) == 0
    for command in capsys.readouterr().out.splitlines()[1:]:
        shorter = ["run.steps=1", "rollout.prompts=2", "rollout.n=2", "val.n=1", "val.at_start=false"]
        outcome = runs.main([*shlex.split(command)[1:], *shorter], partial(os.chdir, runs.root))
        assert outcome.code == 0, outcome.err
    validations = [line for run in runs.root.glob("runs/*") for line in runs.lines(run, "validation.jsonl")]
    assert [line["step"] for line in validations] == [1]


def test_with_no_kind_it_is_the_quick_start_and_nothing_is_replaced(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "config.yaml").read_text() == (ROOT / "examples" / "quickstart.yaml").read_text()
    assert not (tmp_path / "config.yaml").is_symlink()
    (tmp_path / "config.yaml").write_text("mine")
    assert [main(["init", "reward", str(tmp_path)]), main(["init", "tool", str(tmp_path / "new")])] == [2, 2]
    error = capsys.readouterr().err
    assert "already has config.yaml" in error and "did you mean tools?" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "sums"]
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_wheel_has_every_starter_and_template(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    wheel = zipfile.ZipFile(tmp_path / f"shardwise-{shardwise.__version__}-py3-none-any.whl")
    files = [path for path in (ROOT / "src").glob("shardwise/**/*.*") if "__pycache__" not in path.parts]
    assert [path for path in files if wheel.read(str(path.relative_to(ROOT / "src"))) != path.read_bytes()] == []


def test_the_version():
    printed = subprocess.run([SHARDWISE, "--version"], capture_output=True, text=True, check=True).stdout
    assert printed == f"shardwise {importlib.metadata.version('shardwise')}\n"
