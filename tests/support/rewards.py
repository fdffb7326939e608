"""Reward functions and other plug-ins for the tests' runs."""

import asyncio
import os
import signal
import subprocess
import time
import urllib.request
from pathlib import Path


def vowels(completion, row):
    return 0.1 + 0.35 * sum(letter in "aeiou" for letter in completion)


def by_row(completion, row):
    return row["score"]


def with_alarm(completion, row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # raises off the main thread
    print("noise from the reward")
    return len(completion) > 4


def raises(completion, row):
    return row["absent"]


def hangs(completion, row):
    subprocess.Popen(["sleep", "600"])
    time.sleep(600)


def exits(completion, row):
    os._exit(3)


def not_a_number(completion, row):
    return float("nan")


def forgets_to_return(completion, row):
    pass


def in_parts(completion, row):
    return {"even": len(completion) % 2 == 0, "vowels": vowels(completion, row)}


def leaves_a_mark(completion, row):
    Path(os.environ["PIDS"], "scored").touch()
    return vowels(completion, row)


def asks(completion, row, port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return float(direct.open(f"http://127.0.0.1:{port}", completion.encode()).read())


async def asks_async(completion, row, port):
    return await asyncio.to_thread(asks, completion, row, port)


def compute_score(data_source, solution_str, ground_truth, extra_info, scale=1):
    return {"score": scale * vowels(solution_str, None), "acc": len(solution_str) % 2, "pred": ground_truth}


def own_advantage(rewards, lengths):
    return 2 * (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)


def own_loss(tokens, settings):
    return -3 * tokens.advantages * tokens.logprobs
