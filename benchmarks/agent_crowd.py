"""Memory of a run's processes with 2,000 episodes under way at once, beside the tokens that they hold."""

import json
import os
import tempfile
from pathlib import Path

from base import judged, print_machine, print_table, print_verdicts

import shardwise
from tests.support import models

AGENT = f"{Path(__file__).with_name('agent_functions.py')}:in_a_crowd"
ROWS, GROUP, TURNS, LETTERS = 250, 8, 8, 60
PLACES = {"worker": "the episodes' worker", "all": "all processes"}


def measure(folder: Path) -> list[dict]:
    """A line for the first episode's start, and for each moment at which all episodes had had as many turns."""
    models.save_tiny("llama", folder / "model", num_hidden_layers=1)
    config = {
        "model": {"path": str(folder / "model")},
        "agent": {"rollout": AGENT},
        "run": {"dir": str(folder / "run")},
        "rollout": {"n": GROUP, "max_new_tokens": 4},
    }
    log = folder / "memory.jsonl"
    common = {"turns": TURNS, "letters": LETTERS, "crowd": ROWS * GROUP, "pid": os.getpid(), "log": str(log)}
    with shardwise.Session(config) as session:
        session.rollout([{"id": number, "prompt": "unused", **common} for number in range(ROWS)]).result()
    return [json.loads(line) for line in log.read_text().splitlines()]


def bytes_for_each(unit: str, where: str, earlier: dict, later: dict) -> float:
    return (later[where] - earlier[where]) / (later[unit] - earlier[unit])


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        first, *by_turn = measure(Path(folder))
    rows = [
        [*(f"{line[key]:,}" for key in ("episodes", "turns", "tokens")), *(str(line[key] >> 20) for key in PLACES)]
        for line in (first, *by_turn)
    ]
    print_table(["episodes", "turns of each", "tokens", *(f"MiB of {name}" for name in PLACES.values())], rows)

    rows, verdicts = [], []
    start, middle, end = by_turn[0], by_turn[TURNS // 2], by_turn[TURNS]
    for place, name in PLACES.items():
        early, late = bytes_for_each("tokens", place, start, middle), bytes_for_each("tokens", place, middle, end)
        rows.append([name, f"{bytes_for_each('episodes', place, first, start):.0f}", f"{early:.0f}", f"{late:.0f}"])
        verdicts.append(judged(f"{name}: a late token, of an early one", late / early, "", at_most=1.25))
    print_table(["bytes for each", "episode", "token of the early turns", "of the late turns"], rows)
    print_verdicts(verdicts)


if __name__ == "__main__":
    main()
