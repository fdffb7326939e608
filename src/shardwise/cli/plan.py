import argparse
import json
from typing import Any

from shardwise.base.sizes import parse_budget
from shardwise.config import checks, parsing
from shardwise.config.sources import sources_of


def add_to(commands: Any) -> None:
    summary = "say whether a run will fit, and what its sync will cost, from the model's config.json"
    parser = commands.add_parser("plan", help=summary, description=summary)
    parser.add_argument("settings", nargs="*", help="as for `shardwise train`; data.train may be left out")
    parser.add_argument("--json", action="store_true", help="print an object, with every link")
    parser.add_argument("--bandwidth", default="25GB", help="bytes a second to and from each rank; default: 25GB")
    parser.add_argument("--device-memory", help="such as 80GB, for a verdict, and else a layout that fits")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    values = parsing.read_arguments(options.settings)
    config = parsing.build(values, needs_data=False)
    has_data = any(source.config.data.train for source in sources_of(config).values())
    checks.check_model_path(config)
    bandwidth = parse_budget(options.bandwidth.removesuffix("/s"))
    memory = parse_budget(options.device_memory) if options.device_memory else None
    from shardwise.cli.forecast.summary import as_text, forecast

    found = forecast(config, has_data=has_data, bandwidth=bandwidth, device_memory=memory)
    print(json.dumps(found) if options.json else as_text(found))
