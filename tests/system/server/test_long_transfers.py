"""A long value on its way holds up no short call on the same connection."""

import pytest

from harness import Status, wait_until, wire

LONG = 64 << 20  # far more than sockets hold


@pytest.fixture
def server(serve, connect):
    server = serve(memory="256M", stall_timeout_ms=1000)
    client = connect(server.url("local"))
    client.fill("long", 1, LONG)
    client.fill("medium", 1, 1 << 20)
    client.put("short", "v")
    return server


def get(key, id):
    return wire.frame(wire.GET, key, size=LONG, id=id)


def bytes_before_the_end_of(connection, id):
    """Of other replies."""
    count = 0
    while (reply := connection.receive()).id != id or reply.flags & wire.MORE:
        count += len(reply.data) if reply.id != id else 0
    assert reply.status == Status.OK
    return count


def test_shorter_replies_pass_a_long_one(server):
    with server.raw("tcp") as connection:
        connection.socket.sendall(get(b"long0", 1))
        assert connection.receive().flags & wire.MORE
        connection.socket.sendall(get(b"short", 2) + get(b"medium0", 3))
        assert bytes_before_the_end_of(connection, 2) + bytes_before_the_end_of(connection, 3) < (
            LONG / 2
        )
        assert bytes_before_the_end_of(connection, 1) == 0


def test_a_cancelled_reply_ends_early(server):
    with server.raw("tcp") as connection:
        connection.socket.sendall(get(b"long0", 1))
        count = len(connection.receive().data)
        connection.socket.sendall(wire.frame(wire.CANCEL, id=1) + wire.frame(wire.CANCEL, id=9))
        while (piece := connection.receive()).flags & wire.MORE:
            count += len(piece.data)
        assert count < LONG / 2
        assert connection.ask(get(b"short", 2)).data == b"v"


def test_reads_go_between_the_pieces_of_a_put(server):
    with server.raw("tcp") as connection:
        connection.socket.sendall(wire.frame(wire.PUT, b"short", b"ne", size=3, flags=wire.MORE))
        assert connection.ask(get(b"short", 2)).data == b"v"
        assert connection.ask(wire.frame(wire.PIECE, data=b"w")).status == Status.OK
        assert connection.ask(get(b"short", 2)).data == b"new"


def test_reads_do_not_keep_a_stalled_put_alive(server):
    with server.raw("tcp") as connection:
        start = wire.frame(wire.PUT, b"key", bytes(100_000), size=LONG, flags=wire.MORE, id=7)
        connection.socket.sendall(start)
        reply = wait_until(
            lambda: (reply := connection.ask(get(b"medium0", 2))).id == 7 and reply, "it is refused"
        )
        assert reply.status == Status.TIMEOUT
        assert server.stat("upload_bytes") == 0


def test_requests_do_not_keep_an_unread_reply_alive(server):
    with server.raw("tcp") as connection:
        connection.socket.sendall(get(b"long0", 1))

        def is_cut_off():
            try:
                connection.socket.sendall(wire.frame(wire.CANCEL, id=9) * 25_000)
            except ConnectionError:
                return True
            return False

        wait_until(is_cut_off, "the server gives up on the reader")
    assert server.stat("stalled_transfers") == 1


def test_only_an_rdma_connection_may_stage_a_value(server):
    for request in (
        wire.frame(wire.STAGE, b"key", bytes(4), size=LONG),
        wire.frame(wire.PUT, b"key", bytes(4), size=LONG, flags=wire.STAGED),
    ):
        with server.raw("tcp") as connection:
            assert connection.ask(request).status == Status.PROTOCOL


def test_an_iwarp_client_at_the_tcp_port_is_answered_in_its_own_words(serve):
    with serve().raw("tcp", greet=False) as connection:
        connection.socket.sendall(b"MPA ID Req Frame" + bytes([0x50, 2, 0, 0]))
        answer = connection.socket.recv(4096)
    assert answer.startswith(b"MPA ID Rep Frame\x30\x02\x00\x98\0\0\0\0RKVR")
    assert b"does not serve iWARP" in answer
