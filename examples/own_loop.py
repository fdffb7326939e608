"""Online DPO, which shardwise does not ship, as a loop of one's own.

Each prompt's best sample is preferred to its worst. Run it again and it resumes:

    python examples/own_loop.py [CONFIG.yaml]
"""

import random
import sys
from pathlib import Path

import numpy as np

import shardwise

BETA = 0.1
STEPS, PROMPTS = 12, 6
CONFIG = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("own_loop.yaml")


def preferences(groups):
    """The best and then the worst sample of each group whose rewards differ, as data."""
    data = []
    for group in groups:
        worst, *_, best = sorted(group, key=lambda trajectory: trajectory.reward)
        if best.reward > worst.reward:
            data += [*best.data(), *worst.data()]
    return data


def learn(session, data):
    """DPO's gradient is that of cross-entropy, weighted up on the winner and as far down on the loser."""
    policy = np.array([logprobs.sum() for logprobs in session.forward(data)])
    reference = np.array([logprobs.sum() for logprobs in session.forward(data, model="reference")])
    gains = policy - reference
    margins = BETA * (gains[0::2] - gains[1::2])
    slopes = BETA / (1 + np.exp(margins)) / len(margins)
    for winner, loser, slope in zip(data[0::2], data[1::2], slopes, strict=True):
        winner.weights *= slope
        loser.weights *= -slope
    session.forward_backward(data, loss="sft")
    session.optim_step()


with shardwise.Session(CONFIG) as session:
    rows = session.rows
    done = (session.restore() or {"step": 0})["step"]
    for step in range(done + 1, STEPS + 1):
        groups = session.rollout(random.Random(step).sample(rows, PROMPTS)).result()
        if data := preferences(groups):
            learn(session, data)
        session.sync()
        reward = np.mean([trajectory.reward for group in groups for trajectory in group])
        print(f"step {step}: reward {reward:.2f}, {len(data) // 2} pairs")
        if step % 4 == 0:
            session.save(step, {"step": step})
