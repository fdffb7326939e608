"""A reward model: a sequence classifier of transformers, causal or not."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from shardwise.errors import InputError
from shardwise.rl.model.build import on_meta
from shardwise.rl.records.arrays import Ids
from shardwise.weights import device


def classifier_on_meta(folder: str | Path, dtype: torch.dtype) -> Any:
    """The classifier with no memory yet. Raises if transformers has none for the folder's model."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"cannot read the reward model's config in {folder}: {error}") from None
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no sequence classifier for the {config.model_type} model in {folder}")
    return on_meta(folder, dtype, config, transformers.AutoModelForSequenceClassification).requires_grad_(False)


def classify(model: Any, sequences: Sequence[Ids], on: torch.device, token_types: Sequence[Ids] = ()) -> Tensor:
    """The first logit for each sequence, as if the model had been given it alone."""
    config = model.config.get_text_config()
    own_padding = config.pad_token_id
    padding = own_padding
    if padding is None or padding < 0:
        # A causal classifier reads its logit at the last token that is not padding, so this id must end no row.
        padding = min(set(range(len(sequences) + 1)) - {int(tokens[-1]) for tokens in sequences})
    lengths = np.array([len(tokens) for tokens in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    rows = np.full(mask.shape, padding, np.int64)
    rows[mask] = np.concatenate(sequences)
    inputs = {"input_ids": torch.from_numpy(rows), "attention_mask": torch.from_numpy(mask).long()}
    if token_types:
        types = np.zeros_like(rows)
        types[mask] = np.concatenate(token_types)
        inputs["token_type_ids"] = torch.from_numpy(types)
    config.pad_token_id = padding
    try:
        logits: Tensor = model(**{name: device.upload(each, on) for name, each in inputs.items()}).logits
    finally:
        config.pad_token_id = own_padding
    return logits[:, 0].float()
