"""Train from a script, with a function as the reward."""

from pathlib import Path

import shardwise


def right_and_short(completion: str, row: dict) -> dict[str, float]:
    return {"right": float(str(row["answer"]) in completion), "short": 0.5 / (1 + 0.01 * len(completion))}


summary = shardwise.train(
    {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": Path(__file__).parent / "sums" / "train.jsonl",
        "run": {"dir": "runs/from-python", "steps": 4},
        "rollout": {"prompts": 4, "n": 4, "max_new_tokens": 12},
        "optim.lr": 2e-5,
    },
    reward=right_and_short,
)
print(summary["reward"], summary["checkpoint"])
