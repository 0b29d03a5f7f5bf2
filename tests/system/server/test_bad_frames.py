"""A peer that breaks the protocol loses its own connection, and nobody else notices."""

import contextlib
import random
import socket

import pytest

from harness import Status, wait_until, wire
from harness.wire import frame

PUT = frame(wire.PUT, b"key0", b"overwritten", size=11)

# What follows a proper greeting.
MALFORMED = {
    "a length of zero": frame(wire.PING, claimed_bytes=0),
    "a length shorter than a header": frame(wire.PING, claimed_bytes=47),
    "a key longer than its frame": frame(wire.GET, b"key0", claimed_key_bytes=400),
    "a length just over the limit": frame(wire.PUT, claimed_bytes=wire.FRAME_BYTES_MAX + 1),
    "a length of 2^31": frame(wire.PUT, b"key0", claimed_bytes=1 << 31),
    "a length of 2^32 - 1": frame(wire.PUT, b"key0", claimed_bytes=(1 << 32) - 1),
    "a get with the library's own RKV_RANGE": frame(wire.GET, b"key0", flags=1 << 5),
    "a piece of nothing": frame(wire.PIECE, data=b"stray"),
    "more data than the put announced": frame(wire.PUT, b"key0", b"overwritten", size=3),
    "less data than the put announced": frame(wire.PUT, b"key0", b"over", size=11),
    "a request inside a put": frame(wire.PUT, b"key0", b"over", size=11, flags=wire.MORE) + PUT,
    "a piece past the end": frame(wire.PUT, b"key0", b"over", size=11, flags=wire.MORE)
    + frame(wire.PIECE, data=b"x" * 100),
    "a second greeting": wire.hello(),
}

# What comes in place of a greeting.
UNGREETED = {
    "a put": PUT,
    "another magic": wire.hello(magic=0x50545448),
    "a later version": wire.hello(version=999),
    "a short greeting": frame(wire.HELLO, data=b"RKV1"),
    "an unknown protocol": b"\xff" * 60,
}


@pytest.fixture(params=["local", "tcp"])
def kind(request):
    return request.param


@pytest.fixture
def server(serve, connect, kind):
    """With a bystander, who must keep its connection and its values."""
    # No timeout may come to the rescue: the server must see each fault for itself.
    server = serve(stall_timeout_ms=3_600_000)
    bystander = connect(server.url(kind))
    bystander.fill("key", 20, 100)
    yield server
    wait_until(lambda: server.stat("connections") == 2, "the offenders are gone")
    assert bystander.hits("key", 20, 100) == 20
    bystander.put("still", "here")
    assert bystander.stats().reconnects == 0
    assert server.stat("upload_bytes") == 0


def assert_thrown_out(connection, case):
    replies = list(iter(connection.receive, None))
    assert replies, f"{case}: closed with no word of why"
    assert replies[-1].status != Status.OK and replies[-1].data, f"{case}: {replies}"


def test_a_malformed_or_oversized_frame_ends_its_connection(server, kind):
    for case, request in MALFORMED.items():
        with server.raw(kind) as connection:
            connection.socket.sendall(request)
            assert_thrown_out(connection, case)
    assert server.stat("protocol_errors") == len(MALFORMED)


def test_a_bad_greeting_ends_its_connection(server, kind):
    for case, request in UNGREETED.items():
        with server.raw(kind, greet=False) as connection:
            connection.socket.sendall(request)
            assert_thrown_out(connection, case)


def test_a_put_that_is_cut_short_anywhere_is_not_applied(server, kind):
    in_pieces = frame(wire.PUT, b"key0", b"over", size=11, flags=wire.MORE)
    in_pieces += frame(wire.PIECE, data=b"written")
    for request in (PUT, in_pieces):
        for length in range(1, len(request)):
            with server.raw(kind) as connection:
                connection.socket.sendall(request[:length])
                connection.socket.shutdown(socket.SHUT_WR)
                assert all(reply.type == wire.GOODBYE for reply in iter(connection.receive, None))


def test_random_bytes_end_their_connection(server, kind):
    for seed in range(50):
        with server.raw(kind) as connection:
            with contextlib.suppress(ConnectionError):
                connection.socket.sendall(random.Random(seed).randbytes(4096))
            assert all(reply.status != Status.OK for reply in iter(connection.receive, None))


def test_a_frame_that_arrives_byte_by_byte_is_served(server, kind):
    with server.raw(kind) as connection:
        request = frame(wire.PUT, b"slow", b"value", size=5)
        for byte in request[:-1]:
            connection.socket.sendall(bytes([byte]))
        assert connection.ask(request[-1:]).status == Status.OK
        assert connection.ask(frame(wire.GET, b"slow", size=100)).data == b"value"
