"""Decoding and training on one accelerator, against transformers and against what the device itself can do.

benchmarks/gpu.py calls these with a model's folder. A rehearsal runs them on a few tokens, and gives no verdict.
"""

import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from base import judged, print_table, print_verdicts

from shardwise.rl.algorithms.distribution import MODELS_OWN
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.generator.builtin.engine import BuiltinEngine
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.model.build import blocks, cache_bytes_a_token
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.requests import Sampling
from shardwise.rl.trainer.messages import TrainerSetup
from shardwise.rl.trainer.settings import OptimSettings, TrainerSettings
from shardwise.weights import device
from tests.support.replies import Prompted, Sampled, from_engine
from tests.support.trainers import OwnRank

_BUDGET = 256 << 20


def decoding(folder: str | Path, rehearse: bool) -> None:
    """256 different prompts of 64 to 512 tokens. A reply ends with a chance of 1 in 200 a token, or after 512."""
    on, config = device.select(0), transformers.AutoConfig.from_pretrained(folder)
    count, shortest, longest, most_new, mean_new = (8, 3, 12, 10, 6) if rehearse else (256, 64, 512, 512, 200)
    stream, vocabulary = random.Random(0), config.vocab_size
    prompts = [_tokens(stream, stream.randint(shortest, longest), vocabulary) for _ in range(count)]
    # Random weights make all ids about equally likely, so the number of those that end a reply sets its length.
    eos_ids = tuple(stream.sample(range(1, vocabulary), vocabulary // mean_new))
    sampling = Sampling(1.0, most_new, vocabulary, eos_ids, ())

    bandwidth = _copy_rate(on, 1 << (22 if rehearse else 32))
    rollouts, (cold, warm, woken), weight_bytes = _decode_with_ours(folder, prompts, sampling, on)
    tokens = sum(len(each.response) for each in rollouts)
    rows = [
        ["shardwise", tokens, warm],
        ["shardwise, recording its graphs again as after a sleep", tokens, woken],
        ["shardwise, the first call, which compiles and tries its kernels", tokens, cold],
    ]
    _free()
    their_tokens, their_seconds = _decode_with_transformers(folder, prompts, sampling, on)
    rows.append(["transformers' `generate`", their_tokens, their_seconds])
    _free()

    # Each step reads the weights once, and every row's keys and values.
    steps = max(len(each.response) for each in rollouts)
    cached_tokens = sum(sum(range(len(each.prompt), len(each.prompt + each.response))) for each in rollouts)
    itemsize = device.compute_dtype("auto", on).itemsize
    limit = (steps * weight_bytes + cached_tokens * cache_bytes_a_token(config, itemsize)) / bandwidth
    print_table(
        [f"Decoding {count} sequences", "Tokens", "Seconds", "Tokens a second"],
        [[name, str(drawn), f"{seconds:.3g}", f"{drawn / seconds:.0f}"] for name, drawn, seconds in rows],
    )
    print(
        f"\nAt the measured {bandwidth / 1e12:.3g} TB/s, reading the weights, keys and values takes {limit:.3g} s: "
        f"decoding reaches {limit / warm:.0%} of that limit, with the prompts' time included."
    )
    speed_up = tokens / warm / (their_tokens / their_seconds)
    if not rehearse:
        print_verdicts([judged("Decoding, against `generate`", speed_up, "x", at_least=5)])


def training(folder: str | Path, rehearse: bool) -> None:
    """Whole updates, with AdamW's step, on 32 samples of 256 + 1,792 tokens that share nothing."""
    on, config = device.select(0), transformers.AutoConfig.from_pretrained(folder)
    count, prompt_length, length = (4, 8, 32) if rehearse else (32, 256, 2048)
    stream = random.Random(0)
    weights = [0.0] * prompt_length + [1 / (count * (length - prompt_length))] * (length - prompt_length)
    data = [
        Datum(_tokens(stream, length, config.vocab_size), weights, advantages=stream.choice((-1.0, 1.0)))
        for _ in range(count)
    ]

    peak = _matmul_rate(on, 64 if rehearse else 8192)
    print(f"\nA bf16 matrix product runs at {peak / 1e12:.3g} TFLOP/s. Work that is done twice is counted once.")
    print_table(["Training", "Tokens a second", "TFLOP/s", "Share of that rate"], [])
    shares = []
    with _one_rank(on):
        for name, settings in {
            "no checkpointing": TrainerSettings(micro_batch_tokens=4 * length, gradient_checkpointing=False),
            "the defaults, with checkpointing": TrainerSettings(micro_batch_tokens=2 * length),
        }.items():
            seconds, operations = _train(folder, settings, data, on)
            _free()
            rate = operations / seconds
            shares.append(rate / peak)
            name = f"{name}, {settings.micro_batch_tokens} tokens a pass"
            print(f"| {name} | {count * length / seconds:.0f} | {rate / 1e12:.3g} | {shares[-1]:.0%} |", flush=True)
    if not rehearse:
        print_verdicts([judged("Training without checkpointing, of the bf16 rate", 100 * shares[0], "%", at_least=35)])


def _decode_with_ours(
    folder: str | Path, prompts: list[tuple[int, ...]], sampling: Sampling, on: torch.device
) -> tuple[list[Sampled], list[float], int]:
    """The samples; the seconds of the first call, of the next, and of one that has no graphs; the weights' bytes."""
    longest = max(map(len, prompts)) + sampling.max_new_tokens
    model, settings = ModelSettings(str(folder)), GeneratorSettings()
    setup = GeneratorSetup(model, settings, LoraSettings(), "g", [0], _BUDGET, longest, files=WeightFiles())
    engine = BuiltinEngine(setup, tokenizer=None)  # only stop strings need one
    requests, rollouts = [Prompted(prompt, (seed,)) for seed, prompt in enumerate(prompts)], []

    def generate() -> None:
        rollouts[:] = from_engine(engine, requests, sampling)

    seconds = [_seconds(generate, on), _seconds(generate, on)]
    engine.decoder.release()
    seconds.append(_seconds(generate, on))
    return rollouts, seconds, engine.memory_holders()[0].nbytes


def _decode_with_transformers(
    folder: str | Path, prompts: list[tuple[int, ...]], sampling: Sampling, on: torch.device
) -> tuple[int, float]:
    """The tokens up to each reply's end, and the seconds, for one batch that is padded on the left."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=device.compute_dtype("auto", on)).to(on)
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=0, eos_token_id=list(sampling.eos_ids), pad_token_id=0
    )
    width, outputs = max(map(len, prompts)), []
    ids = torch.tensor([(0,) * (width - len(each)) + each for each in prompts], device=on)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=on)

    def generate(most_new: int) -> None:
        outputs[:] = [model.generate(ids, attention_mask=mask, max_new_tokens=most_new)]

    torch.manual_seed(0)
    generate(4)
    seconds = _seconds(lambda: generate(sampling.max_new_tokens), on)
    eos_ids, tokens = set(sampling.eos_ids), 0
    for reply in outputs[0][:, width:].tolist():
        tokens += next((length for length, token in enumerate(reply, 1) if token in eos_ids), len(reply))
    return tokens, seconds


def _train(folder: str | Path, settings: TrainerSettings, data: list[Datum], on: torch.device) -> tuple[float, int]:
    """The median seconds of an update, and the operations that it needs."""
    with tempfile.TemporaryDirectory() as scratch:
        sections = ModelSettings(str(folder)), settings, OptimSettings(), AlgorithmSettings(), LoraSettings()
        rank = OwnRank(TrainerSetup(*sections, MODELS_OWN, scratch, _BUDGET))

        def update() -> None:
            rank.forward_backward(data)
            rank.optim_step(1e-6)

        seconds = _median_seconds(update, on, 3)
    return seconds, sum(_operations(rank.sharded.model, datum) for datum in data)


def _operations(model: transformers.PreTrainedModel, datum: Datum) -> int:
    """Forward and backward: 6 for each use of a weight, and the two products of causal attention."""
    config, length, trained = model.config, len(datum) - 1, int((datum.weights != 0).sum())
    in_layers = sum(each.numel() for block in blocks(model) for each in block.parameters() if each.ndim > 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = config.num_hidden_layers * config.num_attention_heads * width * length * length
    return 6 * (in_layers * length + model.get_output_embeddings().weight.numel() * trained + attention)


def _copy_rate(on: torch.device, nbytes: int) -> float:
    """Bytes read and written in a second."""
    source = torch.randint(256, (nbytes,), dtype=torch.uint8, device=on)
    target = torch.empty_like(source)
    return 2 * nbytes / _median_seconds(lambda: target.copy_(source), on, 9)


def _matmul_rate(on: torch.device, side: int, products: int = 10) -> float:
    """On random numbers, as zeros would run faster."""
    left, right = torch.randn(2, side, side, device=on).bfloat16()
    return 2 * side**3 * products / _median_seconds(lambda: [left @ right for _ in range(products)], on, 5)


def _median_seconds(action: Callable[[], object], on: torch.device, rounds: int) -> float:
    action()
    return statistics.median(_seconds(action, on) for _ in range(rounds))


def _seconds(action: Callable[[], object], on: torch.device) -> float:
    device.synchronize({on} - {device.HOST})
    start = time.perf_counter()
    action()
    device.synchronize({on} - {device.HOST})
    return time.perf_counter() - start


def _tokens(stream: random.Random, count: int, vocabulary: int) -> tuple[int, ...]:
    return tuple(stream.choices(range(vocabulary), k=count))


def _free() -> None:
    gc.collect()
    device.return_freed_memory()


@contextmanager
def _one_rank(on: torch.device):
    dist.init_process_group(device.collective_backend(on), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
