"""`python -m tests.test_docs` writes the references of the config and the API again."""

import contextlib
import os
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

from shardwise.config import parsing, schema
from tests.support import api_reference
from tests.support.processes import Process
from tests.support.runs import fork_workers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def config_reference():
    rows = [
        f"| `{key.name}` | {key.expects} | `{key.shown_default}` | {key.description} |"
        for key in schema.keys().values()
    ]
    return "\n".join(["# Config reference", "", "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows, ""])


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == config_reference()


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == api_reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text, keys = page.read_text(), list(schema.keys())
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = re.findall(rf"`((?:{sections})\.(?!md|py|json|csv|safetensors)[a-z_.]+)[`=]", text)
    assert [name for name in named if name not in keys] == []


@pytest.fixture
def clone(tmp_path, tiny):
    """A working folder with the examples, in which their models are tiny ones."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct").symlink_to(tiny())
    (tmp_path / "HuggingFaceTB" / "SmolLM2-360M-Instruct").symlink_to(tiny("qwen3"))
    return tmp_path


def test_the_manuals_commands_run(runs, clone):
    """Those that need vLLM, Ray, a bucket, GPUs or the reader's files are only parsed, and have their own tests."""
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("shardwise ")]
    assert {command for command, *_ in commands} == {
        "train",
        "plan",
        "check",
        "export",
        "eval",
        "verl",
        "init",
        "report",
    }
    for command in commands:
        if re.search(r"engine=vllm|backend=ray|megatron|ranks=16|s3://|data\.train=\w+\.jsonl", " ".join(command)):
            if command[0] == "train":
                with contextlib.chdir(clone):
                    parsing.build(parsing.read_arguments(command[1:]))
            continue
        shorter = ["run.steps=2", "rollout.max_new_tokens=8", "algorithm.filter_rounds=2"] * (command[0] == "train")
        outcome = runs.main([*command, *shorter], partial(os.chdir, clone))
        assert outcome.code == 0, (command, outcome.err)
    assert len([*clone.glob("*/config.json"), *clone.glob("*/adapter_config.json")]) == 4


def run_script(folder, script):
    os.chdir(folder)
    sys.argv = [script]
    os.environ["PIDS"] = str(folder)
    fork_workers()
    return runpy.run_path(script).get("summary")


def test_the_python_example_runs(clone):
    with Process() as script:
        assert script.call(run_script, clone, "examples/from_python.py")["steps"] == 4
    assert "reward/parts/short" in (clone / "runs" / "from-python" / "metrics.jsonl").read_text()


def test_the_own_loop_runs_and_saves(clone):
    with Process() as script:
        script.call(run_script, clone, "examples/own_loop.py")
    assert (clone / "runs" / "own-loop" / "checkpoints" / "step-12").is_dir()


if __name__ == "__main__":
    (ROOT / "docs" / "config.md").write_text(config_reference())
    (ROOT / "docs" / "api.md").write_text(api_reference.page())
