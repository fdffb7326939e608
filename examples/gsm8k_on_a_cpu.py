"""Teach a 135M model to turn word problems into arithmetic, on two CPU cores: SFT first, then GRPO.

    python examples/gsm8k_on_a_cpu.py FOLDER

FOLDER has train.jsonl and test.jsonl of GSM8K (OpenAI, MIT licence). Only the problems that are solved in two
calculations are taken. The model writes one expression, such as 48+48/2, and a calculator works it out.
"""

import argparse
import ast
import json
import math
import operator
import re
from pathlib import Path

import shardwise

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
CALCULATION = re.compile(r"<<(.*?)=(.*?)>>")  # as GSM8K's solutions mark them


def calculate(expression: str) -> float | None:
    """The value of numbers joined by + - * / and brackets. Any other text gives None, and is never run."""

    def value_of(node: ast.expr) -> float:
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
            return OPERATIONS[type(node.op)](value_of(node.left), value_of(node.right))
        if isinstance(node, ast.Constant):
            return float(node.value)
        raise ValueError(node)

    if not re.fullmatch(r"[\d.+\-*/() ]+", expression):
        return None
    try:
        return value_of(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError, ZeroDivisionError):
        return None


def reward(completion: str, row: dict) -> dict[str, float]:
    """Only `score` is trained on. The other part shows whether a gain is just one of form."""
    value = calculate(completion)
    is_right = value is not None and math.isclose(value, float(row["result"]), abs_tol=1e-6)
    return {"score": float(is_right), "well formed": float(value is not None)}


def read_problems(path: Path) -> list[dict]:
    """A row's answer is its second calculation, with the first in place of that one's result."""
    rows = []
    for problem in map(json.loads, path.read_text().splitlines()):
        calculations = CALCULATION.findall(problem["answer"])
        if len(calculations) == 2:
            (first, partial_result), (second, _) = calculations
            joined = re.sub(rf"(?<![\d.]){re.escape(partial_result)}(?![\d.])", f"({first})", second, count=1)
            result = problem["answer"].rpartition("####")[2].strip().replace(",", "")
            rows.append({"prompt": f"{problem['question']}\nCalculation:", "answer": f" {joined}", "result": result})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=40, help="of GRPO")
    options = parser.parse_args()
    problems, held_out = read_problems(options.folder / "train.jsonl"), read_problems(options.folder / "test.jsonl")
    common = {"data.template": "raw", "optim.schedule": "linear", "trainer.gradient_checkpointing": False}

    supervised = {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "algorithm.loss": "sft",
        "sft.rows": 16,
        "run": {"dir": "runs/gsm8k-sft", "epochs": 1},
        "optim.lr": 3e-4,
        "optim.warmup_steps": 5,
    }
    # Some solutions do a step in their heads, so their marked calculations do not give the result.
    shardwise.train(common | supervised, data=[row for row in problems if reward(row["answer"], row)["score"]])

    reinforced = {
        "model.path": "runs/gsm8k-sft",
        "run": {"dir": "runs/gsm8k-grpo", "steps": options.steps},
        "rollout": {"prompts": 8, "n": 8, "max_new_tokens": 20},
        "val": {"n": 4, "temperature": 1.0},
        "optim.lr": 2e-5,
    }
    summary = shardwise.train(common | reinforced, data=problems, val=held_out, reward=reward)
    print("held-out problems solved, after SFT and after GRPO:", summary["validation reward"])


if __name__ == "__main__":
    main()
