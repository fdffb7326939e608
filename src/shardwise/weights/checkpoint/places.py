"""Where files lie: on a disk, or in a store. Code that only looks at them takes either."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from shardwise.base import threads
from shardwise.errors import CheckpointError, StoreError
from shardwise.weights.store import MOST_PARTS, RANGE_BYTES, Store, check_place, is_url

CONNECTIONS = 16  # to a store, of one process: a cloud gives each about 100 MB/s
_PART_BYTES = 8 << 20


@dataclass(frozen=True, order=True)
class Url:
    """An object or a folder in a store, with the methods of `Path` that reading needs."""

    key: str
    store: Store = field(compare=False)  # of the whole bucket

    @staticmethod
    def open(text: str) -> "Url":
        scheme, _, rest = text.rstrip("/").partition("://")
        top, _, key = rest.lstrip("/").partition("/")
        return Url(key, Store(f"file:///{top}" if scheme == "file" else f"{scheme}://{top}"))

    def __str__(self) -> str:
        return self.store.url_of(self.key)

    def __truediv__(self, name: str) -> "Url":
        return Url("/".join(PurePosixPath(self.key, name).parts), self.store)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.key.rpartition("/")[0], self.store)

    def is_file(self) -> bool:
        return bool(self.key) and self.store.revision(self.key) is not None

    def is_dir(self) -> bool:
        return any(self.store.children(self.key))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def glob(self, pattern: str) -> list["Url"]:
        """The objects directly in this folder whose names match."""
        return [self / name for name in self.store.children(self.key).objects if fnmatchcase(name, pattern)]

    def read_bytes(self) -> bytes:
        return self.store.read(self.key)

    def objects(self) -> dict[str, int]:
        """The size of each object in this folder, at any depth, by its name within it."""
        return self.store.objects(self.key)


Place = Path | Url
PlaceKind = TypeVar("PlaceKind", Path, Url)
_File = TypeVar("_File", bound=Place)
_Result = TypeVar("_Result")


def place_of(given: str | os.PathLike[str], name: str) -> Place:
    """What a caller's path or URL stands for. `name` is its key or argument."""
    check_place(given, name)
    with store_failures():
        return Url.open(str(given)) if is_url(given) else Path(given).expanduser()


def size_of(file: Place) -> int:
    return file.store.size(file.key) if isinstance(file, Url) else file.stat().st_size


def read_range(file: Place, start: int, stop: int) -> bytes:
    """A small part of a file, which must reach that far."""
    if isinstance(file, Url):
        return b"".join(file.store.stream(file.key, start, stop))
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(stop - start)


def for_each_file(work: Callable[[_File], _Result], files: Sequence[_File]) -> list[_Result]:
    """The result for each file. In a store, where each waits for a round trip, several are worked on at once."""
    if not any(isinstance(file, Url) for file in files):
        return [work(file) for file in files]
    return _side_by_side([partial(work, file) for file in files])


def _side_by_side(requests: Sequence[Callable[[], _Result]]) -> list[_Result]:
    with threads.Pool("request", CONNECTIONS, errors_to=threads.RESULT) as pool:
        return list(pool.map(operator.call, requests))


@contextmanager
def store_failures() -> Iterator[None]:
    """To whoever saves or reads a checkpoint, a failure of its store is like one of its disk."""
    try:
        yield
    except StoreError as error:
        raise CheckpointError(str(error)) from None


def part_bytes_for(nbytes: int, preferred: int = _PART_BYTES) -> int:
    """The size of the parts in which to write an object."""
    return max(preferred, -(-nbytes // MOST_PARTS))


def upload(path: Path, to: Url) -> None:
    with path.open("rb") as file:
        part_bytes = part_bytes_for(os.fstat(file.fileno()).st_size)
        to.store.write_parts(to.key, iter(partial(file.read, part_bytes), b""), part_bytes, CONNECTIONS // 2)
    to.store.make_durable(to.key)


def copy_object(source: Url, nbytes: int, to: Url) -> None:
    """Through this process, since S3 itself copies at most 5 GB."""
    to.store.write_parts(to.key, source.store.stream(source.key, 0, nbytes), part_bytes_for(nbytes))


def download(folder: Url, sizes: Mapping[str, int], into: Path) -> None:
    """Copy objects, by their names within the folder, in parallel ranges. Each file appears whole or not at all."""
    partials = {name: (into / name).with_name(f".{Path(name).name}.partial") for name in sizes}

    def copy_range(name: str, start: int) -> None:
        with partials[name].open("r+b") as file:
            file.seek(start)
            file.writelines(folder.store.stream((folder / name).key, start, min(start + RANGE_BYTES, sizes[name])))
            file.flush()
            os.fsync(file.fileno())

    try:
        for path in partials.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
        ranges = [(name, start) for name, size in sizes.items() for start in range(0, size, RANGE_BYTES)]
        _side_by_side([partial(copy_range, name, start) for name, start in ranges])
        for name, path in partials.items():
            path.replace(into / name)
    except StoreError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot download {folder} into {into}: {error.strerror}") from None
    finally:
        for path in partials.values():
            path.unlink(missing_ok=True)
