"""Typed messages over a socket: a four-byte length, then MessagePack checked against a declared type."""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec

from shardwise import errors
from shardwise.errors import DeadlineError, ShardwiseError, SyncError

MAX_MESSAGE_BYTES = 64 << 20
MOST_PARTS = 1024  # Linux's IOV_MAX
_LENGTH = struct.Struct("<I")
_REST_OF_MESSAGE_SECONDS = 10.0
_FIRST_READ_BYTES = 1 << 20

Reply = TypeVar("Reply")


class Message(msgspec.Struct, array_like=True, frozen=True):
    """Each kind spells out its tag, so that renaming its class does not change the wire."""


class Ok(Message, frozen=True, tag="Ok"):
    pass


class Refusal(Message, frozen=True, tag="Refusal"):
    """An error on its way to another process."""

    kind: str
    text: str

    @staticmethod
    def of(error: ShardwiseError) -> "Refusal":
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return Refusal(public.__name__, str(error))

    def error(self) -> ShardwiseError:
        kind = getattr(errors, self.kind, None)
        return kind(self.text) if isinstance(kind, type) and issubclass(kind, ShardwiseError) else SyncError(self.text)


class ConnectionLostError(SyncError):
    pass


@cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(expected)


def decode(data: bytes | bytearray, expected: Any) -> Any:
    try:
        return _decoder(expected).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SyncError(f"malformed message: {error}") from None


def _unless_refused(message: Reply | Refusal) -> Reply:
    if isinstance(message, Refusal):
        raise message.error()
    return message


def _beyond(parts: Sequence[memoryview], count: int) -> Iterator[memoryview]:
    """What is left of these runs of bytes after the first `count` bytes."""
    if count == sum(map(len, parts)):
        return
    for part in parts:
        if count < len(part):
            yield part[count:]
        count = max(0, count - len(part))


class Channel:
    """One connection. Timeouts are the kernel's, so that a large read or write is a single system call."""

    def __init__(self, connection: socket.socket, peer: str, limit: int = MAX_MESSAGE_BYTES) -> None:
        self.socket, self.peer, self._limit = connection, peer, limit
        self._timeout: float | None = None
        connection.settimeout(None)

    def set_timeout(self, seconds: float | None) -> None:
        """How long a read or write may make no progress. None suits only an idle server."""
        if seconds != self._timeout:
            micros = 0 if seconds is None else max(1, int(min(seconds, 1e9) * 1e6))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                with contextlib.suppress(OSError):  # closed: the next read or write says so
                    self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(micros, 10**6)))
            self._timeout = seconds

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        if len(body) > self._limit:
            raise SyncError(f"a message of {len(body)} bytes for {self.peer} is over the limit of {self._limit}")
        self.write(_LENGTH.pack(len(body)) + body)

    def receive(self, expected: type[Reply] | Any) -> Reply:
        """The next message, which must be of the `expected` type or union. A `Refusal` is raised."""
        return _unless_refused(self._next(expected))

    def call(self, request: Message, expected: type[Reply], timeout: float) -> Reply:
        self.set_timeout(timeout)
        try:
            self.send(request)
            reply = self._next(expected)
        except BaseException:
            self.interrupt()  # a late reply would be taken for the answer to the next request
            raise
        return _unless_refused(reply)

    def write(self, data: Any) -> None:
        try:
            self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._failure(error) from None

    def write_parts(self, parts: Sequence[memoryview]) -> None:
        """Write up to `MOST_PARTS` runs of bytes, as a rule in one system call."""
        try:
            count = self.socket.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._failure(error) from None
        for rest in _beyond(parts, count):
            self.write(rest)

    def write_file(self, descriptor: int, offset: int, count: int) -> None:
        stop = offset + count
        try:
            while offset < stop:
                offset += os.sendfile(self.socket.fileno(), descriptor, offset, stop - offset)
        except OSError as error:
            raise self._failure(error) from None

    def read_into(self, buffer: Any) -> None:
        rest = memoryview(buffer)
        try:
            while rest.nbytes:
                count = self.socket.recv_into(rest, 0, socket.MSG_WAITALL)
                if not count:
                    raise ConnectionResetError("closed")
                rest = rest[count:]
        except OSError as error:
            raise self._failure(error) from None

    def read_parts(self, parts: Sequence[memoryview]) -> None:
        """Fill up to `MOST_PARTS` runs of bytes, as a rule in one system call."""
        try:
            count = self.socket.recvmsg_into(parts, 0, socket.MSG_WAITALL)[0]
        except OSError as error:
            raise self._failure(error) from None
        for rest in _beyond(parts, count):
            self.read_into(rest)

    def send_descriptor(self, descriptor: int) -> None:
        try:
            socket.send_fds(self.socket, [b"d"], [descriptor])
        except OSError as error:
            raise self._failure(error) from None

    def receive_descriptor(self) -> int:
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
            if not data:
                raise ConnectionResetError("closed")
        except OSError as error:
            raise self._failure(error) from None
        if not descriptors:  # the kernel drops one that it has no number for
            raise SyncError(f"cannot take the shared memory of {self.peer}: Too many open files")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def readable(self, seconds: float = 0) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(1000 * seconds))

    def hung_up(self) -> bool:
        """Whether the connection has ended, even if something that the peer sent is still unread."""
        poller = select.poll()
        try:
            poller.register(self.socket, select.POLLRDHUP)
        except ValueError:  # closed here
            return True
        return bool(poller.poll(0))

    def stop_listening(self) -> None:
        """Wake a thread that waits for a request, but let a reply under way go out."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def interrupt(self) -> None:
        """End the connection, waking any thread that waits on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.socket.close()

    def _next(self, expected: type[Reply] | Any) -> Reply | Refusal:
        header = bytearray(_LENGTH.size)
        self.read_into(header)
        (length,) = _LENGTH.unpack(header)
        if length > self._limit:
            raise SyncError(f"{self.peer} sent a message of {length} bytes, over the limit of {self._limit}")
        return decode(self._read_body(length), expected | Refusal)  # type: ignore[no-any-return]

    def _read_body(self, length: int) -> bytearray:
        """Memory grows with what has arrived, not with what the length promises."""
        idle = self._timeout is None
        if idle:
            self.set_timeout(_REST_OF_MESSAGE_SECONDS)
        body = bytearray()
        while len(body) < length:
            part = bytearray(min(length - len(body), max(len(body), _FIRST_READ_BYTES)))
            self.read_into(part)
            body += part
        if idle:
            self.set_timeout(None)
        return body

    def _failure(self, error: OSError) -> SyncError:
        if isinstance(error, BlockingIOError):
            return DeadlineError(f"{self.peer} has not answered for {self._timeout:.3g} s")
        return ConnectionLostError(f"lost the connection to {self.peer}")
