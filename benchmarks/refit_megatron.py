"""Refit from two Megatron stages into vLLM on two ranks, against gathering each tensor and calling `load_weights`.

Run with `.venv-vllm`. The trainers borrow Megatron from `.venv`.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from base import judged, print_machine, print_table, print_verdicts
from refit import BUCKET_ELEMENTS, PEER, WARM_UP, logprobs, prepare_ours, refit

import shardwise
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.generator.vllm import VllmEngine
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.trainer.megatron.start import start_megatron
from shardwise.weights.distributed import open_store
from shardwise.weights.layout import Box
from tests.support import megatron, models
from tests.support.backends import MEGATRON, setup_of_this_rank
from tests.support.processes import Process, free_address, free_port, kept, on_all, ranks

STAGES = GENERATOR_RANKS = 2
# SmolLM2-135M's shape, but for its nine heads, which two ranks cannot split.
SHAPE = {"vocab_size": 49152, "hidden_size": 640, "intermediate_size": 1536, "head_dim": 64}
HEADS = {"num_attention_heads": 10, "num_key_value_heads": 2}


def start_trainer(folder: Path) -> None:
    sys.path += map(str, Path(__file__).parent.parent.glob(".venv/lib/*/site-packages"))
    megatron.without_cuda()
    layout = MEGATRON, f"trainer.ranks={STAGES}", f"trainer.pp={STAGES}"
    kept.policy = start_megatron(setup_of_this_rank(folder, *layout))
    kept.model, kept.engine = kept.policy.state(), None


def start_engine(folder: Path, stock: bool) -> None:
    multiprocessing.current_process().daemon = False  # it starts vLLM's ranks
    os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // GENERATOR_RANKS))
    extension = {"worker_extension_cls": "refit_megatron_peer.BucketReceiver"} if stock else {}
    generator = GeneratorSettings("vllm", tp=GENERATOR_RANKS, engine_args=extension)
    settings = ModelSettings(str(folder), "float32"), generator, LoraSettings()
    files = WeightFiles() if stock else None
    setup = GeneratorSetup(*settings, "engine", list(range(GENERATOR_RANKS)), 256 << 20, 64, files=files)
    kept.engine = VllmEngine(setup, transformers.AutoTokenizer.from_pretrained(folder))


def stop_engine() -> None:
    kept.engine._llm.llm_engine.engine_core.shutdown()


def own_buckets() -> list[dict[str, list[int]]]:
    """The shapes by name in each of this stage's buckets. The tied embedding is sent once, by the first."""
    skipped = {"lm_head.weight"} if dist.get_rank() == 0 else {"lm_head.weight", "model.embed_tokens.weight"}
    buckets = [{}]
    for name, shards in kept.model.logical_state().items():
        if name not in skipped:
            if sum(map(math.prod, buckets[-1].values())) >= BUCKET_ELEMENTS:
                buckets.append({})
            buckets[-1][name] = list(shards[0].shape)
    return buckets


def prepare_peer(ports: list[int], buckets: list) -> None:
    """Each stage puts whole tensors into one buffer and broadcasts it straight to vLLM's ranks."""
    if kept.engine:
        llm = kept.engine._llm
        llm.collective_rpc("join_stages", args=(ports, buckets))
        kept.refit = lambda _: (llm.collective_rpc("receive_buckets"), llm.reset_prefix_cache())
        return
    store = open_store("127.0.0.1", ports[dist.get_rank()], host=True, timeout=60)
    link, own = dist.ProcessGroupGloo(store, 0, 1 + GENERATOR_RANKS), buckets[dist.get_rank()]
    buffer, state = torch.empty(max(sum(map(math.prod, each.values())) for each in own)), kept.model.logical_state()

    def send(_: int) -> None:
        for shapes in own:
            sizes = list(map(math.prod, shapes.values()))
            for name, part in zip(shapes, buffer[: sum(sizes)].split(sizes), strict=True):
                for shard in state[name]:
                    part.view(shard.shape)[Box(shard.offset, shard.tensor.shape).slices] = shard.tensor
            link.broadcast(buffer[: sum(sizes)], 0).wait()

    kept.refit = send


def load_weights(folder: Path) -> None:
    shardwise.load(kept.model, folder)


def change_weights() -> None:
    for weights in kept.policy.holdings().weights:
        weights.mul_(1.002)


def measure(way: str, folder: Path, trainers: list, engine: Process, rounds: int) -> tuple[float, list[float]]:
    """The median seconds, and what the engine then says."""
    everyone, seconds = [*trainers, engine], []
    on_all(trainers, load_weights, folder)
    if way == PEER:
        on_all(everyone, prepare_peer, [free_port() for _ in trainers], on_all(trainers, own_buckets))
    else:
        on_all(everyone, prepare_ours, free_address(), way)
    for version in range(WARM_UP + rounds):
        on_all(trainers, change_weights)
        seconds.append(max(on_all(everyone, refit, version, time.monotonic() + 0.05)))
    return statistics.median(seconds[WARM_UP:]), engine.call(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=9)
    options, results = parser.parse_args(), {}
    print_machine()
    with tempfile.TemporaryDirectory() as scratch, ranks(STAGES) as trainers:
        folder = Path(scratch)
        models.save_tiny("llama", folder, **SHAPE, **HEADS, num_hidden_layers=options.layers, initializer_range=0.02)
        print(f"{(folder / 'model.safetensors').stat().st_size / 2**20:.0f} MiB of random weights in fp32")
        on_all(trainers, start_trainer, folder)
        for ways in (["staged", "direct"], [PEER]):
            with Process() as engine:
                engine.call(start_engine, folder, PEER in ways)
                results |= {way: measure(way, folder, trainers, engine, options.rounds) for way in ways}
                engine.call(stop_engine)
    assert len({tuple(found) for _, found in results.values()}) == 1, "the engines ended with different weights"
    print_table(["Refit", "Milliseconds"], [[way, f"{1e3 * seconds:.0f}"] for way, (seconds, _) in results.items()])
    ratios = {way: results[PEER][0] / results[way][0] for way in ("direct", "staged")}
    print_verdicts([judged(f"{way}, faster than the peer", ratio, "x", at_least=3) for way, ratio in ratios.items()])


if __name__ == "__main__":
    main()
