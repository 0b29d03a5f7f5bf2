"""The limits on connections and on the time to greet. test_bad_frames.py has those on a request's
size, and test_rude_clients.py those on unread replies."""

import contextlib
import select

import pytest

from harness import RkvError, Status, wait_until, wire


def test_past_the_limit_on_connections_a_client_is_told_the_flag(serve, connect, transport):
    server = serve(max_connections=2)
    first, second = (connect(server.url(transport)) for _ in range(2))
    with pytest.raises(RkvError, match="--max-connections") as caught:
        connect(server.url(transport))
    assert caught.value.status == Status.BUSY
    first.ping()
    second.close()

    def admitted():
        with contextlib.suppress(RkvError):
            return connect(server.url(transport))
        return None

    wait_until(admitted, "the place is free again")


def test_a_greeting_that_trickles_in_runs_out_of_time(serve):
    # The time to greet is 10 s, or the stall timeout if that is less.
    with serve(stall_timeout_ms=500).raw("tcp", greet=False) as slow:
        for byte in wire.frame(wire.HELLO, data=bytes(1200)):
            if select.select([slow.socket], [], [], 0.1)[0]:
                break
            slow.socket.sendall(bytes([byte]))
        goodbye = slow.receive()
        assert goodbye.status == Status.TIMEOUT and b"greet" in goodbye.data
