"""Steps of SFT beside TRL's `SFTTrainer`: the same model, conversations, dtype and cores.

Neither checkpoints its activations. TRL's loss is a little lower, as it also trains the newline after a turn's end.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers
from base import MODEL, judged, print_machine, print_table, print_verdicts

from shardwise.rl.workers.local import LocalProcess
from shardwise.run import sft
from shardwise.run.inputs import read_inputs
from tests.support.trainers import config_for, driven

OURS = "shardwise"
LR = 1e-5
TEXT = "the shop on the corner opens at nine and sells bread apples milk tea string and paper to anyone who asks"
TRL_WAYS = {
    "padded": {"per_device_train_batch_size": 4},
    "grouped": {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
    "single": {"per_device_train_batch_size": 1},
    "padding-free": {"per_device_train_batch_size": 4, "padding_free": True},
    "packed": {"per_device_train_batch_size": 1, "packing": True, "max_length": 512},
}


def conversations(count: int) -> list[dict]:
    """Of one to three turns, with log-normal lengths. They share only the template's own system message."""
    rng = random.Random(0)

    def message(role: str, median: int) -> dict:
        length = min(120, max(2, round(median * rng.lognormvariate(0, 0.9))))
        return {"role": role, "content": " ".join(rng.choices(TEXT.split(), k=length))}

    def turns() -> list[dict]:
        return [
            each for _ in range(rng.choice((1, 1, 2, 3))) for each in (message("user", 10), message("assistant", 20))
        ]

    return [{"messages": turns()} for _ in range(count)]


def with_ours(rows: list[dict], scratch: Path, steps: int) -> tuple[float, float]:
    """The seconds of the last epoch, rendering and tokenising included, and the first step's loss."""
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ["algorithm.loss=sft", f"data.train={scratch}/rows.jsonl", "trainer.gradient_checkpointing=false"]
    inputs = read_inputs(config_for(MODEL, f"run.dir={scratch}/run", *settings))
    with driven(config_for(inputs.model_folder, *settings), LocalProcess) as trainer:
        results, ends = [], []
        for _ in range(1 + steps):
            results.append(sft.train_step(trainer, inputs, inputs.train, LR))
            ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) / steps, results[0].metrics["loss"]


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.ends.append(time.perf_counter())


def with_trl(rows: list[dict], scratch: Path, steps: int, way: str) -> tuple[float, float]:
    import datasets
    import trl

    on_gpu, clock = torch.accelerator.is_available(), Clock()
    settings = trl.SFTConfig(
        output_dir=str(scratch),
        max_steps=1 + steps,
        gradient_accumulation_steps=len(rows),  # an epoch's end also ends a step, so each step has all the rows
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        assistant_only_loss=True,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        **{"max_length": None} | TRL_WAYS[way],
    )
    trainer = trl.SFTTrainer(MODEL, settings, train_dataset=datasets.Dataset.from_list(rows), callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return (clock.ends[-1] - clock.ends[0]) / steps, trainer.state.log_history[0]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8, help="in each step")
    parser.add_argument("--steps", type=int, default=1, help="that are timed, after one that is not")
    ways = [OURS, *TRL_WAYS]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways, help="ours, and those of setting TRL up")
    options = parser.parse_args()
    print_machine()
    rows, tokenizer = conversations(options.rows), transformers.AutoTokenizer.from_pretrained(MODEL)
    lengths = [len(tokenizer.apply_chat_template(row["messages"], return_dict=False)) for row in rows]
    print(f"{len(rows)} conversations of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")

    print_table(["Trainer", "Seconds a step", "Tokens a second", "First loss"], [])
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for way in options.ways:
            given = rows, Path(scratch), options.steps
            seconds[way], loss = with_ours(*given) if way == OURS else with_trl(*given, way)
            name = way if way == OURS else f"TRL, {way}"
            print(f"| {name} | {seconds[way]:.2f} | {sum(lengths) / seconds[way]:.0f} | {loss:.4f} |", flush=True)
    ours = seconds.pop(OURS, None)
    if ours and seconds:
        print_verdicts([judged("Tokens a second, against TRL's best", min(seconds.values()) / ours, "x", at_least=1.5)])


if __name__ == "__main__":
    main()
