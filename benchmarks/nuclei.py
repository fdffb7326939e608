"""Training with top-p on open-ended prompts: the gap to the generator, the bytes kept, and the error on stale samples.

python benchmarks/nuclei.py [--top-p 0.8] [--tokens 32]
"""

import argparse
import tempfile

import numpy as np
import torch
import transformers
from base import MODEL, judged, print_machine, print_table, print_verdicts

import shardwise
from shardwise.rl.records.choices import MOST_LISTED

PROMPTS = [
    "Write the start of a strange story.",
    "What is 17 + 25? Explain.",
    "Name some things that are blue.",
    "Write a Python function that reverses a list.",
]


@torch.no_grad()
def logits_of(model, data: list[shardwise.Datum]) -> torch.Tensor:
    """At the trained tokens, by plain transformers."""
    rows = [model(torch.tensor(each.tokens[None, :-1]).long()).logits[0, each.weights[1:] != 0] for each in data]
    return torch.cat(rows)


def of_trained(data: list[shardwise.Datum], arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.tensor(np.concatenate([array[each.weights != 0] for each, array in zip(data, arrays, strict=True)]))


def within(logits: torch.Tensor, outside: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    outside = outside.scatter(1, targets, False)
    return logits.masked_fill(outside, -torch.inf).log_softmax(1).gather(1, targets)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--top-p", type=float, default=0.8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-5)
    options = parser.parse_args()
    print_machine()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    cut = transformers.TopPLogitsWarper(options.top_p)

    with tempfile.TemporaryDirectory() as folder:
        config = {"model.path": options.model, "model.dtype": "float32", "run.dir": folder, "reward": "none"}
        config |= {"rollout.top_p": options.top_p, "rollout.max_new_tokens": options.tokens}
        with shardwise.Session(config | {"trainer.gradient_checkpointing": False}) as session:
            groups = session.rollout(PROMPTS, n=4).result()
            data = [datum for group in groups for at, each in enumerate(group) for datum in each.data((-1.0) ** at)]
            outside = cut(None, logits_of(model, data)).isinf()
            gap = session.forward_backward(data).metrics["logprob_gap"]
            session.optim_step(options.lr)
            ours = of_trained(data, session.forward(data))
            session.save(1)
        shardwise.load(model, f"{folder}/checkpoints/step-1")

    targets, logits = of_trained(data, [each.tokens for each in data]).long()[:, None], logits_of(model, data)
    exact = within(logits, outside, targets)
    others = {
        "The update's own change": of_trained(data, [each.rollout_logprobs for each in data]),
        "shardwise": ours,
        "Top-p taken again in the trainer": within(logits, cut(None, logits).isinf(), targets),
        "No mask in the trainer": within(logits, torch.zeros_like(outside), targets),
    }
    errors = {name: (each - exact).abs() for name, each in others.items()}
    rows = [[name, f"{each.mean():.2g}", f"{each.max():.2g}"] for name, each in errors.items()]
    print_table(["After an update, against the sampler's whole sets", "Mean difference", "Largest"], rows)

    nuclei = [each.nuclei for datum in data for each in datum.choices]
    sizes, kept = np.concatenate([each.sizes for each in nuclei]), sum(part.nbytes for each in nuclei for part in each)
    print(f"\n{len(sizes)} tokens; the widest nucleus has {sizes.max()} ids, and {(sizes > MOST_LISTED).mean():.1%}")
    print(f"have over {MOST_LISTED}. Bytes a token: {kept / len(sizes):.1f}; all ids would take {4 * sizes.mean():.1f}")
    print_verdicts([judged("logprob_gap", gap, "", at_most=1e-4)])


if __name__ == "__main__":
    main()
