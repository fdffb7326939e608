"""A fault of the disk is reported as one, with its file, and never taken for damage or for an empty folder."""

import errno
import io
import os
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwise import CheckpointError, RunError, restore, save
from shardwise.errors import DamagedCheckpointError
from shardwise.journal.checkpoints import on_disk
from shardwise.journal.folder import METRICS, RunFolder
from shardwise.run import origin
from shardwise.weights.checkpoint import manifest
from tests.support.begun import begin, inputs_for


def fail(code, *_, **__):
    raise OSError(code, os.strerror(code))


def restore_with_a_fault_at(path, call, monkeypatch):
    """Of all the calls that touch the checkpoint, one gets EIO."""
    calls = iter(range(1 << 20))

    def flaky(function, target, *arguments, **keywords):
        ours = isinstance(target, int) or str(target).startswith(str(path))
        return fail(errno.EIO) if ours and next(calls) == call else function(target, *arguments, **keywords)

    with monkeypatch.context() as patch:
        for module, name in ((os, "stat"), (os, "preadv"), (io, "open")):
            patch.setattr(module, name, partial(flaky, getattr(module, name)))
        restore(path, state={"w": torch.zeros(3)})


def test_no_single_failed_read_counts_as_damage(tmp_path, monkeypatch):
    save(tmp_path, state={"w": torch.ones(3)})
    failures = []
    for call in range(30):
        try:
            restore_with_a_fault_at(tmp_path, call, monkeypatch)
        except CheckpointError as error:
            failures.append(error)
    assert 8 <= len(failures) < 30
    for error in failures:
        assert not isinstance(error, DamagedCheckpointError)
        assert f"cannot read {tmp_path}" in str(error)


def one_failed_read():
    """In the trainer, which is forked from here."""
    original, failed = os.preadv, []

    def preadv(descriptor, *arguments):
        if not failed and "step-2" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            failed.append(descriptor)
            fail(errno.EIO)
        return original(descriptor, *arguments)

    os.preadv = preadv


def test_a_failed_read_costs_a_run_neither_its_checkpoint_nor_its_metrics(runs):
    runs.train("run", "run.steps=2", "checkpoint.every=1")
    before = runs.lines("run")
    outcome = runs.attempt("run", prepare=one_failed_read)
    assert (outcome.code, "step-2/rank-00000" in outcome.err, "Input/output error" in outcome.err) == (1, True, True)
    assert (runs.steps_saved("run"), runs.lines("run")) == ([1, 2], before)


def test_a_disk_that_fills_at_the_manifest_names_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "write", partial(fail, errno.ENOSPC))
    with pytest.raises(CheckpointError, match=f"cannot write {tmp_path / 'step'}: No space"):
        save(tmp_path / "step", state={"w": torch.ones(3)})


def test_checkpoints_that_cannot_be_listed_are_not_taken_for_none(tmp_path, monkeypatch):
    (tmp_path / "step-1").mkdir()
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, partial(fail, errno.EACCES))
    with pytest.raises(CheckpointError, match=f"cannot read {tmp_path}"):
        on_disk(tmp_path)


@pytest.mark.parametrize(("module", "name", "code"), [(os, "fsync", errno.ENOSPC), (io, "open", errno.EMFILE)])
def test_a_full_disk_or_no_descriptor_names_the_runs_file(tmp_path, monkeypatch, module, name, code):
    folder = RunFolder(tmp_path)
    folder.write_lines(METRICS, [{"step": 1}])
    with monkeypatch.context() as patch:
        patch.setattr(folder.lock, "check", lambda: None)
        patch.setattr(module, name, partial(fail, code))
        for write in (partial(folder.write_lines, METRICS, []), partial(folder.append, METRICS, {"step": 2})):
            with pytest.raises(RunError, match=f"cannot write {tmp_path / METRICS}: {os.strerror(code)}"):
                write()
    assert folder.lines(METRICS)[0] == {"step": 1}
    folder.lock.release()


@pytest.mark.parametrize("key", ["reward", "algorithm.loss", "algorithm.advantage", "data.template"])
def test_a_resume_says_that_a_file_of_the_users_was_rewritten(tmp_path, tiny, caplog, key):
    (file := tmp_path / "own.py").write_text("def own(): ...")
    setting = f"{key}={file}" + ("" if key == "data.template" else ":own")
    begin(tmp_path, tiny(), setting)
    origin.of_start(inputs_for(tmp_path, tiny(), setting))
    assert "has changed" not in caplog.text
    file.write_text("def own(): return 1")
    origin.of_start(inputs_for(tmp_path, tiny(), setting))
    assert f"{key}: the file of {file}" in caplog.text
