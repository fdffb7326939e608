"""The manual's examples run on tiny models, on a host that has no route out."""

import contextlib
import json
import os
import re
import runpy
import shlex
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import shardwise
from shardwise.config import parsing
from tests.support.manual import ROOT, blocks
from tests.support.processes import Process
from tests.support.runs import fork_workers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = {"train", "plan", "check", "export", "eval", "verl", "init", "report"}
# vLLM, Ray, buckets, Megatron, MCP and GPUs have tests of their own, and verifiers is not installed.
NEEDS_MORE = re.compile(r"engine=vllm|backend=ray|megatron|ranks=16|s3://|examples/recipes|^CUDA")
SHORTER = ["run.steps=2", "rollout.max_new_tokens=8", "algorithm.filter_rounds=2"]

PYTHON = blocks("python")
SCRIPTS = {"python-1": "runs/*/checkpoints/step-*", "session-1": "runs/reinforce/checkpoints/step-3"}
PLUG_INS = {
    "agents-1": "agent.tools=block.py:add",
    "agents-2": "agent.environment=block.py:Guess",
    "agents-3": "agent.rollout=block.py:rollout",
    "agents-4": "reward=block.py:reward",
    "algorithms-1": "algorithm.advantage=block.py:advantage algorithm.loss=block.py:loss",
    "gateway-1": "agent.rollout=block.py:rollout",
    "gateway-2": "agent.rollout=block.py:rollout",
    "rewards-1": "reward=block.py:brevity",
    "start-1": "reward=block.py:score",
}
IN_A_SESSION = ["session-2", "sampling-1", "ppo-1"]
IN_A_TRAINER = ["checkpoints-1", "checkpoints-2", "sync-2"]


@pytest.fixture
def host(hosts):
    before = hosts[0].packets_with_no_route()
    yield hosts[0]
    assert hosts[0].packets_with_no_route() == before


@pytest.fixture
def clone(tmp_path, tiny):
    """A working folder with the examples, in which their models are tiny ones, and with the reader's own files."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / MODEL).symlink_to(tiny(max_position_embeddings=2048))
    (tmp_path / MODEL.replace("135M", "360M")).symlink_to(tiny("qwen3"))
    (tmp_path / "chats.jsonl").write_text(blocks("json")["sft-2"])
    (tmp_path / "held-out.jsonl").write_text(blocks("json")["sft-1"])
    return tmp_path


def test_the_commands_run(runs, clone, host):
    lines = [line for block in blocks("sh").values() for line in block.replace("\\\n", "").splitlines()]
    found = [match for line in lines if (match := re.fullmatch(r"(?:\w+=\S+ )*shardwise (.*)", line))]
    commands = [(match[0], shlex.split(match[1], comments=True)) for match in found]
    assert {command[0] for _, command in commands} == COMMANDS
    for line, command in commands:
        if not NEEDS_MORE.search(line):
            outcome = runs.main(command + SHORTER * (command[0] == "train"), partial(os.chdir, clone), host)
            assert outcome.code == 0, (line, outcome.err)
        elif command[0] == "train":
            with contextlib.chdir(clone):
                parsing.build(parsing.read_arguments(command[1:]))
    assert len([*clone.glob("*/config.json"), *clone.glob("*/adapter_config.json")]) == 4


@pytest.mark.parametrize("name", blocks("yaml"))
def test_the_configs_are_valid(name, tmp_path):
    (tmp_path / "config.yaml").write_text(blocks("yaml")[name])
    data = [] if blocks("yaml")[name].startswith("sources") else ["data.train=rows.jsonl"]
    assert parsing.build(parsing.read_arguments([str(tmp_path / "config.yaml"), f"model.path={MODEL}", *data]))


def test_only_python_that_talks_to_other_hosts_is_left_at_parsing():
    for name in PYTHON.keys() - {*SCRIPTS, *PLUG_INS, *IN_A_SESSION, *IN_A_TRAINER}:
        compile(PYTHON[name], name, "exec")
        assert re.search(r"Publisher\(|subscriber\.", PYTHON[name]), name


@pytest.mark.parametrize("name", PLUG_INS)
def test_a_run_takes_the_functions(name, runs, clone, host):
    (clone / "block.py").write_text(PYTHON[name])
    runs.data.write_text(json.dumps({"prompt": "1+1=?", "answer": "2", "secret": 2}))
    settings = [f"model.path={MODEL}", "run.steps=1", "rollout.prompts=1", "agent.max_turns=2", *PLUG_INS[name].split()]
    outcome = runs.main(runs.arguments("run", *settings), partial(os.chdir, clone), host)
    assert outcome.code == 0, outcome.err
    assert runs.steps_saved("run") == [1]


def enter(folder):
    os.chdir(folder)
    os.environ["PIDS"] = str(folder)
    fork_workers()


def run_script(folder, script, *arguments):
    enter(folder)
    sys.argv = [script, *arguments]
    return runpy.run_path(script, run_name="__main__").get("summary")


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_scripts_run_and_save(name, clone, host):
    (clone / "block.py").write_text(PYTHON[name])
    with Process(host) as script:
        script.call(run_script, clone, "block.py")
    assert list(clone.glob(SCRIPTS[name]))


def run_in_a_session(folder):
    enter(folder)
    config = {"model.path": MODEL, "run.dir": "run", "rollout.max_new_tokens": 4, "rollout.top_k": 5}
    with shardwise.Session(config | {"reward": "none"}) as session:
        [[trajectory]] = session.rollout(["1+1=?"], n=1).result()
        [datum] = trajectory.data(advantage=1.0)
        names = {"shardwise": shardwise, "session": session, "trajectory": trajectory, "tokens_in_all": 4}
        names |= {"tokens": datum.tokens, "my_returns": lambda _, values: np.ones_like(values)}
        for prefix in ("", "my_"):
            names |= {f"{prefix}weights": datum.weights, f"{prefix}advantages": datum.advantages}
        for name in IN_A_SESSION:
            exec(PYTHON[name], names)
        return session.forward(names["data"], model="critic")[0]


def test_the_fragments_for_a_session_run(clone, host):
    with Process(host) as script:
        values = script.call(run_in_a_session, clone)
    assert values[-1] > 0  # they start at 0


def run_in_a_trainer(folder):
    os.chdir(folder)
    (folder / "folder/of").mkdir(parents=True)
    (folder / "folder/of/safetensors").symlink_to(folder / MODEL)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    names = {"shardwise": shardwise, "torch": torch, "fully_shard": fully_shard, "qkv": torch.ones(384, 512), "rank": 1}
    names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    names |= {"config": transformers.AutoConfig.from_pretrained(MODEL)}
    loading, *others = IN_A_TRAINER
    exec(PYTHON[loading], names)
    names["optimizer"] = torch.optim.AdamW(names["model"].parameters())
    names["scheduler"] = torch.optim.lr_scheduler.LinearLR(names["optimizer"])
    for name in others:
        exec(PYTHON[name], names)
    return names["extra"], list(names["state"])


def test_the_fragments_for_a_trainer_run(clone, host):
    with Process(host) as script:
        assert script.call(run_in_a_trainer, clone) == ({"position": 4096}, ["q_proj.weight", "k_proj.weight"])


def test_the_python_example_runs(clone, host):
    with Process(host) as script:
        assert script.call(run_script, clone, "examples/from_python.py")["steps"] == 4
    assert "reward/parts/short" in (clone / "runs" / "from-python" / "metrics.jsonl").read_text()


def test_the_own_loop_runs_and_saves(clone, host):
    with Process(host) as script:
        script.call(run_script, clone, "examples/own_loop.py")
    assert (clone / "runs" / "own-loop" / "checkpoints" / "step-12").is_dir()


def test_the_gsm8k_recipe_joins_calculations_and_trains(clone, host):
    solutions = {
        "Half of 48 is <<48/2=24>>24, so <<48+24=72>>72.\n#### 72": " 48+(48/2)",
        "<<2*5=10>>10, and <<100*10=1000>>1,000.\n#### 1,000": " 100*(2*5)",
        "<<1+1=2>>2\n#### 2": None,
    }
    for name in ("train.jsonl", "test.jsonl"):
        (clone / name).write_text("".join(json.dumps({"question": "?", "answer": each}) + "\n" for each in solutions))
    recipe = runpy.run_path(str(ROOT / "examples" / "gsm8k_on_a_cpu.py"))
    rows = recipe["read_problems"](clone / "train.jsonl")
    assert [row["answer"] for row in rows] == list(filter(None, solutions.values()))
    replies = [" 48+48/2", "72 apples", "71", "1/0", "9**9**9", "(1)(2)", "exit()", ""]
    assert [recipe["reward"](reply, rows[0])["score"] for reply in replies] == [1, 0, 0, 0, 0, 0, 0, 0]
    with Process(host) as script:
        script.call(run_script, clone, "examples/gsm8k_on_a_cpu.py", ".", "--steps=1")
    assert len(list(clone.glob("runs/gsm8k-grpo/samples/val-*.jsonl"))) == 2
