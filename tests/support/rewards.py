"""Reward functions and other plug-ins for the tests' runs."""

import asyncio
import contextlib
import multiprocessing
import os
import re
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
    subprocess.Popen(["sleep", "601"])  # unlike any other test's, as this one is looked for among all processes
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


def _square(number):
    return number * number


def uses_processes(completion, row):
    for _ in range(20):  # at once, so that some are ended before they have begun to run
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        process.start()
        process.terminate()
        process.join()
        assert process.exitcode == -signal.SIGTERM
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(time.sleep, [600])
        return sum(pool.map(_square, [1, 2]))


def spawns(completion, row):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_square, [3])


def starts_processes_and_sticks(completion, row):
    in_group = subprocess.Popen(["sleep", "600"])
    on_its_own = subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.defpath})
    orphan = subprocess.check_output("sleep 600 > /dev/null & echo $!", shell=True, text=True)
    Path(row["file"] + ".partial").write_text(f"{os.getpid()} {in_group.pid} {on_its_own.pid} {orphan}")
    Path(row["file"] + ".partial").replace(row["file"])
    if completion == "holding the interpreter":
        re.match("(a+)+b", "a" * 99)
    time.sleep(600)


async def waits_for_a_later_call(completion, row):
    """Ends only once the call for the completion `last` has begun."""
    Path(row["folder"], completion).touch()
    while not Path(row["folder"], "last").exists():
        await asyncio.sleep(0.01)
    return 1


async def cannot_be_cancelled(completion, row):
    while completion == "stuck":
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)
    return 1


def size_of_page(completion, row):
    return len(row["page"])


def progress(completions, trainer_state, log_metric, bonus):
    log_metric("step", trainer_state.global_step)
    return [bonus[0]] * len(completions)


both = [progress, vowels]
