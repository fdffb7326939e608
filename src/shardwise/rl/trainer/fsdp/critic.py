"""The critic: a trained model like the policy, whose passes give values where the policy's give log-probabilities."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.rl.model import value_head
from shardwise.rl.trainer.fsdp.forward import Forward
from shardwise.rl.trainer.fsdp.models import TrainedModel
from shardwise.weights.checkpoint.load import load


class ValueForward(Forward):
    """Gives each trained token the value of the state before it, and an entropy of 0."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._after_head = torch.nn.Identity()  # whatever the model does to its logits, a value has no part in it

    def _of_states(self, states: Tensor, score: object) -> tuple[Tensor, Tensor]:
        values = value_head.values(self._model, states)
        return values, torch.zeros_like(values)


class CriticModel(TrainedModel):
    forward_class = ValueForward

    def load(self) -> None:
        """From its model's files. What they lack of the head is 0, so that every value starts at 0."""
        folder, head = Path(self._setup.model.path), self.model.get_submodule(value_head.NAME)
        absent = dict(head.named_parameters(value_head.NAME)).keys() - value_head.stored_in(folder, self.model)
        for parameter in head.parameters():
            parameter._local_tensor.detach().zero_()
        load(self.model, folder, budget=self._setup.budget, rename=lambda name: None if name in absent else name)

    def _on_meta(self, dtype: torch.dtype) -> Any:
        model = super()._on_meta(dtype)
        value_head.attach(model)
        return model
