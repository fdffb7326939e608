"""Kill both ranks at random moments of their saves, and check every checkpoint that is left."""

import argparse
import os
import tempfile
from pathlib import Path

from base import print_machine

from tests.checkpoint.kills import kill_many
from tests.support import store

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", action="store_true", help="save to an S3 server on loopback, and not to the disk")
    parser.add_argument("--kills", type=int, default=200)
    options = parser.parse_args()
    print_machine()
    # Each raises at the first checkpoint that is lost, damaged or mixed.
    with tempfile.TemporaryDirectory() as folder:
        if options.store:
            with store.server() as port:
                os.environ.update(store.environment(port))
                left = kill_many(Path(folder), options.kills, store.new_url())
        else:
            left = kill_many(Path(folder), options.kills)
    print(f"{left.total()} kills, and no checkpoint lost or half-read. They left: {dict(left)}")
