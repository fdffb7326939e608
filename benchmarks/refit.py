"""Refit into vLLM: pulling its own boxes, against gathering and calling its `load_weights`. Run with `.venv-vllm`."""

import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from base import MODEL, judged, print_machine, print_table, print_verdicts

import shardwise
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.generator.vllm import VllmEngine
from shardwise.rl.model.files import locate
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.requests import Sampling
from shardwise.weights.distributed import open_store
from tests.support import models
from tests.support.processes import free_address, free_port, kept, on_all, ranks, spawned
from tests.support.replies import Prompted, from_engine

BUCKET_ELEMENTS = 8 << 20
WARM_UP, ROUNDS, WATCHED = 2, 15, 3
PEER = "gather and `load_weights`"


def start_trainer(folder: Path) -> None:
    kept.model, kept.engine = models.shard(models.on_meta(folder).float()), None
    shardwise.load(kept.model, folder)


def start_engine(folder: Path, stock: bool) -> None:
    """The peer's keeps its plain weights beside the packed ones, so that `load_weights` has somewhere to write."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
    from vllm.model_executor.layers import utils

    if stock:
        pack = utils.dispatch_cpu_unquantized_gemm
        utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: pack(layer, False)
    settings = ModelSettings(str(folder), "float32"), GeneratorSettings("vllm"), LoraSettings()
    setup = GeneratorSetup(*settings, "engine", [0], 256 << 20, 64, files=WeightFiles() if stock else None)
    kept.engine = VllmEngine(setup, transformers.AutoTokenizer.from_pretrained(folder))
    torch.set_num_threads(len(os.sched_getaffinity(0)))


def prepare_ours(address: str, mode: str) -> None:
    if kept.engine:
        kept.refit = lambda version: kept.engine.pull(address, version, 60)
        return
    publisher = shardwise.Publisher(kept.model, address, mode=mode)

    def refit(version: int) -> None:
        publisher.push(version)
        publisher.wait(version, readers=1)
        publisher.reclaim()

    kept.refit = refit


def prepare_peer(folder: Path, port: int) -> None:
    """In buckets, through one buffer. The engine takes them as a stream, and then packs its weights again."""
    shapes = {name: each.shape for name, each in models.on_meta(folder).named_parameters()}
    buckets, used = [[]], 0
    for name, shape in shapes.items():
        if used >= BUCKET_ELEMENTS:
            buckets, used = [*buckets, []], 0
        buckets[-1].append(name)
        used += shape.numel()
    buffer = torch.empty(max(sum(shapes[name].numel() for name in names) for names in buckets))
    link = None
    if kept.engine or dist.get_rank() == 0:
        store = open_store("127.0.0.1", port, host=not kept.engine, timeout=60)
        link = dist.ProcessGroupGloo(store, int(bool(kept.engine)), 2)

    def arriving():
        for names in buckets:
            whole = buffer[: sum(sizes := [shapes[name].numel() for name in names])]
            views = {name: part.view(shapes[name]) for name, part in zip(names, whole.split(sizes), strict=True)}
            for name in () if kept.engine else names:
                dist.all_gather_single(views[name], kept.model.get_parameter(name).to_local().detach())
            if link:
                link.broadcast(whole, 0).wait()
            yield from views.items()

    def load(model) -> None:
        model.load_weights(arriving())
        for layer in model.modules():
            if hasattr(layer, "cpu_linear"):
                layer.quant_method.process_weights_after_loading(layer)
        kept.engine._llm.reset_prefix_cache()

    kept.refit = lambda _: kept.engine._llm.apply_model(load) if kept.engine else list(arriving())


def change_weights() -> None:
    for parameter in kept.model.parameters():
        parameter.detach().mul_(1.002)


def refit(version: int, start: float) -> float:
    time.sleep(max(0, start - time.monotonic()))
    kept.refit(version)
    return time.monotonic() - start


def held(processes: list) -> int:
    """Anonymous and shared memory, a shared page counted once."""
    lines = (
        line.split() for each in processes for line in Path(f"/proc/{each.pid}/smaps_rollup").read_text().split("\n")
    )
    return sum(int(words[1]) * 1024 for words in lines if words[:1] in (["Pss_Anon:"], ["Pss_Shmem:"]))


def logprobs() -> list[float]:
    (rollout,) = from_engine(kept.engine, [Prompted((1, 500, 600), (0,))], Sampling(0, 6, 49152, (), ()))
    return list(rollout.logprobs)


def measure(way: str, folder: Path) -> tuple[float, int, list[float]]:
    """The median seconds; the peak memory of all three processes, in rounds of its own; and what the engine says."""
    with ranks(2) as trainers, spawned([None]) as (engine,):
        on_all(trainers, start_trainer, folder)
        engine.call(start_engine, folder, way == PEER)
        everyone, seconds, peak = [*trainers, engine], [], 0
        resting = held(everyone)
        if way == PEER:
            on_all(everyone, prepare_peer, folder, free_port())
        else:
            on_all(everyone, prepare_ours, free_address(), way)
        for version in range(WARM_UP + ROUNDS + WATCHED):
            on_all(trainers, change_weights)
            start = time.monotonic() + 0.05
            for process in everyone:
                process.start(refit, version, start)
            while version >= WARM_UP + ROUNDS and not engine.finished():
                peak = max(peak, held(everyone))
            seconds.append(max(process.result() for process in everyone))
        return statistics.median(seconds[WARM_UP:-WATCHED]), peak - resting, engine.call(logprobs)


def main() -> None:
    print_machine()
    folder = locate(MODEL)
    results = {way: measure(way, folder) for way in ("direct", "staged", PEER)}
    assert len({tuple(found) for *_, found in results.values()}) == 1, "the engines ended with different weights"
    rows = [[way, f"{1e3 * seconds:.0f}", f"{extra / 2**20:.0f}"] for way, (seconds, extra, _) in results.items()]
    print_table(["Refit", "Milliseconds", "Extra peak memory, MiB"], rows)
    ratios = {way: results[PEER][0] / results[way][0] for way in ("direct", "staged")}
    print_verdicts([judged(f"{way}, faster than the peer", ratio, "x", at_least=3) for way, ratio in ratios.items()])


if __name__ == "__main__":
    main()
