"""TRL's `GRPOTrainer` on the arguments of `shardwise train`, with all that costs it time turned off."""

import json
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl
from trl.chat_template_utils import qwen3_template

from shardwise.base import plugins
from shardwise.config.parsing import parse
from shardwise.rl.data.examples import read_examples
from shardwise.rl.rewards.builtin import BUILT_IN

MICRO_BATCH = 8  # samples
TOOL_MESSAGE_TOKENS = 16  # room for a tool's result: TRL's limit on a completion counts all its turns


class Recorder(transformers.TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.rewards, self._path = [], path

    def on_step_begin(self, *_, **__) -> None:
        self.rewards, self._started = [], time.perf_counter()

    def on_step_end(self, *_, **__) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        line = {"time/step": time.perf_counter() - self._started}
        if self.rewards:
            line["reward/mean"] = sum(self.rewards) / len(self.rewards)
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def tokenizer_for(config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    if config.agent.tools:
        tokenizer.chat_template = Path(config.data.template).read_text()
        tokenizer.response_template = qwen3_template  # reads `<tool_call>` JSON
    return tokenizer


def rows_of(config) -> list[dict]:
    system = [{"role": "system", "content": config.data.system}] if config.data.system else []
    return [
        {"prompt": [*system, {"role": "user", "content": each.prompt}], "answer": each.answer}
        for each in read_examples(config.data.train, config.data).examples
    ]


def common_settings(config) -> dict:
    """Those that all of TRL's trainers take."""
    on_gpu = torch.accelerator.is_available()
    return {
        "output_dir": config.run.dir,
        "max_steps": config.run.steps,
        "seed": config.run.seed,
        "learning_rate": config.optim.lr,
        "lr_scheduler_type": config.optim.schedule,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": on_gpu,
        "use_cpu": not on_gpu,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
    }


def main() -> None:
    config = parse(sys.argv[1:])
    recorder = Recorder(Path(config.run.dir, "metrics.jsonl"))
    score = BUILT_IN.get(config.reward) or plugins.load("reward", config.reward)

    def reward(completions, answer, **_):
        recorder.rewards += (rewards := list(map(score, (c[-1]["content"] for c in completions), answer)))
        return rewards

    tools = [plugins.load_several("agent.tools", reference) for reference in config.agent.tools]
    tool_turns = config.agent.max_turns - 1 if tools else 0
    longest = config.rollout.max_new_tokens
    settings = trl.GRPOConfig(
        **common_settings(config),
        num_generations=config.rollout.n,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=config.rollout.prompts * config.rollout.n // MICRO_BATCH,
        max_completion_length=longest + tool_turns * (TOOL_MESSAGE_TOKENS + longest),
        generation_kwargs={"max_new_tokens": longest},
        max_tool_calling_iterations=tool_turns or None,
        beta=0.0,
    )
    dataset = datasets.Dataset.from_list(rows_of(config))
    trainer = trl.GRPOTrainer(
        config.model.path,
        reward,
        settings,
        dataset,
        processing_class=tokenizer_for(config),
        callbacks=[recorder],
        tools=tools or None,
    )
    trainer.train()


if __name__ == "__main__":
    main()
