"""TRL's `DistillationTrainer` on the arguments of `shardwise train`, with all that costs it time turned off."""

import sys
from pathlib import Path

import datasets
import trl
from step_trl import Recorder, common_settings, rows_of, tokenizer_for

from shardwise.config.parsing import parse


def main() -> None:
    """The first argument is the number of samples in a micro-batch."""
    micro_batch, config = int(sys.argv[1]), parse(sys.argv[2:])
    assert config.rollout.n == 1, "this trainer samples each prompt once"
    settings = trl.DistillationConfig(
        **common_settings(config),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=config.rollout.prompts // micro_batch,
        max_completion_length=config.rollout.max_new_tokens,
        beta=1.0,  # the reverse KL, which ours estimates
        teacher_model_init_kwargs={"dtype": "float32"},
    )
    trl.DistillationTrainer(
        config.model.path,
        config.teacher.path,
        settings,
        datasets.Dataset.from_list(rows_of(config)),
        processing_class=tokenizer_for(config),
        callbacks=[Recorder(Path(config.run.dir, "metrics.jsonl"))],
    ).train()


if __name__ == "__main__":
    main()
