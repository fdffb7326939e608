"""The figures of one GPU, with a random-weight model of Qwen2.5-1.5B's shape in bf16. It needs no network.

Each part runs in a process of its own, with a time limit, and prints its results at once. With no accelerator it
rehearses on a tiny model, and its figures mean nothing.
"""

import argparse
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}


class Part(NamedTuple):
    function: str  # takes the model's folder, and whether to rehearse
    most_seconds: int


PARTS = {
    "model": Part("gpu_model:write", 60),
    "sync": Part("gpu_sync:measure", 60),
    "decoding": Part("gpu_compute:decoding", 90),
    "training": Part("gpu_compute:training", 90),
    "step": Part("gpu_step:measure", 180),
}


def run_part(part: str, folder: Path) -> None:
    from shardwise.weights import device

    pkgutil.resolve_name(PARTS[part].function)(folder, device.count() == 0)


def succeeds(part: str, folder: str) -> bool:
    """Run a part in another process. It is ended at its limit, with all that it has started."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **ENVIRONMENT}
    started, command = time.monotonic(), [sys.executable, __file__, part, "--in-folder", folder]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            outcome = "failed" if process.wait(PARTS[part].most_seconds) else "done"
        except subprocess.TimeoutExpired:
            outcome = "stopped"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    print(f"\n{part}: {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return outcome == "done"


def main() -> int:
    measured = [part for part in PARTS if part != "model"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(measured)}; by default all")
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    if options.in_folder:
        run_part(options.parts[0], options.in_folder)
        return 0
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        if not succeeds("model", folder):
            return 1
        outcomes = [succeeds(part, folder) for part in options.parts or measured]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
