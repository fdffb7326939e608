"""A simulation, on metadata: a model of Kimi K2's size goes from 1,024 trainer ranks to 256 generator ranks."""

import json
import tempfile
import time
from pathlib import Path

import msgspec
import torch
from base import judged, print_machine, print_verdicts

from shardwise.cli.forecast.summary import forecast
from shardwise.cli.forecast.traffic import directory_of, forecast_traffic
from shardwise.config.parsing import build
from shardwise.run.footprint.layouts import Layouts, Outlines
from shardwise.weights.layout import Directory, Piece, plan
from tests.support import memory
from tests.support.processes import Process

MODEL = {
    **{"model_type": "deepseek_v3", "hidden_size": 7168, "num_hidden_layers": 61, "vocab_size": 163840},
    **{"n_routed_experts": 384, "n_shared_experts": 1, "moe_intermediate_size": 2048, "intermediate_size": 18432},
    **{"first_k_dense_replace": 1, "num_attention_heads": 64, "num_key_value_heads": 64, "n_group": 1, "topk_group": 1},
}
GENERATOR = {"generator.engine": "vllm", "generator.replicas": 16, "generator.tp": 16, "trainer.ranks": 1024}
LAYOUTS = {
    "8 x 128 hybrid, to whole experts": {"trainer.replicas": 8, "generator.engine_args": {"enable_expert_parallel": 1}},
    "8 x 128 hybrid, to sliced experts": {"trainer.replicas": 8},
    "1,024 shards, to whole experts": {"generator.engine_args": {"enable_expert_parallel": 1}},
}


def plan_of_a_rank(directory: bytes, pieces: bytes) -> tuple[float, int]:
    """From the bytes that the catalog sends."""
    wanted = msgspec.msgpack.decode(pieces, type=list[Piece])
    with memory.resident_rise() as rise:
        started = time.perf_counter()
        plan(msgspec.msgpack.decode(directory, type=Directory), wanted, 37)
        seconds = time.perf_counter() - started
    return seconds, rise.bytes


def measure(name: str, folder: Path) -> list[list[str]]:
    config = build(
        {"model.path": str(folder), "model.dtype": "bfloat16", "data.train": ["-"], **GENERATOR, **LAYOUTS[name]}
    )
    layouts = Layouts(Outlines.of(folder, config, torch.bfloat16), config)
    directory = msgspec.msgpack.encode(directory_of(layouts, layouts.policy.entries))
    with Process() as rank:
        pieces = msgspec.msgpack.encode(layouts.generator.pulled(37 % 16, layouts.policy.entries))
        seconds, rise = rank.call(plan_of_a_rank, directory, pieces)
    started = time.perf_counter()
    forecast(config, has_data=False, bandwidth=25 * 10**9, device_memory=80 * 10**9)
    answered = time.perf_counter() - started
    traffic = forecast_traffic(layouts)
    sent, parameters = traffic.sent, sum(each.numel() for each in layouts.policy.model.parameters())
    print(f"{name}: {parameters / 1e12:.2f}T parameters, and a directory of {len(directory) / 2**20:.1f} MiB")
    return [
        judged(f"{name}: a rank's plan", seconds, " s", at_most=2),
        judged(f"{name}: `shardwise plan`, after its imports", answered, " s", at_most=10),
        judged(f"{name}: a rank's memory", rise / 2**20, " MiB", at_most=1024),
        judged(f"{name}: bytes received, of those needed", sum(sent) / (16 * sum(traffic.held)), "", at_most=1),
        judged(f"{name}: busiest sender, of the mean", max(sent) * len(sent) / sum(sent), "", at_most=1.1),
    ]


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "config.json").write_text(json.dumps(MODEL))
        print_verdicts([row for name in LAYOUTS for row in measure(name, Path(temporary))])
