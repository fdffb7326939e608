"""What a vision-language model needs for its images: their tokens, their pixels and their positions."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from shardwise.base import extras
from shardwise.errors import InputError
from shardwise.rl.data.images import decode
from shardwise.rl.records.packing import Row

# In these, the tokens of an image see one another.
_IMAGES_BOTH_WAYS = ("gemma3",)
# These also attend to later tokens, each by rules of its own, which a packed row does not follow.
_OTHERWISE_BOTH_WAYS = ("gemma4", "gemma4_unified", "git", "molmo2", "molmo3", "paligemma")


class Vision:
    def __init__(self, folder: str | Path, options: Mapping[str, Any]) -> None:
        self._folder, self.options = folder, options

    @cached_property
    def processor(self) -> Any:
        """Without its video part, which would need torchvision."""
        extras.require("PIL", "vision", "a vision-language model")
        try:
            whole = transformers.PROCESSOR_MAPPING[type(self._config)]
            processor = _without_video(whole, self._folder).from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # a damaged file can raise anything
            raise InputError(f"model.path: cannot read the image processor in {self._folder}: {error}") from None
        if unknown := self.options.keys() - processor.image_processor.valid_kwargs.__annotations__.keys():
            raise InputError(f"model.image_options: this model's image processor has no setting {min(unknown)}")
        return processor

    @cached_property
    def _config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)

    def expand(self, text: str, images: Sequence[bytes]) -> list[int]:
        if not images:
            tokens: list[int] = self.processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            mark = self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))
            for token in {mark, getattr(self._config, "image_token_id", mark)}.intersection(tokens):  # Gemma has two
                name = self.processor.tokenizer.convert_ids_to_tokens(token)
                raise ValueError(f"it has the image token {name}, but no image")
            return tokens
        if self._config.model_type in _OTHERWISE_BOTH_WAYS:
            raise InputError(
                f"a {self._config.model_type} model attends both ways around an image, which runs do only for Gemma 3"
            )
        options = {"add_special_tokens": False, **self.options}
        return list(self.processor(text=[text], images=[list(map(decode, images))], **options)["input_ids"][0])

    def check_for_vllm(self, where: str) -> None:
        """Refuse images that attend both ways: only some of vLLM's attention back ends let them."""
        if self._config.model_type in _IMAGES_BOTH_WAYS:
            raise InputError(f"{where}: a {self._config.model_type} model's images need generator.engine=builtin")

    def inputs_for(self, model: Any, row: Row, images: Mapping[str, bytes]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The pixels of the row's images in their order, and each line's positions."""
        keys = row.images
        pixels = self._pixels(keys, images) if keys else {}
        taken = inspect.signature(type(model).forward).parameters
        inputs = {name: each for name, each in pixels.items() if name.startswith(("pixel_", "image_")) or name in taken}
        if "image_grid_thw" not in taken or not hasattr(model.base_model, "get_rope_index"):
            return inputs, [torch.arange(len(line.tokens)) for line in row.lines]

        grids, positions = dict(zip(keys, inputs.get("image_grid_thw", ()), strict=True)), []
        if earlier := sorted({key for line in row.lines for key in line.images} - grids.keys()):  # read in another turn
            grids |= dict(zip(earlier, self._pixels(earlier, images)["image_grid_thw"], strict=True))
        for line in row.lines:  # an image's tokens are placed by its rows and columns, on three axes
            tokens = torch.tensor(line.tokens, dtype=torch.int64)[None]
            found, _ = model.base_model.get_rope_index(
                tokens,
                mm_token_type_ids=(tokens == model.config.image_token_id).int(),
                image_grid_thw=torch.stack([grids[key] for key in line.images]) if line.images else None,
            )
            positions.append(found[:, 0])
        return inputs, positions

    def _pixels(self, keys: Sequence[str], images: Mapping[str, bytes]) -> Any:
        pictures = [[decode(images[key]) for key in keys]]
        return self.processor.image_processor(pictures, return_tensors="pt", **self.options)


def images_attending_both_ways(config: Any, row: Row) -> list[range]:
    """Where the row has images whose tokens see one another, as its paths count. Gemma 3 sets marks between two."""
    if config.model_type not in _IMAGES_BOTH_WAYS:
        return []
    images = []
    for line, shared in row.runs:
        is_image = np.asarray(row.lines[line].tokens[shared:]) == config.image_token_id
        edges = row.paths[line][shared] + np.flatnonzero(np.diff(is_image, prepend=False, append=False))
        images += [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
    return images


def _without_video(whole: Any, folder: str | Path) -> Any:
    kept = [name for name in whole.get_attributes() if name != "video_processor"]
    # transformers would look for the names of the stored settings in the constructor below.
    names = inspect.signature(whole.__init__).parameters.keys() - set(whole.get_attributes())
    stored = {name: value for name, value in whole.get_processor_dict(folder)[0].items() if name in names}

    def construct(self: Any, *parts: Any, **settings: Any) -> None:
        named = dict.fromkeys(whole.get_attributes()) | dict(zip(kept, parts, strict=False))
        whole.__init__(self, **(named | stored | settings))

    construct.__wrapped__ = whole.__init__  # type: ignore[attr-defined]
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: kept), "__init__": construct})
