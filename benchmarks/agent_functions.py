"""The agents of agent_delays.py and agent_crowd.py, which run in the episodes' workers."""

import asyncio
import json
import math
import random
from collections import Counter, defaultdict
from pathlib import Path

import psutil

MEDIAN_DELAY, DELAY_SIGMA = 0.03, 1.5  # log-normal: one call in a hundred takes a second or more

_episodes_of_row = Counter()
_arrivals, _tokens = Counter(), Counter()  # by turn
_all_arrived = defaultdict(asyncio.Event)


async def with_slow_tool(policy, row):
    """Wait for a tool after each reply. A row's episodes have the same delays in every run."""
    _episodes_of_row[row["id"]] += 1
    delays = random.Random(f"{row['id']} {_episodes_of_row[row['id']]}")
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(row["turns"]):
        reply = await policy.chat(messages)
        await asyncio.sleep(delays.lognormvariate(math.log(MEDIAN_DELAY), DELAY_SIGMA))
        messages += [reply.message, {"role": "tool", "content": "done"}]
    return len(set(reply.text))  # varies, so that every group is trained on


async def in_a_crowd(policy, row):
    """Wait for all other episodes before each reply and after the last, so that all are under way at once."""
    letters = random.Random(f"{row['id']}")
    messages = []
    for turn in range(row["turns"]):
        await _meet(turn, row)
        messages.append({"role": "user", "content": "".join(letters.choices("abcdefgh ", k=row["letters"]))})
        reply = await policy.chat(messages)
        messages.append(reply.message)
        _tokens[turn + 1] += reply.prompt_tokens + len(reply.tokens)
    await _meet(row["turns"], row)
    return 0.0


async def _meet(turn, row):
    """The very first episode notes the memory in use, and so does the last to arrive at each turn."""
    _arrivals[turn] += 1
    if (turn, _arrivals[turn]) == (0, 1):
        _note_memory(turn, row)
    if _arrivals[turn] == row["crowd"]:
        _note_memory(turn, row)
        _all_arrived[turn].set()
    await _all_arrived[turn].wait()


def _note_memory(turn, row):
    """Of this worker, and of all the run's processes with a shared page counted once."""
    driver = psutil.Process(row["pid"])
    line = {
        "episodes": _arrivals[turn],
        "turns": turn,
        "tokens": _tokens[turn],
        "worker": psutil.Process().memory_info().rss,
        "all": sum(process.memory_full_info().pss for process in (driver, *driver.children(recursive=True))),
    }
    with Path(row["log"]).open("a") as file:
        file.write(json.dumps(line) + "\n")
