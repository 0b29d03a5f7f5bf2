"""Reads that need nothing from the server's process."""

import time

import pytest

from harness import RkvError, Status, wait_until

HEARTBEAT_MS = 500
STALL_TIMEOUT_MS = 2000


def test_a_stopped_server_still_gives_hits_and_misses_of_keys_never_read(serve, connect, one_sided):
    server = serve(heartbeat_ms=HEARTBEAT_MS, stall_timeout_ms=STALL_TIMEOUT_MS)
    reader, writer = connect(server.url(one_sided)), connect(server.url("local"))
    # Enough to split the index after the reader has learnt its shape.
    writer.fill("key", 6000, 100)
    assert server.stat("index_splits") > 0

    server.freeze()
    assert reader.hits("key", 100, 100, batch=1) == 100
    time.sleep(1.5 * max(4 * HEARTBEAT_MS, STALL_TIMEOUT_MS) / 1000)
    assert reader.hits("key", 1000, 100, first=100) == 1000
    assert reader.hits("absent", 200, 100) == 0
    stats = reader.stats()
    assert (stats.transport, stats.reads, stats.one_sided) == (one_sided, 1300, 1300)

    # The server must not take its own absence for the client's.
    server.thaw()
    reader.put("after", "the pause")
    assert writer.get("after") == b"the pause"
    assert reader.stats().reconnects == 0


def test_a_write_to_a_stopped_server_ends_with_an_unknown_outcome(serve, connect, transport):
    server = serve()
    client = connect(server.url(transport))
    client.put("key", "old")
    server.freeze()
    client.set_timeout(300)
    with pytest.raises(RkvError) as failure:
        client.put("key", "new")
    assert failure.value.status == Status.OUTCOME_UNKNOWN
    server.thaw()
    client.set_timeout(60000)
    assert client.get("key") in (b"old", b"new")


def test_gets_leave_the_request_counts_alone(serve, connect, one_sided):
    server = serve()
    client = connect(server.url(one_sided))
    client.fill("key", 200, 64)
    assert client.hits("key", 400, 64) == 200
    assert (server.stat("requests_put"), server.stat("requests_get")) == (200, 0)


def test_values_are_read_from_each_of_many_small_slices(serve, connect, one_sided):
    server = serve(memory="24M", slice_size="1M", when_full="refuse")
    assert server.stat("arena_slices") == 24
    writer, reader = connect(server.url("local")), connect(server.url(one_sided))
    size = 30000
    with pytest.raises(RkvError) as failure:
        writer.fill("key", 1000, size, batch=1)
    assert failure.value.status == Status.FULL
    stored = failure.value.answer.done
    # The server keeps a little in reserve, but no more than a slice or two can be without a value.
    assert stored * size > 21 << 20

    server.freeze()
    assert reader.hits("key", stored, size, batch=4) == stored


def test_no_client_returns_a_value_from_a_killed_servers_arena(serve, connect, transport):
    server = serve()
    clients = [connect(server.url(transport)) for _ in range(3)]
    clients[0].fill("key", 100, 64, seed=1)
    for client in clients:
        assert client.hits("key", 100, 64, seed=1) == 100  # which also warms its token cache

    server.kill()
    server.start()
    connect(server.url("local")).fill("key", 50, 64, seed=2)
    for client in clients:
        assert client.hits("key", 100, 64, seed=2) == 50
        client.put("again", "yes")
        assert client.stats().reconnects == 1


def test_reads_fail_while_the_server_is_dead_and_recover_with_it(serve, connect, transport):
    server = serve()
    client = connect(server.url(transport))
    client.put("key", "old")
    assert client.get("key") == b"old"
    server.kill()
    client.set_timeout(500)
    with pytest.raises(RkvError) as failure:
        client.get("key")
    assert failure.value.status in (Status.UNAVAILABLE, Status.TIMEOUT)

    server.start()
    client.set_timeout(60000)
    assert client.get("key") is None
    wait_until(lambda: server.stat("connections") == 2, "only the client and the asker are there")
