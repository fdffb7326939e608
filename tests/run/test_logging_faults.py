"""A full disk, or no descriptor, while a run writes to its trackers or its terminal. And how a tracked run ends."""

import contextlib
import os
import resource
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from shardwise.config import parsing
from shardwise.errors import RunError
from shardwise.journal.folder import RunFolder
from shardwise.journal.journal import Journal
from shardwise.journal.progress import Display
from shardwise.journal.trackers import Trackers
from shardwise.rl.workers.preemption import PreemptedError
from tests.support.processes import Process


@contextlib.contextmanager
def journal_of(arguments):
    config = parsing.parse(arguments[1:])
    folder = RunFolder(Path(config.run.dir))
    try:
        with Journal(folder, Trackers(folder, config.run, {}), 3).open() as journal:
            journal.begin_after(0)
            yield journal
    finally:
        folder.lock.release()


def log_under_a_limit(arguments, limit):
    with journal_of(arguments) as journal:
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (3, before[1]))
        try:
            for step in range(1000):
                journal._trackers.log({"step": step, "loss": 1.0})
        finally:
            resource.setrlimit(limit, before)


@pytest.mark.parametrize(
    ("limit", "cause"), [(resource.RLIMIT_FSIZE, "File too large"), (resource.RLIMIT_NOFILE, "Too many open files")]
)
def test_tensorboard_that_cannot_write_names_the_place(runs, limit, cause):
    with Process() as process, pytest.raises(RunError, match=f"cannot write {runs.root}/run/tensorboard.*: {cause}"):
        process.start(log_under_a_limit, runs.arguments("run", "run.trackers=tensorboard"), limit).result(60)


def show_a_step_on_a_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
    sys.stderr = os.fdopen(2, "w", closefd=False)
    Display(3).step(defaultdict(int))


def test_a_full_standard_error_is_named():
    with Process() as process, pytest.raises(RunError, match="standard error, which is /dev/full: No space left"):
        process.call(show_a_step_on_a_full_disk)


def how_wandb_records(arguments, root, endings):
    """For each ending, the exit code in the run's own file, and whether that says it was pre-empted."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for number, ending in enumerate(endings):
        with contextlib.suppress(RunError), journal_of([*arguments, f"run.dir={root}/{number}"]) as journal:
            path = Path(journal._trackers._wandb.settings.sync_file)
            if ending:
                raise ending
        data, records = path.read_bytes()[7:], []  # LevelDB's log: each record has a checksum, a length and a type
        while data:
            length = int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7 : 7 + length]))
            data = data[7 + length :]
        (code,) = (record.exit.exit_code for record in records if record.HasField("exit"))
        found.append((code, any(record.HasField("preempting") for record in records)))
    return found


def test_weights_and_biases_is_told_how_the_run_ended(runs):
    endings = [None, RunError("lost"), PreemptedError("pre-empted")]
    with Process() as process:
        found = process.call(how_wandb_records, runs.arguments("run", "run.trackers=wandb"), runs.root, endings)
    assert found == [(0, False), (1, False), (1, True)]
