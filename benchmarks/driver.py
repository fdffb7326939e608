"""What a large step's update costs the driver, in memory and in CPU time. The ranks answer without computing."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

from base import judged, print_machine, print_table, print_verdicts

from shardwise.run.update import update_policy
from tests.support import models
from tests.support.trainers import config_for, driven, long_groups, without_computing

SAMPLES, TOKENS = 16, 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("settings", nargs="*", help="such as algorithm.epochs=2")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder, without_computing():
        models.save_tiny("llama", Path(folder))
        config = config_for(folder, *options.settings)
        with driven(config) as trainer:

            def update(groups: list) -> float:
                start = time.process_time()
                update_policy(trainer, groups, [[1.0] * SAMPLES] * len(groups), config, 0.0)
                return time.process_time() - start

            groups = long_groups(options.prompts, SAMPLES, TOKENS)
            seconds = {count: update(groups[:count]) for count in (options.prompts // 10, options.prompts)}
            tracemalloc.start()
            update(groups)
            added = tracemalloc.get_traced_memory()[1] / (options.prompts * SAMPLES * TOKENS)
    rows = [
        [str(count), f"{each:.2f}", f"{1e9 * each / (count * SAMPLES * TOKENS):.0f}"] for count, each in seconds.items()
    ]
    print_table([f"Prompts, of {SAMPLES} samples of {TOKENS} tokens", "CPU seconds", "ns a token"], rows)
    print_verdicts([judged("Bytes a token beyond the trajectories", added, "", at_most=8)])


if __name__ == "__main__":
    main()
