"""Start the Megatron back end on a rank. Megatron is imported only here, as that takes seconds."""

import logging
import warnings

import torch

from shardwise.errors import InputError
from shardwise.rl.trainer.backend import Learner
from shardwise.rl.trainer.messages import TrainerSetup


def start_megatron(setup: TrainerSetup) -> Learner:
    """The policy, with no weights yet. Every rank calls this, once it has its process group."""
    try:
        torch.cuda.current_device()
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"trainer.backend=megatron needs NVIDIA GPUs, and torch has none here ({error}); "
            "trainer.backend=fsdp runs anywhere, and their checkpoints are the same"
        ) from None
    # Each rank would say a dozen times that Transformer Engine is missing, and which of Megatron's calls are old.
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    from shardwise.rl.trainer.megatron.backend import MegatronPolicy

    return MegatronPolicy(setup)
