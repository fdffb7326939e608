"""Whole training runs on a tiny model.

`Runs.start` forks the driver and its workers from a process that has imported torch, which saves ten
seconds a run. `Runs.command` is the installed command, as a user runs it.
"""

import json
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from shardwise.cli.main import main
from shardwise.rl.agents import pool
from shardwise.rl.rewards import scorer
from shardwise.rl.workers.local import ForkedProcess, LocalProcess
from shardwise.run import launching
from shardwise.weights.checkpoint import manifest, verify
from shardwise.weights.checkpoint.load import load
from tests.support.processes import Process

SHARDWISE = str(Path(sys.executable).with_name("shardwise"))
REWARDS = Path(__file__).with_name("rewards.py")
PROMPTS = ["1+1=?", "what is 2+3?", "a", "say hello.", "7 7 7", "longer prompt with many more tokens", "b?"]


class _Forked(ForkedProcess):
    def __init__(self, spec):
        if spec.python:
            LocalProcess.__init__(self, spec)
            self.__class__ = LocalProcess
        else:
            super().__init__(spec)
        Path(os.environ["PIDS"], f".{spec.name}").write_text(str(self.pid))
        Path(os.environ["PIDS"], f".{spec.name}").replace(Path(os.environ["PIDS"], spec.name))

    def _serve(self, *arguments):
        torch.set_num_threads(1)  # torch makes its pool again after a fork, and two threads could race to do it
        super()._serve(*arguments)


def fork_workers():
    multiprocessing.current_process().daemon = False
    launching.LocalProcess = scorer.LocalProcess = pool.LocalProcess = _Forked


def _main(arguments, scratch, prepare):
    os.environ["PIDS"] = str(scratch)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(scratch / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    fork_workers()
    if prepare:
        prepare()
    code = main(arguments)
    return Outcome(code, (scratch / "out").read_text(), (scratch / "err").read_text())


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


class Runs:
    def __init__(self, root, model):
        self.root, self.model, self.data = root, model, root / "prompts.jsonl"
        self.data.write_text("".join(json.dumps({"prompt": each, "answer": "7"}) + "\n" for each in PROMPTS))

    def arguments(self, name, *settings):
        base = (
            f"model.path={self.model} data.train={self.data} reward={REWARDS}:vowels run.dir={self.root / name} "
            "run.steps=3 rollout.prompts=3 rollout.n=3 rollout.max_new_tokens=9 rollout.temperature=0.8 "
            "optim.lr=3e-3 optim.warmup_steps=2 optim.weight_decay=0.1 trainer.micro_batch_tokens=100"
        )
        return ["train", *base.split(), *settings]

    def command(self, name, *settings):
        return [SHARDWISE, *self.arguments(name, *settings)]

    def start(self, arguments, prepare=None, host=None):
        (self.root / "scratch").mkdir(exist_ok=True)
        return Process(host).start(_main, list(map(str, arguments)), self.root / "scratch", prepare)

    def main(self, arguments, prepare=None, host=None):
        with self.start(arguments, prepare, host) as process:
            return process.result()

    def attempt(self, name, *settings, prepare=None):
        return self.main(self.arguments(name, *settings), prepare)

    def train(self, name, *settings):
        outcome = self.attempt(name, *settings)
        assert outcome.code == 0, outcome.err
        return outcome

    def pid_of(self, worker):
        return int((self.root / "scratch" / worker).read_text())

    def lines(self, name, file="metrics.jsonl"):
        path = self.root / name / file
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def results(self, name):
        """The metrics that must repeat: all but times, memory, and how much the layout lets samples share."""
        varying = ("time/", "memory/", "tokens/computed")
        return [{k: v for k, v in line.items() if not k.startswith(varying)} for line in self.lines(name)]

    def steps_saved(self, name):
        return sorted(int(path.name[5:]) for path in (self.root / name / "checkpoints").glob("step-*"))

    def tensors(self, name):
        """Weights and optimizer state of the newest checkpoint."""
        folder = self.root / name / "checkpoints" / f"step-{self.steps_saved(name)[-1]}"
        pieces = [piece for file in verify.open_files(folder, manifest.read(folder)) for piece in file.pieces]
        state = {piece.name: torch.zeros(piece.shape) for piece in pieces if not piece.name.startswith("rng/")}
        load(state, folder)
        return state


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]
