"""Training on episodes that fork at every turn, beside the same trainer with each branch alone.

The template drops a reply's reasoning from later prompts, so each of an episode's 8 replies is a leaf.
"""

import argparse
import time

import numpy as np
from base import MODEL, judged, print_machine, print_table, print_verdicts

from shardwise.rl.model.files import locate
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.rl.workers.local import LocalProcess
from tests.support.trainers import config_for, driven

TURNS = 8


def episode(rng: np.random.Generator, options: argparse.Namespace) -> Trajectory:
    def tokens(count: int) -> np.ndarray:
        return rng.integers(100, 49_000, count)

    spans, history = [Span(None, 0, tokens(options.prompt))], 0
    for turn in range(TURNS):
        reply = tokens(options.reasoning + options.answer)
        spans.append(Span(history, turn, reply, np.zeros(len(reply))))
        if turn + 1 < TURNS:
            spans.append(Span(history, turn + 1, np.r_[reply[options.reasoning :], tokens(options.observation)]))
            history = len(spans) - 1
    return Trajectory(spans, [], 0.0, "eos")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, tokens in {"prompt": 128, "reasoning": 24, "answer": 8, "observation": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=tokens, help="tokens")
    parser.add_argument("--episodes", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print_machine()
    rng = np.random.default_rng(0)
    data = [datum for _ in range(options.episodes) for datum in episode(rng, options).data(1.0, weight=1e-3)]
    ways = {"The tree": [data], "Each branch alone": [[datum] for datum in data]}

    seconds, rows = dict.fromkeys(ways, np.inf), {}
    with driven(config_for(locate(MODEL), "trainer.gradient_checkpointing=false"), LocalProcess) as trainer:
        trainer.forward_backward(data[:1])
        trainer.optim_step(0.0)
        for name in [*ways] * options.rounds:
            start = time.perf_counter()
            computed = sum(trainer.forward_backward(part).metrics["tokens/computed"] for part in ways[name])
            norm = trainer.optim_step(0.0).grad_norm
            seconds[name] = min(seconds[name], time.perf_counter() - start)
            rows[name] = [name, str(computed), f"{seconds[name]:.2f}", f"{norm:.5g}"]
    print_table(["An update on", "Tokens computed", "Seconds", "Gradient's norm"], list(rows.values()))
    tree, alone = seconds.values()
    print_verdicts([judged("Speed, against each branch alone", alone / tree, "x", at_least=3)])


if __name__ == "__main__":
    main()
