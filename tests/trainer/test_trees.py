"""On a tree of spans, the gradient is that of each branch alone, while what branches share is computed once."""

import io
import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

from shardwise.errors import InputError
from shardwise.rl.algorithms.settings import AlgorithmSettings
from shardwise.rl.data.settings import RolloutSettings
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.trajectory import Span, Trajectory
from shardwise.run.update import update_policy
from tests.support.episodes_with_images import image_arguments, picture_mark
from tests.support.hybrids import HYBRIDS, in_small_pieces
from tests.support.models import WITH_VISION
from tests.support.processes import run_ranks
from tests.trainer.test_learner import DISTRIBUTION, learner_for


def pictures(folder):
    """The tokens and the file of each. Two have equal tokens."""
    vision, made = Vision(folder, {}), []
    for size, colour in (((56, 56), "red"), ((56, 56), "blue"), ((56, 112), "green")):
        Image.new("RGB", size, colour).save(file := io.BytesIO(), "png")
        made.append((vision.expand(picture_mark(vision), [file.getvalue()]), file.getvalue()))
    return made


def random_tree(rng, images):
    """Few ids, so that separate spans often begin alike. Some leaves are not sampled."""
    spans = []
    for index in range(rng.randint(2, 9)):
        parent = rng.randrange(max(0, index - 3), index) if index and rng.random() < 0.9 else None
        tokens = [rng.randrange(5, 8) for _ in range(rng.randint(1, 4))]
        if parent is not None and rng.random() < 0.6:
            spans.append(Span(parent, index, tokens, [0.0] * len(tokens)))
        elif images and rng.random() < 0.7:
            placeholders, file = rng.choices(images, (2, 2, 1))[0]
            spans.append(Span(parent, index, [5, *placeholders], images=(file,)))
        else:
            spans.append(Span(parent, index, tokens))
    spans.append(Span(len(spans) - 1, len(spans), [9], [0.0]))
    return Trajectory(spans, [], 0.0, "eos")


def plain_gradient(model, vision, trajectories, advantages):
    """Each sampled span alone after its ancestors. Also the distinct prefixes that they need."""
    model.zero_grad()
    prefixes = set()
    for trajectory, advantage in zip(trajectories, advantages, strict=True):
        for index, span in enumerate(trajectory.spans):
            if not span.sampled:
                continue
            path = [trajectory.spans[at] for at in trajectory.path(index)]
            ids, inputs = torch.tensor([[token for each in path for token in each.tokens.tolist()]]), {}
            if files := [file for each in path for file in each.images]:
                inputs = image_arguments(model, vision, ids, files)
            logits = model(ids, **inputs).logits[0, -len(span.tokens) - 1 : -1, : DISTRIBUTION.vocabulary]
            loss = torch.nn.functional.cross_entropy(
                logits / DISTRIBUTION.temperature, ids[0, -len(span.tokens) :], reduction="sum"
            )
            (loss * advantage / trajectory.length / len(trajectories)).backward()
            placeholder = getattr(model.config, "image_token_id", None)
            read = [(token, token == placeholder and each.images) for each in path for token in each.tokens.tolist()]
            prefixes |= {tuple(read[:end]) for end in range(1, len(read))}
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}, len(prefixes)


def compare_random_trees(folder, with_images, seeds, **layout):
    algorithm = AlgorithmSettings(aggregation="seq-mean-token-mean")
    learner, config = (
        learner_for(folder, algorithm=algorithm, **layout),
        SimpleNamespace(algorithm=algorithm, rollout=RolloutSettings()),
    )
    kind = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
    model, vision, images = kind.from_pretrained(folder), Vision(folder, {}), pictures(folder) if with_images else []
    assert learner.sharded.forward.obstacle is None
    seen = {}
    learner.optimizer.step = lambda: seen.update(learner.gradient())
    for seed in seeds:
        rng = random.Random(seed)
        trajectories, advantages = [random_tree(rng, images) for _ in range(3)], [1.0, -0.7, 0.4]
        limit = rng.choice([25, 4096])
        learner.limit_micro_batches(limit)
        seen.clear()
        metrics = update_policy(learner, [trajectories], [advantages], config, 0.0).metrics
        wanted, prefixes = plain_gradient(model, vision, trajectories, advantages)
        for name, each in wanted.items():  # rounding grows with the largest element, also in the small ones
            atol = 1e-5 * max(1.0, each.abs().max().item())
            torch.testing.assert_close({name: seen[name]}, {name: each}, rtol=1e-4, atol=atol)
        assert metrics["tokens/trained"] == sum(each.length for each in trajectories)
        assert metrics["tokens/computed"] >= prefixes
        if limit == 4096 and learner.setup.trainer.ranks == 1:
            assert metrics["tokens/computed"] == prefixes
    if model.config.model_type == "qwen2_5_vl":
        with pytest.raises(InputError, match="datum 0: 4 of its tokens stand for images, and its images need 8"):
            learner.forward([Datum([*images[0][0], 5], [0] * 6 + [1], images=[images[2][1]])])


def compare_in_small_pieces(*arguments):
    with in_small_pieces():
        compare_random_trees(*arguments)


@pytest.mark.parametrize(
    ("architecture", "ranks", "seeds"),
    [
        ("llama", 1, range(20)),
        ("qwen2_5_vl", 1, range(8)),
        ("qwen2_5_vl", 2, range(8, 11)),
        *((architecture, 1, range(2)) for architecture in ("qwen3_5", "gemma3", "qwen3_next", "gpt_oss", "gemma2")),
        *(pytest.param(name, 2, range(2, 6), marks=pytest.mark.all_pairs) for name in (*HYBRIDS, "qwen3_5", "gemma3")),
    ],
)
def test_the_gradient_of_random_trees(tiny, architecture, ranks, seeds):
    run_ranks(ranks, compare_in_small_pieces, tiny(architecture), architecture in WITH_VISION, seeds)
