"""What a checkpoint of LoRA adapters says about them, and the files that peft expects."""

from typing import Any, ClassVar

import msgspec

EXTRA_KEY = "lora"


class AdapterFacts(msgspec.Struct, frozen=True):
    PREFIX: ClassVar[str] = "base_model.model."
    WEIGHTS: ClassVar[str] = "adapter_model.safetensors"
    CONFIG: ClassVar[str] = "adapter_config.json"

    rank: int
    alpha: float
    weights: dict[str, str]  # for each adapted module, the name of its weight in the model's files
    transposed: bool  # as GPT-2's are
    base: str = ""  # the model's hub name or folder

    def peft_config(self) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha.is_integer() else self.alpha,
            "target_modules": list(self.weights),
            "fan_in_fan_out": self.transposed,
            "bias": "none",
        }
