"""The run folder's lock, under faults that pass and holders that are dead."""

import errno
import os
from pathlib import Path

import pytest

from shardwise.errors import InputError, RunError
from shardwise.journal import lock
from tests.support.processes import Process, kept
from tests.sync.support import forked_child, until


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_READ_PAUSES", (0.01, 0.01))


def take(folder):
    kept.lock = lock.FolderLock(folder)


def test_the_lock_ends_with_its_process_though_a_forked_child_lives_on(tmp_path):
    with Process() as driver:
        driver.call(take, tmp_path)
        with forked_child(driver):
            with pytest.raises(InputError, match=f"in use by process {driver.pid}"):
                lock.FolderLock(tmp_path)
            driver.kill()
            lock.FolderLock(tmp_path).release()


def test_a_dead_hosts_lock_is_waited_for_while_the_file_server_keeps_it(tmp_path, monkeypatch):
    (tmp_path / ".lock").write_text("elsewhere 0 process 1 on node\n1\n")
    refusals = [BlockingIOError()] * 1000

    def flock(*_):
        if refusals:
            raise refusals.pop()

    monkeypatch.setattr(lock.fcntl, "flock", flock)
    with pytest.raises(InputError, match="in use by process 1 on node"):
        lock.FolderLock(tmp_path)
    del refusals[10:]
    lock.FolderLock(tmp_path).release()
    assert not refusals


def test_a_read_that_fails_is_tried_again_and_then_named(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 3600)  # no beat reads meanwhile
    held, read_text = lock.FolderLock(tmp_path), Path.read_text
    faults = [OSError(errno.EIO, os.strerror(errno.EIO))] * 5

    def faulty(path, **options):
        if faults:
            raise faults.pop()
        return read_text(path, **options)

    monkeypatch.setattr(Path, "read_text", faulty)
    with pytest.raises(RunError, match=r"cannot read .*/\.lock: Input/output error"):
        held.check()
    held.check()
    assert not faults
    held.release()


def test_the_failure_of_the_heartbeat_reaches_the_next_check(tmp_path):
    held = lock.FolderLock(tmp_path)
    held._write = {}.__getitem__
    until(held._heart.done)
    assert held._heart.join(10)
    with pytest.raises(RunError, match=r"(?s)'lock' failed.*KeyError"):
        held.check()
    held.release()
    assert not (tmp_path / ".lock").read_text()
