"""Between hosts, which are network namespaces: deltas on a slow link, and fan-out."""

import statistics
import time
from pathlib import Path

import torch
from base import MODEL
from huggingface_hub import snapshot_download
from sync_states import SHAPES

import shardwise
from tests.support.hosts import Network
from tests.support.processes import Process, free_port, kept, on_all, results, spawned

STEPS = 12
TEXT = Path(__file__).parent.parent / "docs" / "sync.md"


def open_trainer(folder: str, address: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(2)
    kept.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    kept.tokens = AutoTokenizer.from_pretrained(folder)(TEXT.read_text(), return_tensors="pt").input_ids[0]
    kept.optimizer = torch.optim.AdamW(kept.model.parameters(), lr=1e-6, fused=True)
    kept.publisher = shardwise.Publisher(kept.model, address, dtype=torch.bfloat16)


def train_and_push(version: int) -> None:
    batch = kept.tokens.chunk(STEPS + 1)[version][None, :128]
    kept.model(batch, labels=batch).loss.backward()
    kept.optimizer.step()
    kept.optimizer.zero_grad()
    kept.publisher.push(version)


def open_generator(folder: str, address: str, delta: bool) -> None:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(2)  # for the copy that a pause is compared with, as a pull uses both cores too
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    kept.subscriber = shardwise.Subscriber(model, address, delta=delta)
    kept.flat = [torch.ones(model.num_parameters(), dtype=torch.bfloat16) for _ in range(2)]


def timed_pull(version: int) -> tuple[float, int]:
    started = time.perf_counter()
    report = kept.subscriber.pull(version)
    return time.perf_counter() - started, report.bytes


def fetch_and_pull(version: int) -> dict[str, float]:
    """Seconds of the fetch, of one copy of the weights, which also cools the caches, and of the pull."""
    started = time.perf_counter()
    kept.subscriber.fetch(version)
    fetched = time.perf_counter()
    kept.flat[0].copy_(kept.flat[1])
    copy = time.perf_counter() - fetched
    time.sleep(0.1)  # until torch's threads have stopped spinning
    pause, nbytes = timed_pull(version)
    return {"fetch": fetched - started, "copy": copy, "pause": pause, "bytes": nbytes}


def deltas() -> dict[str, float]:
    """Medians over the steps; and the largest delta's share of a full sync's bytes."""
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with Network(2) as network, spawned([network.hosts[0], *network.hosts[1:] * 2]) as (trainer, patched, full):
        network.hosts[0].shape("1gbit")
        address = f"{network.hosts[0].ip}:{free_port()}"
        trainer.call(open_trainer, folder, address)
        results(
            [patched.start(open_generator, folder, address, True), full.start(open_generator, folder, address, False)]
        )
        syncs = []
        for version in range(STEPS + 1):
            trainer.call(train_and_push, version)
            syncs.append(patched.call(fetch_and_pull, version))
        full_seconds, full_bytes = min(full.call(timed_pull, STEPS) for _ in range(3))
    medians = {name: statistics.median(sync[name] for sync in syncs[1:]) for name in ("fetch", "copy", "pause")}
    return {**medians, "share": max(sync["bytes"] for sync in syncs[1:]) / full_bytes, "full": full_seconds}


def open_side(address: str, publishes: bool) -> int:
    state = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in SHAPES["dense"].items()}
    if publishes:
        kept.publisher = shardwise.Publisher(state, address)
    else:
        kept.subscriber = shardwise.Subscriber(state, address, relay=True)
    return sum(tensor.nbytes for tensor in state.values())


def push(version: int) -> None:
    kept.publisher.push(version)


def fan_out(replicas: int = 8) -> float:
    """The most that the trainer's interface sent for one version, in models."""
    with Network(replicas + 1) as network, Process(network.hosts[0]) as trainer, spawned(network.hosts[1:]) as engines:
        address, sent = f"{network.hosts[0].ip}:{free_port()}", []
        model_bytes = trainer.call(open_side, address, True)
        on_all(engines, open_side, address, False)
        for version in (1, 2, 3):
            before = network.hosts[0].bytes_sent()
            results([*(engine.start(timed_pull, version) for engine in engines), trainer.start(push, version)])
            sent.append(network.hosts[0].bytes_sent() - before)
    return max(sent) / model_bytes
