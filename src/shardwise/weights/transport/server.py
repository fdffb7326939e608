"""Serve one holder's memory over every transport."""

import secrets
import threading
from contextlib import ExitStack

from shardwise.base.wire import Channel, Ok
from shardwise.errors import InputError
from shardwise.weights import device
from shardwise.weights.transport import address, delta_stream, first_delta, group, nixl, proof, routes, shm, tcp
from shardwise.weights.transport.connect import Listener
from shardwise.weights.transport.lanes import MAX_BATCH_BYTES, MAX_WIDE_BATCH_BYTES
from shardwise.weights.transport.protocol import Source

Request = (
    shm.Map
    | nixl.Expose
    | routes.Define
    | tcp.Fetch
    | delta_stream.FindDeltas
    | delta_stream.LendDeltas
    | first_delta.FirstPatch
    | proof.Prove
    | group.SendToRank
)

_STALLED_READER_SECONDS = 600.0  # frees the thread; the reader's lease ended long before


class Server:
    def __init__(self, source: Source, ip: str, secret: bytes, sender: group.GroupSender | None = None) -> None:
        self._source, self._ip, self._sender = source, ip, sender
        self._nixl: nixl.NixlAgent | None = None
        self._nixl_lock = threading.Lock()
        token = secrets.token_hex(16)
        self._listeners = [Listener((ip, 0), secret, self._serve), Listener(token, secret, self._serve)]
        self.endpoint = address.Endpoint(
            token,
            address.host_id(),
            "" if address.is_wildcard(ip) else ip,
            self._listeners[0].port,
            tuple(map(device.identity, source.devices)),
            nixl.has_rdma(),
            sender.group.rank() if sender else None,
            address.REVISION,
        )

    def check(self) -> None:
        """Raise if readers can no longer connect."""
        for listener in self._listeners:
            listener.failures.check()

    def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        if self._nixl:
            self._nixl.close()

    def _serve(self, channel: Channel) -> None:
        # On a stream of its own, or its copies would queue behind the trainer's next step.
        with device.beside_compute(self._source.devices), ExitStack() as connected:
            self._answer_requests(channel, connected)

    def _answer_requests(self, channel: Channel, connected: ExitStack) -> None:
        """What is put on `connected` lasts until the reader has gone, however it goes."""
        defined = routes.Routes(self._source, MAX_WIDE_BATCH_BYTES if self._sender else MAX_BATCH_BYTES)
        while True:
            channel.set_timeout(None)
            request: Request = channel.receive(Request)
            channel.set_timeout(_STALLED_READER_SECONDS)
            match request:
                case shm.Map():
                    shm.serve_map(self._source, channel, connected)
                case nixl.Expose():
                    channel.send(self._expose())
                case routes.Define():
                    defined.define(request)
                    channel.send(Ok())
                case tcp.Fetch():
                    tcp.serve_fetch(request, self._source, defined, channel)
                case delta_stream.FindDeltas():
                    delta_stream.serve_found(request, self._source, defined, channel)
                case delta_stream.LendDeltas():
                    delta_stream.serve_lent(request, self._source, channel)
                case first_delta.FirstPatch():
                    first_delta.serve_patch(request, defined, channel)
                case proof.Prove():
                    proof.serve_proof(request, defined, channel)
                case group.SendToRank() if self._sender:
                    self._sender.submit(request, defined, channel)
                case _:
                    raise InputError("this holder was given no process group")

    def _expose(self) -> nixl.Exposure:
        with self._nixl_lock:
            self._nixl = self._nixl or nixl.NixlAgent(self._ip)
            return self._nixl.expose(self._source)
