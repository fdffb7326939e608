"""An update of a sliding-window and of a recurrent model, packed and with `model.packing=false`.

The weights are random. The layers are those of Gemma 3 270M and Qwen3.5 0.8B, but there is only one period of their
pattern, and a vocabulary of 8,192 so that the head takes no larger a share of the work than in a full-size model.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from base import judged, print_machine, print_table, print_verdicts

from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.rl.workers.local import LocalProcess
from tests.support import models
from tests.support.trainers import config_for, driven

_COMMON = {"vocab_size": 8192, "head_dim": 256, "tie_word_embeddings": True}
MODELS = {
    "Sliding window": transformers.Gemma3TextConfig(
        **{"num_hidden_layers": 6, "hidden_size": 640, "intermediate_size": 2048},
        **{"num_attention_heads": 4, "num_key_value_heads": 1},
        sliding_window=128,  # gpt-oss's. Gemma's own 512 would hold a whole sample, and so cost nothing
        **_COMMON,
    ),
    "Recurrent": transformers.Qwen3_5TextConfig(
        **{"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3584},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
        **_COMMON,
    ),
}
WAYS = {"packed": "model.packing=true", "padded": "model.packing=false"}


def group(options: argparse.Namespace) -> list:
    """Replies whose lengths are spread evenly up to the longest, as sampled ones differ."""
    rng, ids, data = np.random.default_rng(0), len(models.tokenizer()), []
    prompt = Span(None, 0, rng.integers(ids, size=options.prompt))
    for length in np.linspace(options.reply / options.n, options.reply, options.n).astype(int):
        reply = Span(0, 0, rng.integers(ids, size=length), np.zeros(length))
        data += Trajectory([prompt, reply], [], 0.0, "eos").data(rng.normal(), weight=1e-3)
    return data


def measure(folder: Path, data: list, rounds: int) -> dict[str, tuple[float, int, float]]:
    """For each way, its best seconds, the tokens that it computed, and the gradient's norm. They take turns."""
    results = {}
    with ExitStack() as stack:
        trainers = {
            way: stack.enter_context(driven(config_for(folder, setting), LocalProcess)) for way, setting in WAYS.items()
        }
        for trainer in trainers.values():  # this also makes the optimizer's state
            trainer.forward_backward(data[:1])
            trainer.optim_step(0.0)
        for way, trainer in [*trainers.items()] * rounds:
            start = time.perf_counter()
            computed = trainer.forward_backward(data).metrics["tokens/computed"]
            norm = trainer.optim_step(0.0).grad_norm
            found = time.perf_counter() - start, computed, norm
            results[way] = min(results.get(way, found), found)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--reply", type=int, default=64, help="tokens of the longest")
    parser.add_argument("--n", type=int, default=8, help="replies")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print_machine()
    rows, verdicts = [], []
    for name, config in MODELS.items():
        with TemporaryDirectory() as folder:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            models.tokenizer().save_pretrained(folder)
            results = measure(Path(folder), group(options), options.rounds)
        for way, (seconds, computed, norm) in results.items():
            rows.append([f"{name}, {way}", str(computed), f"{seconds:.2f}", f"{norm:.5g}"])
        ratio = results["padded"][0] / results["packed"][0]
        verdicts.append(judged(f"{name}: speed, against padded rows", ratio, "x", at_least=3))
    print_table(["An update", "Tokens computed", "Seconds", "Gradient's norm"], rows)
    print_verdicts(verdicts)


if __name__ == "__main__":
    main()
