import argparse
import logging
from typing import Any

from shardwise.base.sizes import DEFAULT_BUDGET, parse_budget
from shardwise.errors import InputError

log = logging.getLogger(__name__)


def add_to(commands: Any) -> None:
    summary = "write a checkpoint as a Hugging Face model folder"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", help="a path or URL; of a run, its newest checkpoint")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, or its URL")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="default: float32"
    )
    parser.add_argument("--budget", default=DEFAULT_BUDGET, help=f"limit on the buffers; default: {DEFAULT_BUDGET}")
    parser.add_argument(
        "--file-size", help="start a new weights file after this; default: the original's files in its dtype, else 5GB"
    )
    parser.add_argument(
        "--model", help="hub name, folder or URL with the tokenizer, configs and base weights; default: the run's"
    )
    parser.add_argument("--merge", action="store_true", help="of a LoRA run: the whole model, and not the adapter")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from shardwise.journal.checkpoints import of_run
    from shardwise.journal.folder import CONFIG
    from shardwise.weights.checkpoint.places import Url, place_of, store_failures
    from shardwise.weights.store import check_place

    check_place(options.model or "", "--model")
    checkpoint, out = place_of(options.source, "RUN_OR_CHECKPOINT"), place_of(options.out, "OUT")
    budget = parse_budget(options.budget)
    file_bytes = parse_budget(options.file_size) if options.file_size else None
    if not isinstance(checkpoint, Url):
        checkpoint = checkpoint.absolute()
    with store_failures():
        is_run = (checkpoint / CONFIG).is_file()
    if is_run:
        if not (saved := of_run(checkpoint)):
            raise InputError(f"the run {checkpoint} has no checkpoint yet")
        checkpoint = saved[max(saved)]

    from shardwise.run.export import ExportOptions, export

    chosen = ExportOptions(options.dtype, budget, file_bytes, options.model, options.merge)
    export(checkpoint, out, chosen)
    log.info("exported %s", checkpoint)
    print(options.out)
