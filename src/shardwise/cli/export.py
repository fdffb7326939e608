import argparse
import logging
from pathlib import Path
from typing import Any

from shardwise.errors import InputError
from shardwise.run.checkpoints import on_disk
from shardwise.sizes import DEFAULT_BUDGET, parse_budget

log = logging.getLogger(__name__)


def add_to(commands: Any) -> None:
    summary = "write a checkpoint as a Hugging Face model folder"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", type=Path, help="of a run, its newest checkpoint")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="default: float32"
    )
    parser.add_argument("--budget", default=DEFAULT_BUDGET, help=f"limit on the buffers; default: {DEFAULT_BUDGET}")
    parser.add_argument("--file-size", default="5GB", help="start a new weights file after this; default: 5GB")
    parser.add_argument(
        "--model", help="hub name or folder to take tokenizer, configs and base weights from; default: the run's"
    )
    parser.add_argument("--merge", action="store_true", help="of a LoRA run: the whole model, and not the adapter")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from shardwise.run.folder import CHECKPOINTS, MODEL

    budget, file_bytes = parse_budget(options.budget), parse_budget(options.file_size)
    checkpoint = options.source.expanduser().absolute()
    if (checkpoint / "config.yaml").exists():
        if not (saved := on_disk(checkpoint / CHECKPOINTS)):
            raise InputError(f"the run {checkpoint} has no checkpoint yet")
        checkpoint = saved[max(saved)]

    from shardwise.checkpoint.adapter import facts_of
    from shardwise.checkpoint.export import export
    from shardwise.model import files

    in_run = checkpoint.parent.name == CHECKPOINTS and (checkpoint.parent.parent / MODEL).is_dir()
    model = files.locate(options.model) if options.model else checkpoint.parent.parent / MODEL if in_run else None
    base = None
    if options.merge:
        if not (lora := facts_of(checkpoint)):
            raise InputError(f"--merge is for a LoRA run, and {checkpoint} holds a whole model")
        model = base = files.locate(options.model or lora.base)
    export(
        checkpoint,
        options.out.expanduser(),
        files.companions(model) if model else [],
        options.dtype,
        budget,
        file_bytes,
        base,
    )
    if model is None:
        log.warning("the export has no tokenizer, as the checkpoint is not in a run folder; name one with --model")
    log.info("exported %s", checkpoint)
    print(options.out)
