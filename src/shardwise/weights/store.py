"""Object storage, through obstore, which takes credentials and endpoints from the environment."""

import math
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from shardwise.base import extras
from shardwise.errors import InputError, MissingObjectError, StoreError, TruncatedObjectError, refuse_url

SCHEMES = ("s3://", "gs://", "az://", "file://")
LEAST_PART_BYTES, MOST_PARTS = 5 << 20, 10_000  # S3's limits on a multipart write
RANGE_BYTES = 32 << 20  # the most that one request reads, so that it ends within its deadline
CHUNK_BYTES = 256 << 10  # of a streamed read: small enough to stay in a core's cache
_CLIENTS = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT = "SHARDWISE_STORE_TIMEOUT", 60.0
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|PASSWORD)")

Buffer = Any  # bytes, or anything else that gives a flat, contiguous memoryview of bytes

_first_user: int | None = None  # the process in which obstore's threads run


def is_url(place: object) -> bool:
    """Whether this is text that names a place in a store."""
    return isinstance(place, str) and place.startswith(SCHEMES)


def check_url(url: str, name: str) -> None:
    """Raise unless `Store` takes this URL. `name` is its key or argument. Makes no request."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if "@" in bucket or (scheme != "file" and "?" in key):
        raise InputError(f"{name}: a URL may hold no credentials or query; put them in the environment")
    if not is_url(url):
        raise InputError(f"{name}: {url} must start with one of {', '.join(SCHEMES)}")
    if scheme == "file" and (bucket or not key):
        raise InputError(f"{name}: {url} must have an absolute path, as in file:///data/run")
    if scheme != "file" and not re.fullmatch(r"[\w.-]+", bucket):
        raise InputError(f"{name}: {url} must name a bucket, as in {scheme}://bucket/folder")
    if key.rstrip("/") and {"", ".", ".."} & set(key.rstrip("/").split("/")):
        raise InputError(f"{name}: {url} has a part that is empty, `.` or `..`")
    extras.require("obstore", "storage", f"{name}: a URL")


def check_place(place: str | os.PathLike[str], name: str) -> None:
    """Raise unless this is a path, or a URL that `Store` takes."""
    if is_url(place):
        check_url(str(place), name)
    else:
        refuse_url(place, name, f"only paths, and text that starts with {', '.join(SCHEMES)}, are supported")


@dataclass
class Counts:
    """What was asked of a store. Retries, and further pages of a listing, are not counted."""

    requests: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def add(self, requests: int = 0, read: int = 0, written: int = 0) -> None:
        with self._lock:
            self.requests += requests
            self.bytes_read += read
            self.bytes_written += written


class FolderListing(NamedTuple):
    """What lies directly in a folder, by names relative to it."""

    objects: dict[str, int]  # their sizes
    folders: list[str]


Revision = dict[str, str]  # what `swap` needs to tell that an object has not changed


class Store:
    """The objects under one URL, by names relative to it. Thread-safe. An object appears whole or not at all.

    A request that fails for a passing reason is tried again for `timeout` seconds, by default those of
    SHARDWISE_STORE_TIMEOUT or 60. One try may last as long again, and half of that in silence. Every failure
    is a `StoreError` that names the object and the cause, and holds no secret.
    """

    def __init__(self, url: str, timeout: float | None = None) -> None:
        check_url(url, "the store")
        self.url, self.counts = url.rstrip("/"), Counts()
        self._timeout = timeout or _timeout_from_environment()
        self._obstore = extras.load("obstore", "storage", url)
        scheme, _, rest = self.url.partition("://")
        bucket, _, self._prefix = rest.partition("/")
        self._is_local = scheme == "file"
        with self._request("open", "", requests=0):
            self._client = self._obstore.store.LocalStore() if self._is_local else self._connect(scheme, bucket)

    def _connect(self, scheme: str, bucket: str) -> Any:
        patience = timedelta(seconds=self._timeout)
        backoff = {"init_backoff": patience / 600, "max_backoff": patience / 10, "base": 3}
        retries = {"max_retries": 100, "retry_timeout": patience, "backoff": backoff}
        # As `client_options`, these would displace the environment's, such as AWS_ALLOW_HTTP.
        config = {"timeout": f"{self._timeout * 1000:.0f}ms", "read_timeout": f"{self._timeout * 500:.0f}ms"}
        if scheme == "s3" and not {"AWS_ALLOW_HTTP", "AWS_UNSIGNED_PAYLOAD"} & os.environ.keys():
            config["unsigned_payload"] = "true"  # TLS protects the bytes, and a signature would hash them all
        return getattr(self._obstore.store, _CLIENTS[scheme])(bucket, config=config, retry_config=retries)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def size(self, name: str) -> int:
        with self._request("read", name):
            return int(self._client.head(self._key(name))["size"])

    def revision(self, name: str) -> Revision | None:
        """None if there is no such object."""
        with suppress(MissingObjectError), self._request("read", name):
            return _revision_in(self._client.head(self._key(name)))
        return None

    def read(self, name: str) -> bytes:
        """All of a small object."""
        return self.read_with_revision(name)[0]

    def read_with_revision(self, name: str) -> tuple[bytes, Revision]:
        with self._request("read", name):
            reply = self._client.get(self._key(name))
            content = bytes(reply.bytes())
        self.counts.add(read=len(content))
        return content, _revision_in(reply.meta)

    def stream(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """A range of an object, as chunks of about `CHUNK_BYTES`, in one request for each `RANGE_BYTES`."""
        for first in range(start, stop, RANGE_BYTES):
            position, end = first, min(first + RANGE_BYTES, stop)
            with self._request("read", name):
                reply = self._client.get(self._key(name), options={"range": (first, end)})
                if (size := reply.meta["size"]) < stop:
                    raise TruncatedObjectError(f"{self.url_of(name)} is truncated: it has {size} bytes, not {stop}")
                for chunk in reply.stream(min_chunk_size=CHUNK_BYTES):
                    self.counts.add(read=len(chunk))
                    position += len(chunk)
                    yield chunk
                if position != end:
                    raise OSError(f"the reply ended at byte {position}, not {end}")

    def read_into(self, name: str, start: int, memory: Buffer) -> None:
        """Fill `memory` with the bytes from `start` on."""
        room, filled = memoryview(memory), 0
        for chunk in self.stream(name, start, start + room.nbytes):
            room[filled : filled + len(chunk)] = chunk
            filled += len(chunk)

    def write(self, name: str, content: Buffer) -> None:
        """Write or replace an object in one request, without copying `content`."""
        self._put(name, content, "overwrite")

    def write_parts(self, name: str, chunks: Iterable[Buffer], part_bytes: int = 8 << 20, at_once: int = 4) -> None:
        """Write or replace an object of any size, sending up to `at_once` parts side by side.

        The chunks may have any lengths. They are not copied, so none may change afterwards. Besides the newest
        chunk, those of `at_once` + 1 parts are held. An object of at most one part takes one request.
        """
        chunks, opening, total = iter(chunks), [], 0
        for chunk in chunks:
            opening.append(chunk)
            total += memoryview(chunk).nbytes
            if total > part_bytes:
                break
        own_failures: list[BaseException] = []

        def all_chunks() -> Iterator[Buffer]:
            nonlocal total
            while opening:
                yield opening.pop(0)
            try:
                for chunk in chunks:
                    total += memoryview(chunk).nbytes
                    yield chunk
            except BaseException as error:
                own_failures.append(error)
                raise

        in_parts = total > part_bytes
        try:
            with self._request("write", name):
                options = {"use_multipart": in_parts, "chunk_size": part_bytes, "max_concurrency": at_once}
                self._client.put(self._key(name), all_chunks(), **options)
        except StoreError:
            if own_failures:
                raise own_failures[0] from None
            raise
        self.counts.add(requests=math.ceil(total / part_bytes) + 1 if in_parts else 0, written=total)

    def create(self, name: str, content: bytes) -> bool:
        """Write an object unless one of that name exists. True if it now holds `content`."""
        return self.swap(name, content, None)

    def swap(self, name: str, content: bytes, revision: Revision | None) -> bool:
        """Write an object only if it is still at `revision`, or with None absent. True if it now holds `content`."""
        if revision is not None and self._is_local:
            self._swap_file(name, content, revision)
        elif self._put(name, content, "create" if revision is None else revision):
            return True
        try:  # if the reply to our write was lost, it was the retry that was refused
            return self.read(name) == content
        except MissingObjectError:
            return False

    def _swap_file(self, name: str, content: bytes, revision: Revision) -> None:
        """obstore has no conditional write for files. It leaves a name that ends in `#0` out of its listings."""
        lock = filelock.FileLock(f"{self._file(name)}#0", self._timeout)
        with self._request("write", name, requests=0), lock:
            if self.revision(name) == revision:
                self.write(name, content)

    def _put(self, name: str, content: Buffer, mode: str | Revision) -> bool:
        refusals = (self._obstore.exceptions.AlreadyExistsError, self._obstore.exceptions.PreconditionError)
        with self._request("write", name):
            try:
                self._insist(lambda: self._client.put(self._key(name), content, mode=mode, use_multipart=False))
            except refusals:
                if mode == "overwrite":
                    raise
                return False
        self.counts.add(written=memoryview(content).nbytes)
        return True

    def make_durable(self, name: str) -> None:
        """Flush what was written under a file:// URL to its disk. In a bucket, every write is durable."""
        if self._is_local:
            with self._request("write", name, requests=0):
                for path in (self._file(name), self._file(name).parent):
                    descriptor = os.open(path, os.O_RDONLY)
                    try:
                        os.fsync(descriptor)
                    finally:
                        os.close(descriptor)

    def objects(self, folder: str = "") -> dict[str, int]:
        """The size of every object under a folder, at any depth, by its name relative to that folder."""
        with self._request("list", folder):
            found = self._insist(lambda: self._client.list(self._key(folder) or None).collect())
        return dict(sorted((self._within(folder, each["path"]), each["size"]) for each in found))

    def children(self, folder: str = "") -> FolderListing:
        with self._request("list", folder):
            found = self._insist(lambda: self._client.list_with_delimiter(self._key(folder) or None))
        objects = {self._within(folder, each["path"]): each["size"] for each in found["objects"]}
        return FolderListing(objects, sorted(self._within(folder, each) for each in found["common_prefixes"]))

    def delete(self, names: Sequence[str]) -> None:
        """Delete objects, in no certain order. One that is gone already is no error."""
        # Only S3 deletes many in one request and passes over the missing.
        in_bulk = self.url.startswith("s3://") and len(names) > 1
        for batch in [names] if in_bulk else [[name] for name in names]:
            with suppress(MissingObjectError), self._request("delete", batch[0]):
                self._insist(partial(self._client.delete, [self._key(name) for name in batch]))

    def delete_folder(self, folder: str) -> None:
        """Delete every object under a folder."""
        if self._is_local:  # which also has empty folders, and the unlisted files of killed writers
            with suppress(MissingObjectError), self._request("delete", folder):
                shutil.rmtree(self._file(folder))
        else:
            self.delete([f"{folder}/{name}".lstrip("/") for name in self.objects(folder)])

    def _insist(self, request: Callable[[], Any]) -> Any:
        """Repeat a request whose connection broke, as obstore does not for a listing or a conditional write."""
        deadline = time.monotonic() + self._timeout / 2
        while True:
            try:
                return request()
            except self._obstore.exceptions.GenericError as error:
                if "HTTP error" not in str(error) or time.monotonic() > deadline:
                    raise
            time.sleep(self._timeout / 600)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def _file(self, name: str) -> Path:
        return Path("/", self._key(name))

    def _within(self, folder: str, key: str) -> str:
        return key.removeprefix(self._key(folder)).lstrip("/")

    @contextmanager
    def _request(self, action: str, name: str, requests: int = 1) -> Iterator[None]:
        """Count a request, and turn its failure into ours."""
        _refuse_fork(self.url)
        self.counts.add(requests)
        try:
            yield
        except StoreError:
            raise
        except (self._obstore.exceptions.BaseError, OSError, ValueError) as error:
            url, text = self.url_of(name), str(error)
            if isinstance(error, FileNotFoundError) and action != "write" and "NoSuchBucket" not in text:
                raise MissingObjectError(f"{url} is missing", "there is no such object") from None
            if action == "read" and re.search("InvalidRange|StartTooLarge", text):
                raise TruncatedObjectError(f"{url} is truncated") from None
            raise StoreError(f"cannot {action} {url}: {_cause(text)}", _cause(text)) from None


def _revision_in(meta: dict[str, Any]) -> Revision:
    return {key: meta[key] for key in ("e_tag", "version") if meta[key]}


def _timeout_from_environment() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) <= 86_400:
            return float(text)
    raise InputError(f"{_TIMEOUT_VARIABLE} must be a number of seconds, above 0 and at most a day, not {text!r}")


def _refuse_fork(url: str) -> None:
    """A fork has none of obstore's threads, so its requests would wait for ever."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise InputError(f"cannot use {url} in a fork of a process that has used a store; start it with `spawn`")


def _cause(text: str) -> str:
    """Why a request failed. A server's whole answer may quote the signature or the token, so only parts are kept."""
    summary, _, details = text.partition("\n\nDebug source:")
    if status := re.search(r"status code: (\d{3}[A-Za-z ]*)", summary):
        fields = re.findall(r"<(?:Code|Message)>([^<\n]*)", summary)
        cause = ": ".join([f"the store answered {status[1].strip()}", *fields])
    else:
        reasons = re.findall(r'(?:message|error): "([^"]+)"|\b(TimedOut|IncompleteMessage|IncompleteBody)\b', details)
        cause = ": ".join([summary.partition("\n")[0], *["".join(each) for each in reasons[-1:]]])
    if re.search(r"169\.254\.|metadata\.google", summary):
        cause = f"the environment has no credentials, and this machine's cloud gave none ({cause})"
    elif status and status[1].startswith(("400", "401", "403")):  # S3 answers an expired token with 400
        cause += " (check that the credentials in the environment are right, have not expired, and allow this)"
    cause = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", cause)
    for variable, value in os.environ.items():
        if _SECRET_VARIABLE.match(variable) and len(value) >= 8:
            cause = cause.replace(value, f"${variable}")
    return cause
