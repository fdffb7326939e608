"""Bad peers, aimed only at a publisher that the test itself starts on loopback."""

import socket
import struct
from contextlib import suppress

import msgspec
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from shardwise import InputError, SyncError
from shardwise.base import wire
from shardwise.weights.layout import Box
from shardwise.weights.sync import messages
from shardwise.weights.transport import address, connect, routes, server, tcp
from shardwise.weights.transport.protocol import Snapshot

SECRET = b"sixteen letters!"
REQUESTS = server.Request | messages.RankRequest | messages.ReaderRequest | messages.JoinAsRank | messages.JoinAsReader

plain = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.integers(0, 3) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4),
)
tags = st.sampled_from([kind.__name__ for kind in REQUESTS.__args__ if kind.__name__ != "Expose"])
almost_messages = st.builds(
    lambda tag, fields: msgspec.msgpack.encode([tag, *fields]), tags, st.lists(plain, max_size=5)
)


@pytest.fixture(scope="module")
def publisher():
    with shardwise.Publisher({"w": torch.arange(6.0)}, "127.0.0.1:0", secret=SECRET) as publisher:
        publisher.push(1)
        yield publisher


def ports(publisher):
    return {"catalog": address.parse(publisher.address), "weights": ("127.0.0.1", publisher._server.endpoint.port)}


def assert_still_serves(publisher):
    target = torch.zeros(6)
    with shardwise.Subscriber({"w": target}, publisher.address, secret=SECRET, transport="tcp") as subscriber:
        subscriber.pull(timeout=10)
    assert torch.equal(target, torch.arange(6.0))


@given(st.binary(max_size=64) | almost_messages)
@settings(max_examples=500)
def test_the_decoder_gives_a_message_or_our_error(data):
    try:
        assert isinstance(wire.decode(data, REQUESTS), wire.Message)
    except SyncError as error:
        assert "malformed" in str(error)


@pytest.mark.parametrize("service", ["catalog", "weights"])
def test_the_service_outlives_garbage(publisher, service, caplog):
    @given(st.binary(max_size=64) | almost_messages, st.integers(0, 3))
    def send(body, missing):
        channel = connect.dial(ports(publisher)[service], SECRET, service, 5)
        channel.write(struct.pack("<I", len(body) + missing) + body)
        channel.socket.shutdown(socket.SHUT_WR)
        while channel.socket.recv(1 << 16):  # the timeout would raise
            pass
        channel.close()

    send()
    assert_still_serves(publisher)
    assert not caplog.records


@pytest.mark.parametrize("service", ["catalog", "weights"])
def test_an_oversized_message_is_refused_from_its_length_alone(publisher, service):
    channel = connect.dial(ports(publisher)[service], SECRET, service, 5)
    channel.write(struct.pack("<I", 2**31))
    with pytest.raises(SyncError, match="over the limit"):
        channel.receive(wire.Ok)
    channel.close()
    assert_still_serves(publisher)


@pytest.mark.parametrize(
    "request_",
    [
        routes.Define(1, [routes.Parcel("float32", [(0, Box((4,), (3,)))])]),
        routes.Define(1, [routes.Parcel("float32", [(1, Box((0,), (1,)))])]),
        routes.Define(1, [routes.Parcel("float32", [(0, Box((0,), (6,)))] * 100_000)]),
        routes.Define(1, [routes.Parcel("object", [(0, Box((0,), (6,)))])]),
        tcp.Fetch(7, Snapshot(), 1),
    ],
)
def test_nothing_outside_the_published_pieces_can_be_asked_for(publisher, request_):
    channel = connect.dial(ports(publisher)["weights"], SECRET, "weights", 5)
    with pytest.raises(SyncError, match=r"no box|over the limit|malformed|no route"):
        channel.call(request_, wire.Ok, 5)
    channel.close()


@pytest.mark.parametrize("secret", [b"", b"another secret!!"])
def test_a_peer_without_the_secret_gets_nothing(publisher, secret):
    for where in (*ports(publisher).values(), publisher._server.endpoint.token):
        with pytest.raises(InputError, match="different secret"):
            connect.dial(where, secret, "it", 5)
    with pytest.raises(InputError, match="different secret"):
        shardwise.Subscriber({"w": torch.zeros(6)}, publisher.address, secret=secret)


def test_a_peer_that_skips_the_proof_is_not_answered(publisher):
    with socket.create_connection(ports(publisher)["catalog"], 5) as raw:
        join = msgspec.msgpack.encode(messages.JoinAsReader("intruder", "tcp", None))
        raw.sendall(connect._GREETING + bytes(64) + struct.pack("<I", len(join)) + join)
        received = b""
        with suppress(ConnectionResetError):
            while b"Welcome" not in received and (more := raw.recv(4096)):
                received += more
    assert b"Welcome" not in received


@pytest.mark.parametrize("kind", [shardwise.Publisher, shardwise.Subscriber])
def test_off_loopback_a_secret_is_needed(kind):
    with pytest.raises(InputError, match="SHARDWISE_SECRET"):
        kind({}, "0.0.0.0:0")


def test_a_port_that_a_reader_was_lent_is_still_free_for_a_publisher(publisher):
    channel = connect.dial(ports(publisher)["catalog"], SECRET, "it", 5)
    lent = address.join(*channel.socket.getsockname())
    channel.close()
    with shardwise.Publisher({}, lent) as second:
        assert second.address == lent


def test_only_loopback_is_listened_on(publisher):
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
