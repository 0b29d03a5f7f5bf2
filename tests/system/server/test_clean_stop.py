"""A server that is told to stop answers the writes that it took. Clients send the rest again."""

import socket
import time

import pytest

from harness import PATIENCE_S, Kind, RkvError, Status, wait_until, wire

DURABLE = {"durability": "sync", "log_size": "16M"}
CLEAN = 1 << 13
LOADS = {
    "single": {},
    "pipeline": {"batches": 16, "size": 100},
    "batch": {"batches": 2, "pairs": 1500, "size": 100},
    "long": {"batches": 3, "size": 2_000_000},
}


def start_writers(connect):
    writers = {name: connect() for name in LOADS}
    for name, writer in writers.items():
        writer.count(name, **LOADS[name])
    return writers


def await_progress(reader):
    for name in LOADS:
        before = reader.get(name)
        wait_until(lambda key=name, old=before: reader.get(key) != old, f"{name} goes on", 60)


def check_counts(writers, reader):
    for name, writer in writers.items():
        assert writer.rest() == int(reader.get(name))


def test_restarts_under_writers_leave_no_write_in_doubt(serve, connect, transport):
    server = serve(**DURABLE)
    writers = start_writers(lambda: connect(server.url(transport)))
    reader = connect(server.url("tcp"))
    for _ in range(2):
        server.stop()
        server.start()
        await_progress(reader)
    check_counts(writers, reader)


def test_a_primary_that_stops_leaves_no_write_in_doubt(make_cluster, attach, transport):
    cluster = make_cluster(1, 1)
    writers = start_writers(lambda: attach(cluster, transport))
    reader = attach(cluster)
    primary = cluster.primary()
    primary.stop()
    primary.start()
    await_progress(reader)
    check_counts(writers, reader)


def test_a_primary_that_stops_waits_for_a_slow_replica(make_cluster, attach):
    cluster = make_cluster(1, 1, lease_ms=4000)
    writers = start_writers(lambda: attach(cluster))
    reader = attach(cluster)
    primary, replica = cluster.replica_group()
    replica.freeze()
    time.sleep(0.2)  # until a write waits for it
    primary.process.terminate()
    time.sleep(1)
    replica.thaw()
    primary.stop()
    primary.start()
    await_progress(reader)
    check_counts(writers, reader)


def test_a_replica_that_stops_leaves_no_write_in_doubt(make_cluster, attach, transport):
    cluster = make_cluster(1, 1)
    writers = start_writers(lambda: attach(cluster, transport))
    reader = attach(cluster)
    _, replica = cluster.replica_group()
    for _ in range(2):
        await_progress(reader)
        replica.stop()
        replica.start()
    await_progress(reader)
    check_counts(writers, reader)


def test_a_write_that_was_never_taken_fails_as_not_applied(serve, connect, transport):
    server = serve(**DURABLE)
    client = connect(server.url(transport))
    client.set_timeout(5000 if transport == "rdma" else 1500)
    client.count("key")
    server.stop()
    with pytest.raises(RkvError) as raised:
        client.receive()
    assert raised.value.status == Status.UNAVAILABLE
    assert int(connect(server.start().url("tcp")).get("key")) == raised.value.answer.done


def test_an_idle_client_writes_on_after_a_restart(serve, connect, transport):
    server = serve(**DURABLE)
    client = connect(server.url(transport))
    for count in (1, 2):
        assert client.op(Kind.INCREMENT, "key", delta=1).counter == count
        server.stop()
        server.start()


def slow_reader(server):
    """A connection with so small a window that most of what it is sent stays with the server."""
    connection = server.raw("tcp")
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    return connection


@pytest.mark.parametrize("size", [600_000, 20_000_000], ids=["in-the-socket", "in-the-server"])
def test_a_slow_tcp_reader_with_unread_requests_loses_no_reply(serve, connect, size):
    server = serve(threads=1, memory="64M", **DURABLE)
    connect(server.url("tcp")).fill("long", 1, size)
    add = wire.frame(wire.ADD, b"key", number=1, id=2)
    with slow_reader(server) as connection:
        connection.socket.sendall(add + wire.frame(wire.GET, b"long0", size=size))
        wait_until(lambda: server.stat("requests_get") == 1, "it has taken both")
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log, "it is stopping")
        time.sleep(0.1)
        connection.socket.sendall(add * 10)  # To a closed socket, this would earn a reset.
        replies = list(iter(connection.receive, None))
    assert (replies[-1].type, replies[-1].flags) == (wire.GOODBYE, CLEAN)
    assert server.process.wait(PATIENCE_S) == 0
    server.stop()
    answered = sum(reply.type == wire.ADD for reply in replies)
    assert int(connect(server.start().url("tcp")).get("key")) == answered


def test_a_peer_that_reads_nothing_does_not_keep_it_from_stopping(serve, connect):
    server = serve(stall_timeout_ms=3_600_000)
    connect(server.url("tcp")).fill("long", 1, 20_000_000)
    with slow_reader(server) as connection:
        connection.socket.sendall(wire.frame(wire.GET, b"long0", size=20_000_000))
        wait_until(lambda: server.stat("requests_get") == 1, "it has taken the get")
        server.stop()
