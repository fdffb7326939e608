"""Sync through an S3-compatible server on loopback, with SmolLM2's weights after real GRPO steps."""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import obstore
import torch
from base import MODEL, QUICKSTART, judged, print_machine, print_table, print_verdicts

import shardwise
from shardwise.weights.store import Store
from tests.bucket.kills import Witness, fork_writer, was_killed
from tests.support import store
from tests.support.processes import Process

STEPS, ROUNDS, KILLS = 5, 9, 200
BARE_WAYS = [(4, 32 << 20), (16, 8 << 20), (16, 16 << 20)]  # threads, and bytes a request


def make_steps(folder: Path) -> None:
    """The quick start at a rate of 1e-6. Each step's weights are left in bf16."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as run:
        settings = [f"run.dir={run}", f"run.steps={STEPS}", "optim.lr=1e-6", "optim.schedule=constant", "data.val=null"]
        saving = ["checkpoint.every=1", f"checkpoint.keep={STEPS}"]
        subprocess.run([sys.executable, "-m", "shardwise", "train", QUICKSTART, *settings, *saving], check=True)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        for step in range(1, STEPS + 1):
            shardwise.load(model, f"{run}/checkpoints/step-{step}")
            torch.save({name: each.detach() for name, each in model.named_parameters()}, folder / f"step-{step}.pt")


def timed(action, *arguments, **keywords) -> float:
    started = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - started


def copy(target: dict, source: dict) -> None:
    torch._foreach_copy_(list(target.values()), list(source.values()))


def changes_between(old: dict, new: dict) -> int:
    return sum(int((old[name].view(torch.int16) != new[name].view(torch.int16)).count_nonzero()) for name in new)


def deltas(steps: list[dict]) -> list[list[str]]:
    """Forwards through the steps, and back again for more timings."""
    url, lines = store.new_url(), []
    source, target, spare = ({name: each.clone() for name, each in steps[0].items()} for _ in range(3))
    with shardwise.Publisher(source, url, delta=True) as publisher, shardwise.Subscriber(target, url) as subscriber:
        publisher.push(0)
        subscriber.pull(0)
        for version, (old, new) in enumerate(pairwise(steps + steps[-2::-1]), 1):
            copy(source, new)
            before = sum(Store(url).objects().values())
            line = {"push": timed(publisher.push, version), "fetch": timed(subscriber.fetch, version, exact=True)}
            line["copy"] = timed(copy, spare, new)  # which also empties the caches, as serving would
            line["pause"] = timed(subscriber.pull, version, exact=True)
            assert changes_between(target, new) == 0
            line["changes"] = changes_between(old, new)
            line["bits"] = 8 * (sum(Store(url).objects().values()) - before) / line["changes"]
            lines.append(line)
        with shardwise.Subscriber(spare, url) as late:
            joining = timed(late.pull)
    weights, forwards = sum(each.numel() for each in source.values()), lines[: STEPS - 1]
    rows = [
        [str(step), f"{line['changes'] / weights:.3%}", f"{line['bits']:.2f}"] for step, line in enumerate(forwards, 2)
    ]
    print_table(["Step", "Weights changed", "Bits for each, with the index"], rows)
    seconds = {key: statistics.median(line[key] for line in lines) for key in ("copy", "push", "fetch", "pause")}
    print("\n" + ", ".join(f"{key} {1000 * value:.1f} ms" for key, value in seconds.items()))
    print(f"a new reader, after {len(lines)} deltas: {joining:.2f} s")
    return [
        judged("bits for each changed weight, worst step", max(line["bits"] for line in forwards), "", at_most=14),
        judged("pause for a delta, with its proof", seconds["pause"] / seconds["copy"], " copies", at_most=1.5),
    ]


def download(url: str, memory: memoryview, threads: int, range_bytes: int) -> None:
    """The newest object of tiles into one flat buffer, by obstore alone."""
    client = obstore.store.from_url(url)
    name = max(each["path"] for each in client.list().collect() if each["path"].endswith(".tiles"))

    def read(start: int) -> None:
        reply = client.get(name, options={"range": (start, min(start + range_bytes, len(memory)))})
        for chunk in reply.stream(min_chunk_size=256 << 10):
            memory[start : start + len(chunk)] = chunk
            start += len(chunk)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(0, len(memory), range_bytes)))


def full_pull(weights: dict) -> list[list[str]]:
    url, target = store.new_url(), {name: torch.zeros_like(each) for name, each in weights.items()}
    memory = memoryview(bytearray(sum(each.nbytes for each in weights.values())))
    ours, bare = [], {way: [] for way in BARE_WAYS}
    with shardwise.Publisher(weights, url) as publisher, shardwise.Subscriber(target, url) as subscriber:
        for version in range(ROUNDS):
            publisher.push(version)
            ours.append(timed(subscriber.pull))
            for way in BARE_WAYS:
                bare[way].append(timed(download, url, memory, *way))
    assert changes_between(target, weights) == 0
    pull, best = statistics.median(ours), min(map(statistics.median, bare.values()))
    print(f"\nfull pull {1000 * pull:.0f} ms, bare download {1000 * best:.0f} ms")
    return [judged("full pull, of a bare parallel download's rate", 100 * best / pull, "%", at_least=85)]


def kills(environment: dict) -> list[list[str]]:
    """Two ranks write 6 MiB each, so a full version takes several parts. Each dies at a moment of its own."""
    url, rows, moments, left = store.new_url(), 6144, random.Random(0), Counter()
    follower = Witness(url, rows)
    with Process() as parent:

        def start_ranks(start: int, versions: range) -> list[int]:
            return [parent.call(fork_writer, url, environment, rows, start, versions, rank, 2) for rank in (0, 1)]

        def push_five() -> None:
            for pid in start_ranks(0, range(5)):
                assert not parent.call(was_killed, pid)

        seconds = min(timed(push_five) for _ in range(2))
        for start in range(1, KILLS // 2 + 1):
            pids = start_ranks(start, range(1000))
            for pid, wait in zip(moments.sample(pids, 2), (seconds, seconds / 10), strict=True):
                time.sleep(moments.uniform(0, wait))
                os.kill(pid, signal.SIGKILL)
            assert all(parent.call(was_killed, pid) for pid in pids)
            found, version = follower.newest()  # raises if it is torn or gone
            newcomer = Witness(url, rows)
            with newcomer.subscriber:
                newcomer.newest()
            left["an earlier start's" if found < start else "a delta" if version % 3 else "a full one"] += 1
    print(f"\nthe newest version after both ranks were killed: {dict(left)}")
    return [judged("kills of a writer, with no version torn", 2 * left.total(), "", at_least=KILLS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "kills"])
    parser.add_argument("--weights", type=Path, help="a folder in which the steps' weights are kept for the next time")
    arguments = parser.parse_args()
    print_machine()
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch, store.server() as port:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(store.environment(port))
        if arguments.only != "kills":
            folder = arguments.weights or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / f"step-{STEPS}.pt").exists():
                make_steps(folder)
            steps = [torch.load(folder / f"step-{step}.pt") for step in range(1, STEPS + 1)]
            verdicts += deltas(steps) + full_pull(steps[0])
        if arguments.only != "speed":
            verdicts += kills(store.environment(port))
    print_verdicts(verdicts)


if __name__ == "__main__":
    main()
