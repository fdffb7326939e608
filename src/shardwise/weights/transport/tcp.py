"""Between hosts: raw bytes on several streams, straight from and into contiguous host memory."""

from shardwise.base.wire import Channel, Message, Ok
from shardwise.weights.transport.packing import gathered, scattering
from shardwise.weights.transport.protocol import Index, Seconds, Snapshot, Source
from shardwise.weights.transport.routes import Route, RoutedLink, Routes

_GATE_SHARE = 0.8  # of the reader's patience, so that it hears the reason and not its own timeout


class Fetch(Message, frozen=True, tag="Fetch"):
    """Answered by `Ok`, each batch's bytes, and a second `Ok` if the snapshot lasted."""

    route: Index
    snapshot: Snapshot
    patience: Seconds


def serve_fetch(request: Fetch, source: Source, routes: Routes, channel: Channel) -> None:
    source.gate(request.snapshot, request.patience * _GATE_SHARE)
    route = routes.packed(request.route, request.snapshot.slot, turns=routes.turns)
    channel.send(Ok())
    for packed in gathered(route, routes.turns):
        address = packed.flat.data_ptr()
        if arena := next((arena for arena in source.arenas or () if arena.contains(address)), None):
            # The kernel sends the pages themselves. The reader's lease keeps them as they are until it has them.
            channel.write_file(arena.descriptor, address - arena.address, packed.flat.nbytes)
        else:
            channel.write(packed.bytes)
    source.gate(request.snapshot, 0)
    channel.send(Ok())


class TcpLink(RoutedLink):
    def run(self, route: Route, snapshot: Snapshot) -> int:
        route.channel.call(Fetch(route.number, snapshot, self.reader.patience), Ok, self.reader.patience)
        for packed in scattering(route.packed, self.turns):
            route.channel.read_into(packed.bytes)
        route.channel.receive(Ok)
        return sum(packed.flat.nbytes for packed in route.packed)
