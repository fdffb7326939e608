"""The variables that a run's vLLM reads as it starts."""

import fcntl
import itertools
import os
import re
from pathlib import Path
from typing import IO

from shardwise.errors import InputError
from shardwise.serving import NAME

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica's ranks are on one host; vLLM would ask a public DNS server
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # this process is its own already, and batches then repeat
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def set_variables(replica: str, *, batch_invariant: bool) -> IO[str]:
    """Returns an open file, which keeps others out of this replica's compile cache until it is closed."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if "VLLM_PLUGINS" in os.environ:
        os.environ["VLLM_PLUGINS"] += f",{NAME}"
    if batch_invariant:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    root = _usual_cache_root()
    try:
        folder, claim = _claim_folder(root / NAME, re.sub(r"\W+", "-", replica))
    except OSError as error:
        raise InputError(f"cannot write vLLM's cache in {root}: {error.strerror}; set VLLM_CACHE_ROOT") from None
    os.environ["VLLM_CACHE_ROOT"] = str(folder)
    return claim


def _usual_cache_root() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get("VLLM_CACHE_ROOT", caches / "vllm")).expanduser()


def _claim_folder(parent: Path, name: str) -> tuple[Path, IO[str]]:
    """The first such folder that no other run is using.

    Every replica is vLLM's rank 0, and would otherwise rewrite the index of compiled graphs while another reads it.
    """
    for number in itertools.count():
        folder = parent / f"{name}.{number}"
        folder.mkdir(parents=True, exist_ok=True)
        claim = (folder / ".lock").open("a")
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            claim.close()
            continue
        except OSError:
            pass  # this file system has no locks; the names still keep one run's replicas apart
        break
    return folder, claim
