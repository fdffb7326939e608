"""The copy of a run folder at `checkpoint.url`, and which start of which run may write there.

A machine that is lost cannot hand anything back, so no lock is held. The newest start of a run takes the URL over by
replacing `owner.json`, and an earlier one finds that out before it next writes or deletes.
"""

import json
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from shardwise.config.paths import BASE_MODEL
from shardwise.errors import InputError, MissingObjectError, RunError, listed
from shardwise.journal.folder import CONFIG, METRICS, MODEL, ORIGIN, VALIDATION, RunFolder, naming_failures
from shardwise.weights.checkpoint.places import Url, download, place_of, store_failures, upload
from shardwise.weights.store import Revision

OWNER = "owner.json"  # at the URL
_LINK = ".url"  # in the run folder
_OF_THIS_START = (ORIGIN, CONFIG)
_RECORDS = (METRICS, VALIDATION, "report.html", "memory.txt", "wandb-id")
_FOLDERS = (MODEL, BASE_MODEL, "tensorboard")
_MOST_TRIES = 5


class RunLink(msgspec.Struct, frozen=True):
    """What ties a run folder to its copy."""

    url: str
    run: str | None  # a random name. None for a copy that was made by hand


class _Claim(msgspec.Struct, frozen=True):
    run: str
    inputs: dict[str, str]  # the fingerprints of its model and data
    start: str
    host: str


class _FileState(NamedTuple):
    size: int  # -1 if there is no file
    changed_at: int


def read_link(run_dir: Path) -> RunLink | None:
    path = run_dir / _LINK
    with naming_failures("read", path), suppress(FileNotFoundError, NotADirectoryError):
        try:
            return msgspec.json.decode(path.read_bytes(), type=RunLink)
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return None


class Mirror:
    """One start's view of the copy. A failure of the store may be raised as it is."""

    def __init__(self, url: str, run_dir: Path) -> None:
        root = place_of(url, "checkpoint.url")
        assert isinstance(root, Url)
        if url.startswith("file://") and Path(url.removeprefix("file://")).resolve() == run_dir.resolve():
            raise InputError("checkpoint.url names run.dir itself; leave it out, or name another folder")
        self.root, self._run_dir = root, run_dir
        self._ours: _Claim | None = None
        self._sent: dict[str, _FileState] = {}  # of each file, when it was last copied

    def refuse_foreign(self) -> None:
        """Raise if the URL has files of a run's names that are no run's."""
        found = self.root.store.children(self.root.key)
        names = {*found.objects, *found.folders}
        taken = sorted(names & {CONFIG, "checkpoints", *_RECORDS, *_FOLDERS})
        if taken and not names & {OWNER, ORIGIN}:
            raise InputError(
                f"checkpoint.url: {self.root} is not a run's, and a run would overwrite its {listed(taken)}"
            )

    def refuse_another_folder(self) -> None:
        """Raise if `run.dir` holds another run than the URL does."""
        owner, link, origin = self._read_owner()[0], read_link(self._run_dir), self._run_dir / ORIGIN
        if not origin.exists() or (link and link.run == (owner.run if owner else None)):
            return
        if not (self.root / ORIGIN).is_file() or origin.read_bytes() != (self.root / ORIGIN).read_bytes():
            raise InputError(
                f"checkpoint.url: {self.root} holds another run than {self._run_dir} does. To resume that one, give "
                "an empty run.dir; to go on with this one, give another checkpoint.url"
            )

    def fetch(self, folder: RunFolder) -> None:
        """Bring the whole copy, in an order in which a fetch that was killed can be repeated."""
        owner, _ = self._read_owner()
        self._write_link(folder, owner.run if owner else None)
        self._fetch_files(folder, _OF_THIS_START)
        self.fetch_records(folder)

    def fetch_records(self, folder: RunFolder) -> None:
        """Bring what the run has done, but not the files in which this start has recorded itself."""
        self._fetch_files(folder, _RECORDS)
        for subfolder in _FOLDERS:
            # Such a file only grows, if it changes at all, so one that is long enough is left as it is.
            sizes, local = (self.root / subfolder).objects(), self._run_dir / subfolder
            behind = {name: size for name, size in sizes.items() if _state_of(local / name).size < size}
            download(self.root / subfolder, behind, local)
            states = {name: _state_of(local / name) for name in sizes}
            self._sent |= {f"{subfolder}/{name}": each for name, each in states.items() if each.size == sizes[name]}

    def take_over(self, folder: RunFolder) -> None:
        """Make this start the one that writes to the URL, unless that belongs to another run."""
        link = read_link(folder.path)
        with naming_failures("read", folder.path / ORIGIN):
            inputs = json.loads((folder.path / ORIGIN).read_bytes())["fingerprints"]
        for _ in range(_MOST_TRIES):
            owner, revision = self._read_owner()
            if owner and not (link and link.run == owner.run) and owner.inputs != inputs:
                raise InputError(
                    f"checkpoint.url: {self.root} belongs to a run with another model or other data, which last "
                    f"started on {owner.host}; give another URL, or delete what is there"
                )
            run = owner.run if owner else secrets.token_hex(8)
            ours = _Claim(run, inputs, secrets.token_hex(8), socket.gethostname())
            if self.root.store.swap((self.root / OWNER).key, msgspec.json.encode(ours), revision):
                self._ours = ours
                self._write_link(folder, ours.run)
                return
        raise RunError(f"checkpoint.url: other runs keep starting on {self.root}")

    def is_ours(self) -> bool:
        return self._read_owner()[0] == self._ours

    def check_ours(self) -> None:
        owner, _ = self._read_owner()
        if owner != self._ours:
            cause = f"a later start, on {owner.host}, has taken it over" if owner else f"its {OWNER} has been deleted"
            raise RunError(f"this run stops, and writes nothing more to {self.root}: {cause}")

    def forget_earlier_start(self) -> None:
        """Delete what a start that saved no checkpoint has left, as it may have had another model."""
        for name in _FOLDERS:
            self.root.store.delete_folder((self.root / name).key)
        self.root.store.delete([(self.root / name).key for name in _RECORDS])

    def send(self) -> None:
        """Copy each file that has changed since it was last copied."""
        self.check_ours()
        nested = [path for name in _FOLDERS for path in sorted((self._run_dir / name).rglob("*"))]
        for path in [*nested, *(self._run_dir / name for name in (*_OF_THIS_START, *_RECORDS))]:
            name = str(path.relative_to(self._run_dir))
            if not path.is_file() or self._sent.get(name) == (state := _state_of(path)):
                continue
            with naming_failures("read", path), store_failures():
                if "/" in name:
                    upload(path, self.root / name)
                else:
                    self._replace(self.root / name, path.read_bytes())
            self._sent[name] = state

    def _replace(self, file: Url, content: bytes) -> None:
        """However long this start stands still in between, it cannot overwrite what a later one has written."""
        for _ in range(_MOST_TRIES):
            revision = file.store.revision(file.key)
            self.check_ours()
            if file.store.swap(file.key, content, revision):
                file.store.make_durable(file.key)
                return
        raise RunError(f"another program keeps writing to {file}")

    def _fetch_files(self, folder: RunFolder, names: Iterable[str]) -> None:
        for name in names:
            with suppress(MissingObjectError):
                folder.write_parts(name, [(self.root / name).read_bytes()])

    def _read_owner(self) -> tuple[_Claim | None, Revision | None]:
        try:
            content, revision = self.root.store.read_with_revision((self.root / OWNER).key)
            return msgspec.json.decode(content, type=_Claim), revision
        except MissingObjectError:
            return None, None
        except msgspec.DecodeError as error:
            remedy = "delete it, and start with an empty run.dir"
            raise InputError(f"{self.root / OWNER} is damaged: {error}; {remedy}") from None

    def _write_link(self, folder: RunFolder, run: str | None) -> None:
        folder.write_parts(_LINK, [msgspec.json.encode(RunLink(str(self.root), run))])


def _state_of(path: Path) -> _FileState:
    with naming_failures("read", path), suppress(FileNotFoundError):
        found = path.stat()
        return _FileState(found.st_size, found.st_mtime_ns)
    return _FileState(-1, 0)
