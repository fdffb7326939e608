"""Episodes a second when tools' delays have a long tail: `rollout.ahead` beside the synchronous run."""

import json
import tempfile
from pathlib import Path

from base import judged, print_machine, print_table, print_verdicts
from step import run, total

from tests.support import models

AGENT = f"{Path(__file__).with_name('agent_functions.py')}:with_slow_tool"
STEPS, PROMPTS, GROUP, TURNS = 16, 4, 8, 3
AHEAD = (0, 4)


def write_config(folder: Path) -> Path:
    models.save_tiny("llama", folder / "model")
    rows = [{"id": number, "prompt": f"task {number}", "turns": TURNS} for number in range(STEPS * PROMPTS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"path": "model"},
        "data": {"train": "rows.jsonl"},
        "agent": {"rollout": AGENT},
        "run": {"steps": STEPS},
        "rollout": {"prompts": PROMPTS, "n": GROUP, "max_new_tokens": 8},
        "trainer": {"gradient_checkpointing": False},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def main() -> None:
    print_machine()
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        config = write_config(Path(folder))
        for ahead in AHEAD:
            lines, _ = run("shardwise", f"rollout.ahead={ahead}", "sync.mode=staged", config=config)
            rates[ahead] = STEPS * PROMPTS * GROUP / total([lines])
    rows = [[str(ahead), f"{rate:.1f}", f"{rate / rates[0]:.2f}x"] for ahead, rate in rates.items()]
    print_table(["`rollout.ahead`", "episodes a second", "of the synchronous run"], rows)
    print_verdicts([judged(f"{AHEAD[-1]} ahead, of synchronous", rates[AHEAD[-1]] / rates[0], "x", at_least=2)])


if __name__ == "__main__":
    main()
