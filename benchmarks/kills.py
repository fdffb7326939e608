"""Kill both ranks at 200 random moments of their saves, and check every checkpoint that is left."""

import argparse
import os
import tempfile
from pathlib import Path

from base import print_machine

from tests.checkpoint.kills import kill_many
from tests.support import store

KILLS = 200

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", action="store_true", help="save to an S3 server on loopback, and not to the disk")
    options = parser.parse_args()
    print_machine()
    # Each raises at the first checkpoint that is lost, damaged or mixed.
    with tempfile.TemporaryDirectory() as folder:
        if options.store:
            with store.server() as port:
                os.environ.update(store.environment(port))
                left = kill_many(Path(folder), KILLS, store.new_url())
        else:
            left = kill_many(Path(folder), KILLS)
    print(f"{left.total()} kills, and no checkpoint lost or half-read. They left: {dict(left)}")
