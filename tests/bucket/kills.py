"""Writers that are cheap to start and to kill, and a check that what they leave is whole."""

import os
import signal
import traceback
from functools import cache

import obstore  # noqa: F401  (so that each fork need not import it)
import torch

import shardwise
from shardwise import Publisher, Shard
from shardwise.weights.sync import publisher as publishing

COLUMNS = 1024


@cache
def _first_values(rows):
    return torch.randint(2**15, (rows, COLUMNS), dtype=torch.int16, generator=torch.Generator().manual_seed(0))


def values(rows, start, version):
    """They differ in every element between two starts, and in a few between two versions."""
    weights = _first_values(rows) + start
    weights.view(-1)[::499] += version
    return weights


def fork_writer(url, environment, rows, start, versions, rank=0, world_size=1):
    """Call it in a process that has used no store. The child pushes `versions` and ends; returns its id."""
    _first_values(rows)
    if pid := os.fork():
        return pid
    try:
        os.environ.update(environment)
        # A process group would give its ranks such a token, but is slow to make.
        publishing.launch_of_process_group = lambda _: str(start)
        part = torch.empty(rows // world_size, COLUMNS, dtype=torch.int16)
        state = {"weights": Shard(part, (rows, COLUMNS), (rank * len(part), 0))}
        options = {"delta": True, "full_every": 3, "budget": "8MiB"}
        with Publisher(state, url, rank=rank, world_size=world_size, **options) as publisher:
            for version in versions:
                part.copy_(values(rows, start, version).chunk(world_size)[rank])
                publisher.push(version)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def was_killed(pid):
    """Wait for a writer. It must not have failed by itself."""
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


class Witness:
    """A reader that checks every element."""

    def __init__(self, url, rows):
        self._weights = torch.empty(rows, COLUMNS, dtype=torch.int16)
        self.subscriber = shardwise.Subscriber({"weights": self._weights}, url)

    def newest(self):
        """The start and the version that the store has."""
        version, rows = self.subscriber.pull(timeout=0).version, len(self._weights)
        start = int(self._weights[0, 1] - _first_values(rows)[0, 1])
        assert torch.equal(self._weights, values(rows, start, version)), f"version {version} of start {start} is torn"
        return start, version
