"""A sync folder: the names in it, the versions that exist, and their deletion."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardwise.errors import DeadlineError, MissingObjectError, StoreError, SyncError
from shardwise.weights.store import Store, check_url
from shardwise.weights.sync.bucket import records
from shardwise.weights.sync.bucket.records import DamagedObjectError, Push, Record, VersionRecord
from shardwise.weights.sync.messages import Stamp

_LIFE_RECORD = re.compile(r"life-(\d+)")
_LIFE = re.compile(r"life-(\d+)-[0-9a-f]{12}")
_VERSION = re.compile(rf"({_LIFE.pattern})\.version-(\d+)")
_INDEX = re.compile(r"rank-(\d+)-from-(\d+)\.index")
_LEAST_PATIENCE = 5.0
_SOONEST_POLL, _LATEST_POLL = 0.02, 0.5


def life_record_name(number: int) -> str:
    return f"life-{number}"


def life_name(number: int, token: str) -> str:
    return f"life-{number}-{token}"


def number_of(life: str) -> int:
    return int(life.split("-")[1])


def version_name(stamp: Stamp) -> str:
    return f"{stamp.life}.version-{stamp.version}"


def index_name(stamp: Stamp, rank: int, root: int) -> str:
    return f"{stamp}/rank-{rank}-from-{root}.index"


def tiles_name(life: str, rank: int, push: Push) -> str:
    return f"{life}/{push.version}/rank-{rank}-{push.token}.tiles"


class Survey(NamedTuple):
    """What one listing of a sync folder shows. Names that are not ours are left out."""

    begun: list[int]  # the numbers of the lives, rising
    lives: list[str]  # their folders
    versions: list[Stamp]  # by life and then by version, rising

    def versions_of(self, life: str) -> list[int]:
        return [stamp.version for stamp in self.versions if stamp.life == life]

    def is_over(self, life: str) -> bool:
        """Whether another has begun since, or this one has been deleted."""
        return self.begun[-1:] != [number_of(life)] or life not in self.lives


class Folder:
    """The sync folder at a URL. If the URL is that of one life's own folder, no other life's versions count."""

    def __init__(self, url: str) -> None:
        check_url(url, "address")
        self.url, self.only_life = url.rstrip("/"), None
        parent, _, last = self.url.rpartition("/")
        if _LIFE.fullmatch(last):
            self.url, self.only_life = parent, last
        self._patience = _LEAST_PATIENCE
        self._store: Store | None = None

    @property
    def store(self) -> Store:
        self._store = self._store or Store(self.url, self._patience)
        return self._store

    def set_patience(self, seconds: float) -> None:
        """How long a request may fail or stand still."""
        seconds = max(seconds, _LEAST_PATIENCE)
        if seconds != self._patience:
            self._patience, self._store = seconds, None

    @contextmanager
    def as_sync_errors(self) -> Iterator[None]:
        try:
            yield
        except MissingObjectError as error:
            raise SyncError(f"{error}: newer versions have taken its place, or something else deleted it") from error
        except StoreError as error:
            self._store = None  # a new one takes the credentials that the environment has by then
            kind = DeadlineError if re.search("timed ?out", str(error), re.IGNORECASE) else SyncError
            raise kind(str(error)) from error

    def read(self, name: str, kind: type[Record]) -> Record:
        try:
            return records.unpack(self.store.read(name), kind, self.store.url_of(name))
        except DamagedObjectError:  # perhaps only on its way here
            return records.unpack(self.store.read(name), kind, self.store.url_of(name))

    def survey(self) -> Survey:
        objects, folders = self.store.children()
        begun = [int(found[1]) for found in map(_LIFE_RECORD.fullmatch, objects) if found]
        versions = [Stamp(found[1], int(found[3])) for found in map(_VERSION.fullmatch, objects) if found]
        versions.sort(key=lambda stamp: (number_of(stamp.life), stamp.version))
        return Survey(sorted(begun), list(filter(_LIFE.fullmatch, folders)), versions)

    def roots_written(self, stamp: Stamp) -> dict[int, int]:
        """For each rank that has written its part of this version, the full version that it builds on."""
        found = filter(None, map(_INDEX.fullmatch, self.store.objects(str(stamp))))
        return dict(sorted((int(each[1]), int(each[2])) for each in found))  # a repeated push has the later root

    def wait_for(self, version: int | None, exact: bool, timeout: float, other_than: Stamp | None = None) -> Stamp:
        """The newest version once it is at least `version`, or with `exact` that one, of the newest life with any."""
        started = time.monotonic()
        while True:
            survey = self.survey()
            stamps = self._on_offer(survey)
            if exact:
                matching = [stamp for stamp in stamps if stamp.version == version]
            else:
                matching = [stamp for stamp in stamps[-1:] if stamp.version >= (version or 0) and stamp != other_than]
            if matching:
                return matching[0]
            if self.only_life and survey.is_over(self.only_life):
                raise SyncError(f"another publisher has taken over {self.url}, or {self.only_life} was deleted there")
            newest = f"the newest is {stamps[-1].version}" if stamps else "there is none that all ranks have pushed"
            if exact and stamps and stamps[-1].version > (version or 0) and not survey.is_over(stamps[-1].life):
                raise SyncError(f"version {version} is not in {self.url} any more, or never was: {newest}")
            waited = time.monotonic() - started
            if waited >= timeout:
                wanted = "a version" if version is None else f"version {version}"
                raise DeadlineError(f"waited {timeout:g} s for {wanted} in {self.url}: {newest}")
            time.sleep(min(max(waited / 10, _SOONEST_POLL), _LATEST_POLL, timeout - waited))

    def delete_unneeded(self, survey: Survey, newest: Stamp) -> None:
        """Earlier lives, and all that neither `newest` nor the version before it builds on.

        Versions' records go first, so that whatever is listed can be read, wherever this is interrupted.
        """
        number = number_of(newest.life)
        earlier = [version for version in survey.versions_of(newest.life) if version < newest.version]
        floor = 0
        if earlier:
            floor = min(self.read(version_name(Stamp(newest.life, earlier[-1])), VersionRecord).roots)
        ended = [stamp for stamp in survey.versions if number_of(stamp.life) < number]
        passed = [Stamp(newest.life, version) for version in earlier if version < floor]
        self.store.delete([version_name(stamp) for stamp in ended + passed])
        folders = [life for life in survey.lives if number_of(life) < number]
        if passed:
            inside = self.store.children(newest.life).folders
            folders += [f"{newest.life}/{name}" for name in inside if name.isdecimal() and int(name) < floor]
        for folder in folders:
            self.store.delete_folder(folder)
        self.store.delete([life_record_name(each) for each in survey.begun if each < number])

    def _on_offer(self, survey: Survey) -> list[Stamp]:
        if not survey.versions:
            return []
        life = self.only_life or survey.versions[-1].life
        return [stamp for stamp in survey.versions if stamp.life == life]
