"""What a large step costs the driver, in memory and CPU time: `python benchmarks/driver.py`.

It is a real run of two steps, but the engine answers with an English text at once, and the trainer's rank computes
nothing. So all that the driver does to a token is measured: receiving, scoring, recording, planning and sending it.
"""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from base import MODEL, judged, print_machine, print_table, print_verdicts

from shardwise.base import memory
from shardwise.cli.main import main
from shardwise.rl.generator import text
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.engine import Output
from shardwise.rl.trainer.backend import BatchOutcome
from shardwise.rl.trainer.fsdp.backend import TrainedBackend
from shardwise.run import loop
from tests.support import models
from tests.support.processes import Process
from tests.support.runs import fork_workers

SAMPLES, TOKENS, STEPS = 16, 8192, 2
SIZES = (26, 256)  # prompts


def stand_in_for_the_models(tokenizer):
    licence = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    english = np.resize(np.array(tokenizer(licence)["input_ids"], np.int32), TOKENS)
    decoded, waiting, random = tokenizer.decode(english), [], np.random.default_rng(0)

    def step(engine):
        ended, waiting[:] = waiting[:SAMPLES], waiting[SAMPLES:]
        return [Output(id, np.roll(english, id), -random.random(TOKENS, np.float32), "length") for id in ended]

    lengths = itertools.cycle(range(len(decoded) - 7, len(decoded)))
    BuiltinEngine.add = lambda engine, id, *_: waiting.append(id)
    BuiltinEngine.step = step
    text.completion = lambda *_: decoded[: next(lengths)]
    TrainedBackend.forward_backward = lambda backend, batches, loss: [
        BatchOutcome(None, torch.zeros(5)) for _ in batches
    ]
    TrainedBackend.optim_step = lambda backend, lr: 0.0


def measure(folder, prompts):
    """The driver's rise in memory, and its CPU seconds a step."""
    os.environ["PIDS"] = str(folder)
    fork_workers()
    stand_in_for_the_models(transformers.AutoTokenizer.from_pretrained(MODEL))
    take_step, found = loop.take_step, {"seconds": 0.0}

    def measured_step(run, step):
        if step == 1:
            memory.take_peak()
            found["before"] = psutil.Process().memory_info().rss
        started = time.process_time()
        take_step(run, step)
        found["seconds"] += time.process_time() - started

    loop.take_step = measured_step
    settings = (
        f"model.path={folder}/model data.train={folder}/rows.jsonl reward={folder}/reward.py:length run.steps={STEPS} "
        f"run.dir={folder}/{prompts} rollout.prompts={prompts} rollout.n={SAMPLES} rollout.max_new_tokens={TOKENS}"
    )
    assert main(["train", *settings.split()]) == 0
    return memory.take_peak().host - found["before"], found["seconds"] / STEPS


def prepare(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    models.build(vocab_size=len(tokenizer)).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rows = [json.dumps({"prompt": f"Write about the number {number}."}) for number in range(max(SIZES))]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "reward.py").write_text("def length(completion, row):\n    return len(completion)\n")


if __name__ == "__main__":
    print_machine()
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        for prompts in SIZES:
            with Process() as driver:
                rise, seconds = driver.call(measure, Path(scratch), prompts)
            tokens = prompts * SAMPLES * TOKENS
            costs[prompts] = rise / tokens, 1e9 * seconds / tokens
    rows = [[str(prompts), f"{nbytes:.1f}", f"{nanoseconds:.0f}"] for prompts, (nbytes, nanoseconds) in costs.items()]
    print_table(["Prompts", "Bytes a token", "CPU nanoseconds a token"], rows)
    small, large = (costs[prompts] for prompts in SIZES)
    print_verdicts(
        [
            judged("The driver's memory, a token", large[0], " bytes", at_most=20),
            judged("Its CPU time a token, at ten times the size", large[1] / small[1], "x", at_most=1.1),
        ]
    )
