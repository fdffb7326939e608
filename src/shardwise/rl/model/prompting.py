"""The renderer for a model: its tokenizer's, or for a vision-language model its processor's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.rl.data.prompts import Processor, Renderer
from shardwise.rl.data.settings import DataSettings
from shardwise.rl.model.files import ModelFacts


def make_renderer(folder: Path, facts: ModelFacts, data: DataSettings, image_options: Mapping[str, Any]) -> Renderer:
    if not facts.vision:
        return Renderer(facts.tokenizer, data)
    from shardwise.rl.model.vision import Vision

    vision = Vision(folder, image_options)
    template = vision.processor.chat_template
    if isinstance(template, dict):  # unlike a tokenizer, a processor takes no other for a row with tools
        template = template.get("default")
    facts.tokenizer.chat_template = template or facts.tokenizer.chat_template
    processor = Processor(vision.expand, facts.placeholder_ids, _adds_bos(vision.processor))
    return Renderer(facts.tokenizer, data, processor)


def _adds_bos(processor: Any) -> bool:
    try:
        tokens = processor(text=["a"])["input_ids"][0]
    except Exception:  # it takes no text without an image; most leave the choice to their tokenizer
        return True
    return bool(tokens[0] == processor.tokenizer.bos_token_id)
