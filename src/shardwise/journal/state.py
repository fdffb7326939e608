"""Whether a run goes on, and if not, how it ended."""

import contextlib
import time
from typing import Literal

import msgspec

from shardwise.journal import lock
from shardwise.journal.folder import FolderReader, RunFolder
from shardwise.rl.workers.preemption import PreemptedError

STATE = "state.json"
_LONGEST_CAUSE = 2000


class RunState(msgspec.Struct, frozen=True):
    name: Literal["running", "finished", "stopped", "pre-empted", "interrupted", "failed", "killed"]
    steps: int  # that the run is to take
    cause: str = ""  # of a failure

    def write(self, folder: RunFolder) -> None:
        folder.write_lines(STATE, [msgspec.to_builtins(self)])


def after(ending: BaseException | None, step: int, steps: int) -> RunState:
    """That of a run which left its loop after `step`, by returning or with `ending`."""
    if ending is None:
        return RunState("finished" if step >= steps else "stopped", steps)
    if isinstance(ending, PreemptedError):
        return RunState("pre-empted", steps)
    if isinstance(ending, KeyboardInterrupt):
        return RunState("interrupted", steps)
    return RunState("failed", steps, (str(ending) or type(ending).__name__)[:_LONGEST_CAUSE])


def read(folder: FolderReader) -> RunState | None:
    """None for a folder that does not say, as those of a `Session` and of the first release do not."""
    try:
        (state,) = msgspec.convert(folder.lines(STATE), list[RunState])
    except (ValueError, msgspec.ValidationError):
        return None
    return RunState("killed", state.steps) if state.name == "running" and not _is_locked(folder) else state


def _is_locked(folder: FolderReader) -> bool:
    with contextlib.suppress(OSError):
        return time.time() - (folder.path / lock.NAME).stat().st_mtime < lock.EXPIRY_SECONDS
    return False
