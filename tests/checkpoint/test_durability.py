import os
import resource
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardwise import CheckpointError, InputError, load, restore, save
from shardwise.errors import DamagedCheckpointError
from shardwise.weights.checkpoint import manifest, reading, writing
from tests.checkpoint.kills import kill_many
from tests.support import states
from tests.support.processes import Process, on_all, ranks, run_ranks


def save_version(path, version, **options):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return save(path, state=states.fill(states.make("rows", rank, size), version), extra={"v": version}, **options)


def version_in(path):
    version = restore(path, state=(state := states.make("whole")))["v"]
    assert states.wrong_names(state, version) == []
    return version


def save_and_die_at(path, count):
    """Die just before the `count`th call that changes the disk."""
    calls = iter(range(count))

    def deadly(function, *arguments, **keywords):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)

    for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir"):
        setattr(os, name, partial(deadly, getattr(os, name)))
    save_version(path, 2)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_every_step_of_a_save_leaves_the_old_or_the_new(tmp_path, overwrite):
    found = []
    for count in range(20):
        path = tmp_path / str(count)
        if overwrite:
            save_version(path, 1)
        with Process() as process:
            try:
                process.call(save_and_die_at, path, count)
                break
            except EOFError:
                found.append(version_in(path) if path.exists() else 1)
        save_version(path, 3)
        assert len(list(path.iterdir())) == 2
    assert found == sorted(found)
    assert set(found) == {1, 2}
    assert not list(tmp_path.glob(".*"))


def test_kills_at_random_moments(tmp_path):
    assert sum(kill_many(tmp_path, 6).values()) == 6


def save_with_no_room_on_rank_one(path, background):
    if dist.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(CheckpointError, match="rank 1 cannot write"):
        save_version(path, 2, background=background).wait()


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_fails_on_every_rank_and_keeps_the_previous_checkpoint(tmp_path, background):
    with ranks(2) as processes:
        on_all(processes, save_version, tmp_path, 1)
        before = set(tmp_path.iterdir())
        on_all(processes, save_with_no_room_on_rank_one, tmp_path, background)
    assert (version_in(tmp_path), set(tmp_path.iterdir())) == (1, before)


def test_a_background_failure_that_nobody_waited_for_stops_the_next_save(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *_: os.write(-1, b""))
        save_version(tmp_path, 1, background=True)._job.join(60)
    with pytest.raises(CheckpointError, match="cannot write"):
        save_version(tmp_path, 2)
    save_version(tmp_path, 3)
    assert version_in(tmp_path) == 3


def test_an_error_of_a_background_saves_thread_reaches_whoever_waits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(manifest, "write", lambda *_: 1 / 0)
    pending = save_version(tmp_path / "step", 1, background=True)
    with pytest.raises(ZeroDivisionError):
        pending.wait()
    assert (pending.done(), "a background save failed" in caplog.text) == (True, True)


def note_the_order(path):
    def noting(descriptor):
        fsync(descriptor)
        with (path.parent / "order").open("a") as file:
            file.write(Path(f"/proc/self/fd/{descriptor}").readlink().name[:4] + " ")

    fsync, os.fsync = os.fsync, noting
    save_version(path, 1)


def test_the_manifest_comes_after_every_ranks_fsync(tmp_path):
    run_ranks(3, note_the_order, tmp_path / "step")
    assert (tmp_path / "order").read_text().split() == ["rank", "rank", "rank", "mani", ".ste", tmp_path.name[:4]]


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def restore_refuses(path, name):
    state = states.make("rows", dist.get_rank(), 2)
    with pytest.raises(DamagedCheckpointError, match=name):
        restore(path, state=state)
    assert not any(shard.tensor.any() for shards in state.values() for shard in shards)


@pytest.mark.parametrize(
    "damage",
    [
        partial(flip, position=-5),
        partial(flip, position=40),
        partial(flip, position=2),
        Path.unlink,
        partial(os.truncate, length=900),
    ],
    ids=["data", "header", "length", "missing", "truncated"],
)
def test_a_damaged_file_is_named_before_any_rank_writes(tmp_path, damage):
    with ranks(2) as processes:
        on_all(processes, save_version, tmp_path, 1)
        damage(file := next(tmp_path.glob("rank-00001*")))
        on_all(processes, restore_refuses, tmp_path, file.name)
    with pytest.raises(CheckpointError, match=file.name):
        load(states.make("whole"), tmp_path)


def restore_with_a_read_error_on_rank_one(path):
    if dist.get_rank() == 1:
        reading._read = lambda *_: os.read(-1, 1)
    with pytest.raises(CheckpointError, match="cannot read"):
        restore(path, state=states.make("whole"))


def test_a_read_that_fails_on_one_rank_fails_the_restore_on_all(tmp_path):
    save_version(tmp_path, 1)
    run_ranks(2, restore_with_a_read_error_on_rank_one, tmp_path)


def test_any_flipped_bit_of_the_manifest_is_noticed(tmp_path):
    save(tmp_path, state={"w": torch.ones(1)}, extra={"lr": 0.5})
    for position in range((tmp_path / manifest.NAME).stat().st_size):
        flip(tmp_path / manifest.NAME, position)
        with pytest.raises(DamagedCheckpointError, match=r"manifest\.json"):
            manifest.read(tmp_path)
        flip(tmp_path / manifest.NAME, position)


def test_somebody_elses_manifest_is_not_overwritten(tmp_path):
    (tmp_path / manifest.NAME).write_text("mine")
    with pytest.raises(InputError, match="is not a checkpoint"):
        save_version(tmp_path, 1)


def save_and_end(path):
    lay_out = writing.lay_out
    writing.lay_out = lambda *arguments: (time.sleep(0.3), lay_out(*arguments))[1]
    save(path, state={"w": torch.ones(3)}, extra={"version": 1}, background=True)
    threading._shutdown()  # the first thing that an ending interpreter does


def test_a_program_that_ends_without_waiting_still_finishes_its_save(tmp_path):
    with Process() as process:
        process.call(save_and_end, tmp_path)
    assert restore(tmp_path, state={}) == {"version": 1}
