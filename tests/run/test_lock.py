"""The run folder's lock, with holders that are alive, dead, frozen or on another host."""

import errno
import os
import signal
import socket
import time

import pytest

from shardwise.errors import InputError, RunError
from shardwise.journal import lock
from tests.support.processes import Process, kept
from tests.sync.support import forked_child, until

EXPIRY = 1.0


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", EXPIRY)


def take(folder, host=None):
    lock.EXPIRY_SECONDS = EXPIRY
    if host:
        socket.gethostname = lambda: host
    kept.lock = lock.FolderLock(folder)


def check():
    kept.lock.check()


def release():
    kept.lock.release()


def test_the_lock_ends_with_its_process_though_a_forked_child_lives_on(tmp_path, caplog):
    with Process() as driver:
        driver.call(take, tmp_path)
        with forked_child(driver):
            with pytest.raises(InputError, match=f"in use by process {driver.pid}"):
                lock.FolderLock(tmp_path)
            driver.kill()
            caplog.clear()
            with caplog.at_level("INFO"):
                lock.FolderLock(tmp_path).release()
    assert "waiting" not in caplog.text


def test_another_hosts_lock_holds_while_it_lives_and_expires_after_a_kill(tmp_path):
    with Process() as driver:
        driver.call(take, tmp_path, "elsewhere")
        with pytest.raises(InputError, match=f"in use by process {driver.pid} on elsewhere$"):
            lock.FolderLock(tmp_path)
    killed = time.monotonic()
    lock.FolderLock(tmp_path).release()
    assert time.monotonic() - killed >= EXPIRY


def test_a_run_that_stood_still_learns_that_it_lost_the_folder_and_leaves_the_new_lock(tmp_path):
    with Process() as driver:
        driver.call(take, tmp_path, "elsewhere")
        os.kill(driver.pid, signal.SIGSTOP)
        ours = lock.FolderLock(tmp_path)
        os.kill(driver.pid, signal.SIGCONT)
        with pytest.raises(RunError, match=f"taken over by process {os.getpid()}"):
            driver.call(check)
        driver.call(release)
        ours.check()
        ours.release()
        with pytest.raises(RunError, match="taken over by another run"):
            driver.call(check)


def test_a_fault_that_passes_costs_nothing_and_one_that_lasts_is_named(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    held = lock.FolderLock(tmp_path)
    with monkeypatch.context() as patch:
        for name in ("stat", "lstat"):
            patch.setattr(os, name, fail)
        held.check()
        until(lambda: held._lease.compromise)
    with pytest.raises(RunError, match=r"cannot renew the lock .*Input/output error"):
        held.check()
    held.release()


def test_what_the_first_release_left_is_no_obstacle(tmp_path):
    (tmp_path / ".lock").touch()
    lock.FolderLock(tmp_path).release()
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
