"""The settings that the Megatron back end cannot take, found with no heavy import."""

from shardwise.errors import InputError
from shardwise.rl.model.settings import LoraSettings
from shardwise.rl.trainer.settings import TrainerSettings


def check_settings(trainer: TrainerSettings, lora: LoraSettings) -> None:
    if trainer.backend != "megatron":
        if trainer.pp > 1:
            raise InputError("trainer.pp needs trainer.backend=megatron")
        return
    offload = trainer.offload
    unsupported = {
        "lora.rank": lora.rank,
        "trainer.cp": trainer.cp > 1,
        "trainer.replicas": trainer.replicas > 1,
        "trainer.offload.optimizer=disk": offload.optimizer == "disk",
        "trainer.offload.params": offload.params != "none",
        "trainer.offload.reference": offload.reference != "none",
    }
    if found := [key for key, is_set in unsupported.items() if is_set]:
        raise InputError(f"trainer.backend=megatron cannot be combined with {', '.join(found)}; fsdp can")
    for key, ways in (("trainer.tp", trainer.tp), ("trainer.ep", trainer.ep)):
        if trainer.ranks % (ways * trainer.pp):
            raise InputError(f"trainer.ranks must be a multiple of {key} times trainer.pp")
