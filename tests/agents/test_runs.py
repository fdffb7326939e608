"""Whole runs of agents, judged by plain transformers."""

import json

import pytest
import torch
import transformers

from tests.support import models
from tests.support.runs import Runs

AGENTS = """
import asyncio, ctypes, os

def peek(at: int = 0) -> str:
    return "seen"

def vowels(completion, row, messages):
    assert messages[-1]["role"] == "assistant"
    return sum(map(completion.count, "aeiou")) + len(completion) / 100

class Game:
    def reset(self, row):
        self.left = 2
        return "say a"

    def step(self, message):
        self.left -= 1
        return "again", sum(map(ord, message["content"])) % 7, not self.left

class Pictures(Game):
    def step(self, message):
        from PIL import Image
        _, reward, done = super().step(message)
        return Image.new("RGB", (56, 56), (40 * reward, 0, 0)), reward, done

async def forking(policy, row):
    first = await policy.chat(row["prompt"])
    asked = [{"role": "user", "content": row["prompt"]}, first.message]
    await asyncio.gather(*(policy.chat([*asked, {"role": "user", "content": each}]) for each in "xy"))

async def sticking(policy, row):
    await policy.chat(row["prompt"])
    if row["prompt"] == "a":
        await asyncio.to_thread(ctypes.PyDLL(None).sleep, 600)
"""


@pytest.fixture
def runs(tmp_path, chat_model):
    (tmp_path / "agents.py").write_text(AGENTS)
    return Runs(tmp_path, chat_model)


def settings(runs, key, name, *more):
    file = runs.root / "agents.py"
    return f"agent.{key}={file}:{name}", f"reward={file}:vowels", "run.steps=2", "trainer.micro_batch_tokens=400", *more


def check_logprobs(runs, samples):
    model = transformers.AutoModelForCausalLM.from_pretrained(runs.model)
    for sample in samples:
        read = []
        for span in sample["spans"]:
            read.append(([] if span["parent"] is None else read[span["parent"]]) + span["tokens"])
            if span["logprobs"]:
                tokens = torch.tensor(read[-1])
                logprobs = (model(tokens[None]).logits[0, :-1] / 0.8).log_softmax(-1).gather(1, tokens[1:, None])
                assert logprobs[-len(span["tokens"]) :, 0].tolist() == pytest.approx(span["logprobs"], abs=1e-4)


def test_a_forking_function_trains_with_lora_validates_and_resumes(runs):
    given = settings(runs, "rollout", "forking", "lora.rank=2", f"data.val={runs.data}")
    runs.train("run", *given, "run.steps=1")
    runs.train("run", *given)
    lines = runs.lines("run")
    assert [(line["turns/mean"], line["forks/mean"]) for line in lines] == [(3, 1), (3, 1)]
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in lines)
    assert len(runs.lines("run", "validation.jsonl")) == 3
    check_logprobs(runs, runs.lines("run", "samples/step-1.jsonl"))


def test_an_environment_shows_images_to_rows_that_have_no_prompt(runs):
    runs.model = runs.root / "vision"
    models.save_tiny_vision(runs.model)
    runs.data.write_text("".join(json.dumps({"level": level}) + "\n" for level in range(3)))
    runs.train("run", *settings(runs, "environment", "Pictures", "reward=exact_match", "run.steps=1"))
    (line,) = runs.lines("run")
    assert (line["turns/mean"], line["forks/mean"]) == (2, 0)
    assert line["grad_norm"] > 0
    assert line["logprob_gap"] < 1e-4


def test_a_call_that_holds_the_interpreter_costs_only_its_group(runs):
    more = ("agent.timeout=3", "scoring.drop_rate=0.1", "data.shuffle=false", "run.steps=1")
    outcome = runs.train("run", *settings(runs, "rollout", "sticking", *more))
    assert "prompts.jsonl, line 3: it took over 3 s (agent.timeout)" in outcome.err
    assert len(runs.lines("run", "samples/step-1.jsonl")) == 6


def test_a_dry_run_checks_the_tools_and_shows_them(runs):
    assert "<tool>peek</tool>" in runs.train("run", *settings(runs, "tools", "peek", "run.dry=true")).out
    outcome = runs.attempt("run", *settings(runs, "tools", "peak", "run.dry=true"))
    assert (outcome.code, "has no function peak; did you mean peek?" in outcome.err) == (2, True)
