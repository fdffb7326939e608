"""Open and accept connections. Each side proves that it has the secret before any message is decoded."""

import contextlib
import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable

from shardwise.base import threads
from shardwise.base.wire import Channel, ConnectionLostError, Refusal
from shardwise.errors import InputError, ShardwiseError, SyncError
from shardwise.weights.transport import address, forks

_GREETING = b"shardwise sync 1"  # ends in the protocol's version
_NONCE_BYTES = _PROOF_BYTES = 32
_HANDSHAKE_SECONDS = 10.0
_LAST_REPLY_SECONDS = 1.0
_MOST_HANDSHAKES = 512
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
_UNACKNOWLEDGED_SECONDS = 30  # as long as those probes take

Where = tuple[str, int] | str
"""An IP address and port, or the name of a Unix socket that vanishes with its process."""

log = logging.getLogger(__name__)


class NobodyListensError(ConnectionLostError):
    """The host answers, so the link is sound, but no process has that address."""


def dial(where: Where, secret: bytes, peer: str, timeout: float) -> Channel:
    try:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(_socket_for(where))
            connection.settimeout(timeout)
            connection.connect(_native(where))
            # With nobody listening on a loopback port, the kernel can connect a socket to itself.
            if isinstance(where, tuple) and connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("Connection refused")
            channel = _channel(connection, peer, timeout)
            on_failure.pop_all()
    except OSError as error:
        kind = NobodyListensError if isinstance(error, ConnectionRefusedError) else ConnectionLostError
        raise kind(f"cannot reach {peer}: {error.strerror or error}") from None
    try:
        ours = secrets.token_bytes(_NONCE_BYTES)
        channel.write(_GREETING + ours)
        theirs = _read_greeting(channel)
        channel.write(_proof(secret, b"client", theirs + ours))
        if not hmac.compare_digest(_read(channel, _PROOF_BYTES), _proof(secret, b"server", theirs + ours)):
            raise InputError(f"{peer} has a different secret")
    except BaseException:
        channel.close()
        raise
    return channel


def give_up_on_silence(channel: Channel) -> None:
    """End a TCP connection whose peer's host acknowledges nothing. The kernel would resend for a quarter of an hour."""
    channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNACKNOWLEDGED_SECONDS)


class Listener:
    """Runs `serve` on a thread for each peer that has the secret.

    An error while serving goes to that peer, and ends only its connection. If the listener itself fails,
    it refuses new peers, and `failures` has the reason for its owner.
    """

    def __init__(self, where: Where, secret: bytes, serve: Callable[[Channel], None]) -> None:
        self._secret, self._serve = secret, serve
        try:
            with contextlib.ExitStack() as on_failure:
                self._socket = on_failure.enter_context(_socket_for(where))
                self._socket.bind(_native(where))
                self._socket.listen(socket.SOMAXCONN)
                on_failure.pop_all()
        except OSError as error:
            shown = address.join(*where) if isinstance(where, tuple) else where
            raise SyncError(f"cannot listen on {shown}: {error.strerror}") from None
        self.port: int = self._socket.getsockname()[1] if isinstance(where, tuple) else 0
        self.failures = threads.Failures(self._give_up, SyncError)
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._threads: dict[Channel, threads.Job[None]] = {}
        self._stopped = threading.Event()
        self._acceptor = threads.start("accept", self._accept, errors_to=self.failures)

    def stop_accepting(self) -> None:
        self._refuse_peers()
        self._acceptor.join(_HANDSHAKE_SECONDS)
        self._socket.close()

    def close(self) -> None:
        self.stop_accepting()
        serving = self._threads.copy()
        for channel in serving:
            channel.stop_listening()
        last_replies = time.monotonic() + _LAST_REPLY_SECONDS
        for channel, thread in serving.items():
            thread.join(max(0, last_replies - time.monotonic()))
            channel.interrupt()
            thread.join(_HANDSHAKE_SECONDS)

    def _refuse_peers(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _give_up(self, error: ShardwiseError) -> None:
        self._refuse_peers()
        log.error("no more connections are accepted: %s", error)

    def _accept(self) -> None:
        while not self._stopped.is_set():
            try:
                connection, origin = self._socket.accept()
            except OSError:  # closed, or out of descriptors for now
                self._stopped.wait(0.05)
                continue
            forks.close_in_children(connection)
            if self._handshakes.acquire(blocking=False):
                self._start_serving(connection, address.join(*origin[:2]) if origin else "a local peer")
            else:
                connection.close()

    def _start_serving(self, connection: socket.socket, peer: str) -> None:
        try:
            channel = _channel(connection, peer, _HANDSHAKE_SECONDS)
            job = threads.start("serve", self._run, channel, errors_to=self.failures)
        except (OSError, RuntimeError) as error:  # the peer has left already, or no thread is to be had for now
            log.warning("dropped the connection from %s: %s", peer, error)
            self._handshakes.release()
            connection.close()
            return
        self._threads[channel] = job
        job.add_done_callback(lambda _: self._threads.pop(channel))

    def _run(self, channel: Channel) -> None:
        try:
            if self._admit(channel):
                self._serve(channel)
        except ConnectionLostError:
            pass
        except ShardwiseError as error:
            _refuse(channel, error)
        except Exception as error:
            log.exception("dropped the connection from %s", channel.peer)
            _refuse(channel, SyncError(f"the other side failed with {type(error).__name__}: {error}"))
        finally:
            channel.close()

    def _admit(self, channel: Channel) -> bool:
        try:
            ours = secrets.token_bytes(_NONCE_BYTES)
            channel.write(_GREETING + ours)
            nonces = ours + _read_greeting(channel)
            admitted = hmac.compare_digest(_read(channel, _PROOF_BYTES), _proof(self._secret, b"client", nonces))
            channel.write(_proof(self._secret, b"server", nonces) if admitted else bytes(_PROOF_BYTES))
        except ShardwiseError:
            return False
        finally:
            self._handshakes.release()
        return admitted


def _refuse(channel: Channel, error: ShardwiseError) -> None:
    with contextlib.suppress(SyncError):
        channel.set_timeout(_HANDSHAKE_SECONDS)
        channel.send(Refusal.of(error))


def _socket_for(where: Where) -> socket.socket:
    if isinstance(where, str):
        made = socket.socket(socket.AF_UNIX)
    else:
        made = socket.socket(socket.AF_INET6 if ":" in where[0] else socket.AF_INET)
        # Also when dialling: the kernel may lend a reader the very port that a publisher is about to need.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    forks.close_in_children(made)
    return made


def _native(where: Where) -> Where:
    return f"\0shardwise-{where}" if isinstance(where, str) else where


def _channel(connection: socket.socket, peer: str, timeout: float) -> Channel:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
    channel = Channel(connection, peer)
    channel.set_timeout(timeout)
    return channel


def _read(channel: Channel, nbytes: int) -> bytes:
    data = bytearray(nbytes)
    channel.read_into(data)
    return bytes(data)


def _read_greeting(channel: Channel) -> bytes:
    """The peer's nonce."""
    if _read(channel, len(_GREETING)) != _GREETING:
        raise InputError(f"{channel.peer} is not shardwise, or speaks another version of its protocol")
    return _read(channel, _NONCE_BYTES)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")
