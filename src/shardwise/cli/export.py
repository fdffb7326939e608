import argparse
import logging
from pathlib import Path
from typing import Any

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import InputError, refuse_url
from shardwise.journal.checkpoints import CHECKPOINTS, on_disk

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
    parser.add_argument(
        "--file-size", help="start a new weights file after this; default: the original's files in its dtype, else 5GB"
    )
    parser.add_argument(
        "--model", help="hub name or folder to take tokenizer, configs and base weights from; default: the run's"
    )
    parser.add_argument("--merge", action="store_true", help="of a LoRA run: the whole model, and not the adapter")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    for name, given in (("RUN_OR_CHECKPOINT", options.source), ("OUT", options.out), ("--model", options.model or "")):
        refuse_url(given, name)
    budget = parse_budget(options.budget)
    file_bytes = parse_budget(options.file_size) if options.file_size else None
    checkpoint = options.source.expanduser().absolute()
    if (checkpoint / "config.yaml").exists():
        if not (saved := on_disk(checkpoint / CHECKPOINTS)):
            raise InputError(f"the run {checkpoint} has no checkpoint yet")
        checkpoint = saved[max(saved)]

    from shardwise.run.export import ExportOptions, export

    chosen = ExportOptions(options.dtype, budget, file_bytes, options.model, options.merge)
    export(checkpoint, options.out.expanduser(), chosen)
    log.info("exported %s", checkpoint)
    print(options.out)
