"""Clients that die, freeze, dawdle or push too hard cost the server and the others nothing."""

import contextlib
import time

import pytest

from harness import client as options
from harness import lab, wait_until, wire

HOUR_MS = 3_600_000


def test_a_hundred_killed_clients_leave_nothing_behind(serve, connect, one_sided):
    server = serve()
    pinned_kib = server.memory_kib("VmPin")
    witness = connect(server.url(one_sided))
    witness.fill("kept", 100, 1000)

    def held():
        counts = server.stats()
        return {
            "connections": int(counts["connections"]),
            "upload_bytes": int(counts["upload_bytes"]),
            "queue pairs": server.queue_pairs() if one_sided == "rdma" else 0,
        }

    def kill_busy_clients(rounds):
        for number in range(rounds):
            victim = connect(server.url(one_sided))
            # By turns, a deep pipeline of short values and a value that travels in pieces.
            victim.flood(*(("short", 100, 200), ("long", 1, 140_000))[number % 2])
            victim.kill()

    baseline = held()
    assert baseline["queue pairs"] == (one_sided == "rdma")
    # The first rounds grow the heap to its working size, and give each worker its completion queue.
    kill_busy_clients(6)
    wait_until(lambda: held() == baseline, f"the server holds {baseline} again")
    heap_kib, descriptors = server.memory_kib("RssAnon"), server.descriptors()

    kill_busy_clients(100)
    wait_until(lambda: held() == baseline, f"the server holds {baseline} again")
    wait_until(lambda: server.descriptors() <= descriptors, "its descriptors are closed")
    # A sanitizer holds freed memory back, and reports leaks itself when the server exits.
    if not server.is_sanitized():
        assert server.memory_kib("RssAnon") - heap_kib < 2048
    assert witness.hits("kept", 100, 1000) == 100
    assert witness.stats().reconnects == 0
    # Receives that were posted for the dead stay in a shared queue for as long as it has a client.
    wait_until(lambda: server.memory_kib("VmPin") - pinned_kib < 2048, "little is still pinned")
    witness.close()
    wait_until(lambda: server.memory_kib("VmPin") == pinned_kib, "only the arena is pinned")


def test_frozen_clients_with_full_pipelines_stall_no_one(serve, connect, transport):
    # One worker serves them all, and no timeout clears them away.
    server = serve(threads=1, stall_timeout_ms=HOUR_MS, heartbeat_ms=HOUR_MS)
    for run in (("short", 3000, 100), ("long", 4, 300_000)):
        frozen = connect(server.url(transport))
        frozen.flood(*run)
        frozen.freeze()

    # Even the keys that they were writing can be written.
    client = connect(server.url(transport))
    for prefix in ("short", "long"):
        client.fill(prefix, 4, 500, seed=1)
    client.fill("other", 500, 1000)
    assert client.hits("other", 500, 1000) == 500
    assert server.stat("connections") == 4


def ask_without_reading(connection):
    """Asks for the value of `big` until the server takes no more, or 6 GB of replies are due."""
    requests = wire.frame(wire.GET, b"big0", size=1 << 20) * 1000
    connection.socket.settimeout(0.5)
    with contextlib.suppress(TimeoutError, ConnectionError):
        for _ in range(100):
            connection.socket.sendall(requests)


@pytest.mark.parametrize("kind", ["local", "tcp"])
def test_a_client_that_never_reads_costs_bounded_memory_and_stalls_no_one(serve, connect, kind):
    server = serve(threads=1, stall_timeout_ms=HOUR_MS)
    client = connect(server.url("tcp"))
    client.fill("big", 1, 60000)
    heap_kib = server.memory_kib("RssAnon")
    with server.raw(kind) as deaf:
        ask_without_reading(deaf)
        client.fill("big", 200, 60000, seed=1)
        assert client.hits("big", 200, 60000, seed=1) == 200
        if not server.is_sanitized():
            assert server.memory_kib("RssAnon") - heap_kib < 16 << 10


def test_a_client_that_never_reads_is_dropped_in_time(serve, connect):
    server = serve(stall_timeout_ms=1000)
    connect(server.url("local")).fill("big", 1, 60000)
    with server.raw() as deaf:
        ask_without_reading(deaf)
        wait_until(lambda: server.stat("connections") == 2, "the deaf client is dropped")


@pytest.mark.parametrize(
    ("poll_us", "flags", "io_uring"), [(None, 0, "auto"), (0, options.NO_SPIN, "off")]
)
def test_single_requests_after_idle_gaps_never_hang(
    serve, connect, transport, poll_us, flags, io_uring
):
    # A heartbeat would wake a side that had missed its wake-up.
    server = serve(poll_us=poll_us, io_uring=io_uring, heartbeat_ms=HOUR_MS)
    clients = [connect(server.url(transport), flags=flags, timeout_ms=30000) for _ in range(2)]
    for seed, client in enumerate(clients):
        client.send("dawdle", 600, seed)
    for client in clients:
        answer = client.receive()
        assert (answer.done, answer.wrong) == (600, 0)
        assert answer.slowest_ms < 30000, "only its deadline woke the client"


@pytest.mark.lab
def test_ten_times_the_queue_depth_causes_no_rnr_event(serve, connect):
    server = serve(memory="64M", threads=1)
    client = connect(server.url("rdma"))
    before = lab.rnr_events()
    count, size = 10 * 128, 9000  # no queue of a link is deeper than 128
    # Each value is too long to share a message, and all are submitted at once.
    client.send("fill", "key", 0, count, size, 0, count)
    # A server that pauses reposts no receives, so only credits hold the client back.
    wait_until(lambda: server.stat("requests_put"), "the puts have begun")
    server.freeze()
    time.sleep(0.5)
    server.thaw()
    assert client.receive().done == count
    assert server.stat("rdma_messages_in") >= count
    assert client.hits("key", count, size, batch=count) == count
    assert lab.rnr_events() == before
    assert server.stat("rdma_completion_errors") == 0


def test_a_long_reply_goes_on_when_a_full_socket_empties_at_once(serve, connect):
    server = serve(start=False)
    server.executable = "kvserver_with_a_full_socket"
    client = connect(server.start().url("tcp"))
    client.fill("long", 1, 2_000_000)
    assert client.hits("long", 1, 2_000_000) == 1
    assert "a socket was full" in server.log
    assert client.stats().reconnects == 0
