"""Kill both ranks at 200 random moments of their saves, and check every checkpoint that is left."""

import tempfile
from pathlib import Path

from base import print_machine

from tests.checkpoint.kills import kill_many

if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        left = kill_many(Path(folder), 200)  # raises at the first checkpoint that is lost, damaged or mixed
    print(f"{left.total()} kills, and no checkpoint lost or half-read. They left: {dict(left)}")
