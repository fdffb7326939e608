"""Turn exact token ids and their images into what vLLM takes as a prompt."""

import dataclasses
from typing import Any

from shardwise.errors import RunError
from shardwise.rl.data.images import decode
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import Ids, as_ids
from shardwise.rl.records.requests import Request


class Prompts:
    """vLLM would give each image its tokens itself, and ours have them already.

    So it is shown the images alone, and is then told where in our ids their tokens lie.
    """

    def __init__(self, renderer: Any, vision: Vision) -> None:
        self._renderer, self._vision = renderer, vision
        self._last: tuple[Request, Any] | None = None  # a group's requests follow each other

    def render(self, request: Request, begun: Ids) -> Any:
        """The request's prompt, followed by the tokens that its reply has already."""
        if not (self._last and self._last[0].prompt is request.prompt and self._last[0].images == request.images):
            self._last = request, self._render(request)
        prompt = self._last[1]
        return {**prompt, "prompt_token_ids": prompt["prompt_token_ids"] + begun.tolist()}

    def _render(self, request: Request) -> Any:
        if not request.images:
            return self._renderer.render_cmpl([{"prompt_token_ids": request.prompt.tolist()}])[0]
        self._vision.check_for_vllm("a request")
        processor = self._vision.processor
        image_token = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
        images_alone = {
            "prompt_token_ids": [image_token] * len(request.images),
            "multi_modal_data": {"image": list(map(decode, request.images))},
            "mm_processor_kwargs": self._vision.options,
        }
        (rendered,) = self._renderer.render_cmpl([images_alone])
        places, end = [], 0
        for place in rendered["mm_placeholders"]["image"]:
            tokens = as_ids(rendered["prompt_token_ids"][place.offset : place.offset + place.length])
            start = _find(tokens, request.prompt, end)
            places.append(dataclasses.replace(place, offset=start))
            end = start + place.length
        if (request.prompt == image_token).sum() != rendered["prompt_token_ids"].count(image_token):
            raise _other_tokens()
        return {**rendered, "prompt_token_ids": request.prompt.tolist(), "mm_placeholders": {"image": places}}


def _find(tokens: Ids, prompt: Ids, start: int) -> int:
    """Where `tokens` first come in `prompt`, from `start` on."""
    for offset in (prompt[start:] == tokens[0]).nonzero()[0] + start:
        if prompt[offset : offset + len(tokens)].tobytes() == tokens.tobytes():
            return int(offset)
    raise _other_tokens()


def _other_tokens() -> RunError:
    return RunError("vLLM gave a prompt's images other tokens than transformers did")
