"""A trainer rank's peak resident memory with `trainer.cp=4` and with `trainer.ep=4`, beside that of one rank.

python benchmarks/parallel_memory.py [--tokens 32000] [--experts 64]
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from base import judged, print_machine, print_table, print_verdicts

from shardwise.rl.records.datum import Datum
from tests.support import memory, models
from tests.support.processes import run_ranks
from tests.trainer.test_learner import learner_for

# Freed tensors go back to the system at once, so resident memory follows what is alive.
os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)

# Qwen3's proportions, at a width that a CPU can take, and with fewer KV heads than ranks.
DENSE = {"intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
# Nearly all of it is experts.
SPARSE = {"hidden_size": 256, "intermediate_size": 256}


def sample(tokens: int) -> list[Datum]:
    """Every token is trained."""
    return [Datum(np.random.default_rng(0).integers(46, size=tokens), np.arange(tokens) > 0)]


def rise_in_a_pass(folder: Path, tokens: int, **layout: int) -> int:
    """Activations alone: a short pass comes first, after which the weights and their gradients are there."""
    learner = learner_for(folder, **layout)
    learner.forward_backward(sample(600), "sft")
    with memory.resident_rise() as rise:
        learner.forward_backward(sample(tokens), "sft")
    return rise.bytes


def rise_in_training(folder: Path, small: Path, **layout: int) -> int:
    """From before the model is built until after a step: weights, gradients, moments, gathered layers, activations."""

    def train(model: Path) -> None:
        learner = learner_for(model, micro_batch_tokens=256, **layout)
        data = [Datum(np.roll(each.tokens, shift), each.weights) for each in sample(256) for shift in range(4)]
        learner.forward_backward(data, "sft")
        learner.optim_step(1e-6)

    train(small)  # imports and first uses are no part of it
    with memory.resident_rise() as rise:
        train(folder)
    return rise.bytes


def compare(title: str, measure, *arguments, **layouts: dict[str, int]) -> float:
    """Print the fullest rank's peak for one rank, and for each layout of four. Returns the last over the first."""
    peaks = {"one rank": max(run_ranks(1, measure, *arguments))}
    for name, layout in layouts.items():
        peaks[f"four ranks, {name}"] = max(run_ranks(4, measure, *arguments, **layout))
    print_table([title, "Fullest rank, MiB"], [[name, f"{peak / 2**20:.0f}"] for name, peak in peaks.items()])
    first, *_, last = peaks.values()
    return last / first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_000)
    parser.add_argument("--experts", type=int, default=64)
    options = parser.parse_args()
    print_machine()
    with TemporaryDirectory() as scratch:
        dense, sparse, small = (Path(scratch, name) for name in ("dense", "sparse", "small"))
        models.save_tiny("qwen3", dense, **DENSE)
        models.save_tiny("mixtral", sparse, **SPARSE, num_local_experts=options.experts)
        models.save_tiny("mixtral", small, num_local_experts=4)
        of_experts = compare(f"{options.experts} experts", rise_in_training, sparse, small, FSDP2={}, ep={"ep": 4})
        of_activations = compare(f"{options.tokens:,} tokens", rise_in_a_pass, dense, options.tokens, cp={"cp": 4})
    print_verdicts(
        [
            judged("Peak with `trainer.ep=4`, over one rank's", of_experts, "", at_most=1 / 3),
            judged("Activations with `trainer.cp=4`, over one rank's", of_activations, "", at_most=1 / 3),
        ]
    )


if __name__ == "__main__":
    main()
