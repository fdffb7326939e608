import subprocess
import sys
from pathlib import Path

import pytest

from shardwise import InputError
from shardwise.base.plugins import passed_from_python
from shardwise.config.parsing import build, parse, read_arguments
from shardwise.rl.workers.placement import place
from shardwise.run.api import configured

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICKSTART = str(EXAMPLES / "quickstart.yaml")


@pytest.mark.parametrize(
    "path", [*sorted(EXAMPLES.glob("*.yaml")), EXAMPLES / "mixture" / "mix.yaml"], ids=lambda path: path.name
)
def test_every_shipped_config_parses_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = build(read_arguments([str(path)]))
    assert all(file.startswith("hf:") or Path(file).is_file() for file in config.data.train)
    assert Path(config.run.dir).is_relative_to(tmp_path)


def test_values_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "p.jsonl").touch()
    (tmp_path / "c.yaml").write_bytes(
        "model: {path: org/name, dtype: BFloat16}\r\ndata:\r\n  train: ~/p.jsonl\r\n  system: no\r\n"
        "  template_options: {enable_thinking: false}\r\n"
        "optim.lr: 1e-6\r\nrun: {dir: 007, steps: 1e3}\r\nval:\r\n".encode("utf-16")
    )
    config = parse(
        [
            str(tmp_path / "c.yaml"),
            "rollout.stop=[END, '\\n']",
            "sync.budget=2GB",
            "data.template_options.x=3",
            "optim.max_grad_norm=null",
        ]
    )
    assert (config.optim.lr, config.run.steps, Path(config.run.dir).name) == (1e-6, 1000, "007")
    assert (config.data.train, config.data.system, config.model.dtype) == (
        [str(tmp_path / "p.jsonl")],
        "no",
        "bfloat16",
    )
    assert config.data.template_options == {"enable_thinking": False, "x": 3}
    assert (config.rollout.stop, config.optim.max_grad_norm) == (["END", "\\n"], None)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.rank=2", "unknown key trainer.rank; did you mean trainer.ranks?"),
        ("lr=1", "did you mean optim.lr?"),
        ("optim.lr=fast", "optim.lr must be a number from 0, not 'fast'"),
        ("optim.lr=nan", "optim.lr must be"),
        ("run.steps=2.5", "run.steps must be a whole number from 1"),
        ("trainer.ranks=0", "trainer.ranks must be"),
        ("rollout.temperature=0", "a number above 0"),
        ("sync.mode=live", "direct or staged"),
        ("sync.budget=lots", "a size, such as 256MiB"),
        ("optim=3", "optim is a mapping"),
        ("data.train=absent.jsonl", "data.train: there is no file absent.jsonl"),
        ("model.path=/absent/model", "model.path: there is no folder"),
        ("reward=last_numbr", "did you mean last_number?"),
        ("reward=absent.py:f", "reward: there is no file absent.py"),
        ("algorithm.mini_batches=9", "cannot be more than rollout.prompts"),
        ("trainer.tp=2", "trainer.ranks must be a multiple of trainer.tp"),
        ("generator.tp=2", "need generator.engine=vllm"),
        ("algorithm.loss=gsop", "did you mean gspo?"),
        ("run.trackers=mlflow", "a list of tensorboard and wandb"),
        ("steps", "not of the form key=value"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(InputError) as refusal:
        parse([QUICKSTART, argument])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run:\n  steps: 1\n  stepz: 2\n", "line 3: unknown key run.stepz; did you mean run.steps?"),
        ("run:\n  steps: 1\nrun.steps: 2\n", "line 3: run.steps is set twice"),
        ("run:\n\tsteps: 1\n", "line 2: not valid YAML"),
        ("- 1\n", "a config is a mapping"),
        ("", "model.path, data.train must be set"),
        ("a: &a [*a]\n", "once its aliases are written out"),
        ("data: {template_options: {a: !!python/name:os.getcwd ''}}", "must be a mapping"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError) as refusal:
        parse([str(tmp_path / "c.yaml")])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["agent.tools=a.py:f", "agent.rollout=a.py:g"], "agent.tools and agent.rollout exclude each other"),
        (["agent.environment=Game"], "agent.environment: 'Game' is not of the form file.py:Class"),
        ([f"agent.tools={__file__}:f,gone.py:f"], "agent.tools: there is no file gone.py"),
        (["agent.rollout=<f>"], "agent.rollout: <f> was passed from Python; pass it again"),
        (["agent.kwargs.level=2"], "agent.kwargs needs"),
        (["data.train=[]"], "data.train must be set"),
        (["sync.url=file:///tmp/x", "sync.relay=true"], "sync.url makes no connection"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        parse(["model.path=org/name", f"data.train={__file__}", *arguments])


def test_objects_are_named_in_the_config_for_as_long_as_it_is_used():
    given = {"model.path": "org/name", "agent": {"tools": [len, f"{__file__}:f"]}, "reward": len}
    with configured(given, needs_data=False) as config:
        assert (config.agent.tools, config.reward) == (["<len>", f"{__file__}:f"], "<len 2>")
        with configured(given, tools=[abs, min], reward=max, needs_data=False) as other:
            assert [passed_from_python[name] for name in (*other.agent.tools, other.reward)] == [abs, min, max]
        assert list(passed_from_python) == ["<len>", "<len 2>"]
    assert not passed_from_python
    with pytest.raises(InputError, match="environment= takes a class"), configured(given, environment="game.py:Game"):
        pass


def test_a_typo_is_answered_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardwise", "train", QUICKSTART, "optim.lrr=1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert " torch" not in result.stderr
    assert " transformers" not in result.stderr


def test_lists_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [str(tmp_path / name) for name in ("a.csv", "b.csv")]
    for file in files:
        Path(file).touch()
    for text in ("a.csv,b.csv", "[a.csv, b.csv]", "['a.csv','b.csv']", "*.csv"):
        assert parse([QUICKSTART, f"data.train={text}"]).data.train == files
    assert parse([QUICKSTART, "optim.betas=0.9,0.95"]).optim.betas == (0.9, 0.95)


def seats(*arguments):
    placement = place(*arguments)
    return list(map(tuple, placement.trainer)), list(map(tuple, placement.generator)), placement.colocated


def test_accelerators_are_shared_only_when_asked_or_too_few():
    first_two = [(0, [0]), (0, [1])]
    assert seats(2, 2, 1, 1, 4, None) == (first_two, [(0, [2]), (0, [3])], False)
    assert seats(2, 2, 1, 1, 4, True) == seats(2, 2, 1, 1, 2, None) == (first_two, first_two, True)
    with pytest.raises(InputError, match="need 4 accelerators, but there are 2"):
        place(2, 2, 1, 1, 2, False)


def test_a_replica_never_spans_hosts():
    assert seats(3, 2, 2, 2, 4, False)[1] == [(1, [0, 1]), (1, [2, 3])]
    assert seats(1, 1, 1, 2, 0, None) == ([(0, [0])], [(1, [0])], False)
