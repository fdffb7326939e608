"""An episode whose turns bring images, for any engine, judged by plain transformers."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from shardwise.rl.data.images import decode
from shardwise.rl.model.files import read_facts
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.requests import Request, Sampling
from tests.support.replies import serve


def picture_mark(vision):
    """What stands for an image in a prompt's text."""
    return getattr(vision.processor, "boi_token", "<|vision_start|><|image_pad|><|vision_end|>")


def image_arguments(model, vision, tokens, files):
    """What plain transformers takes beside the tokens, as its processor would give it."""
    pixels = dict(vision.processor.image_processor([list(map(decode, files))], return_tensors="pt")) if files else {}
    pixels.pop("num_crops", None)
    name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    return pixels | {name: (tokens == model.config.image_token_id).int()}


def png(seed, size):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)).save(file, "png")
    return file.getvalue()


def check_turns_with_images(engine, folder, tolerance):
    """Returns each turn's prompt length. The last is the one before it with another first image of the same size."""
    vision, facts = Vision(folder, {}), read_facts(Path(folder))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    sampling = Sampling(1.0, 4, facts.vocabulary, (), (), facts.placeholder_ids)

    @torch.no_grad()
    def reply_to(prompt, images, turn):
        (reply,) = serve(engine, [Request(as_ids(prompt), turn, sampling, images)], turn)
        tokens = torch.tensor([reply.prompt + reply.response])
        logits = model(tokens, **image_arguments(model, vision, tokens, images)).logits[0, len(prompt) - 1 : -1]
        logits[:, [*sampling.banned, *range(sampling.vocabulary, logits.shape[1])]] = -torch.inf
        expected = logits.log_softmax(1)[range(len(reply.response)), reply.response]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
        return list(reply.prompt + reply.response)

    context, images, lengths = [], (), []
    for turn, new in enumerate([(), (png(0, (56, 112)),), (), (png(1, (140, 84)), png(2, (56, 56)))]):
        images += new
        prompt = context + vision.expand(f"see {picture_mark(vision) * len(new)}?", new)
        context = reply_to(prompt, images, turn)
        lengths.append(len(prompt))
    reply_to(prompt, (png(3, (56, 112)), *images[1:]), 4)
    return lengths
