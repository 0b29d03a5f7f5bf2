"""kvserver --take-over replaces a running server, and keeps its memory and its sockets."""

import contextlib
import itertools
import mmap
import os
import socket
import threading
import urllib.request

import pytest

from harness import PATIENCE_S, Kind, Status, free_port, free_ports, kvctl, wait_until, wire
from harness.namespaces import change, create, listing, within
from harness.takeover import successor_of, take_over

BLOCK = 4000
HOUR_MS = 3_600_000
DELETE_PREFIX = 25
LOADS = {
    "single": {},
    "pipeline": {"batches": 16, "size": 100},
    "long": {"batches": 2, "size": 300_000},
}


def await_progress(reader, names):
    for name in names:
        before = reader.get(name)
        wait_until(lambda key=name, old=before: reader.get(key) != old, f"{name} goes on", 60)


@pytest.mark.parametrize(
    ("transport", "durability"),
    [
        *itertools.product(["local", "tcp"], ["none", "async", "sync"]),
        pytest.param("rdma", "none", marks=pytest.mark.rdma),
    ],
)
def test_under_load_no_call_fails_and_no_write_is_lost(serve, connect, transport, durability):
    server = serve(durability=durability, when_full="refuse", log_size="16M")
    reader = connect(server.url(transport))
    reader.fill("short", 500, 100)
    reader.fill("chunked", 2, 300_000)
    loads = ["pipeline"] if transport == "rdma" else LOADS  # Soft-RoCE is slow.
    writers = {name: connect(server.url(transport)) for name in loads}
    for name, writer in writers.items():
        writer.count(name, **LOADS[name])
    for threads in (3, 1):
        take_over(server, threads=threads)
        assert "kept the last server's cache" in server.log
        await_progress(reader, loads)
    for name, writer in writers.items():
        assert writer.rest() == int(reader.get(name))
    assert (reader.hits("short", 500, 100), reader.hits("chunked", 2, 300_000)) == (500, 2)
    assert reader.stats().transport == transport
    assert (server.stat("disk_loads"), server.stat("warm_keys")) == (0, 0)


def test_an_idle_reader_sees_what_the_successor_writes(serve, connect, one_sided):
    server = serve()
    reader = connect(server.url(one_sided))
    reader.fill("key", 100, 100)
    assert reader.hits("key", 100, 100) == 100
    take_over(server)
    writer = connect(server.url("tcp"))
    writer.fill("key", 100, 100, seed=1)
    assert reader.hits("key", 100, 100, seed=1) == 100
    writer.flush()
    assert reader.hits("key", 100, 100) == 0


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_versions_ttls_and_pins_go_on(serve, connect, durability):
    server = serve(memory="8M", durability=durability)
    client = connect(server.url("local"))
    client.fill("pinned", 10, BLOCK)
    for i in range(10):
        assert client.op(Kind.PIN, f"pinned{i}", ttl_ms=HOUR_MS).status == Status.OK
    client.put("lasting", "a", ttl_ms=HOUR_MS)
    client.put("brief", "a", ttl_ms=1000)
    before = client.op(Kind.GET, "lasting")
    take_over(server)
    after = client.op(Kind.GET, "lasting")
    assert after.version == before.version and 0 < after.ttl_ms <= HOUR_MS
    assert client.op(Kind.PUT, "lasting", "b").version > before.version
    wait_until(lambda: server.stat("expirations") == 1, "the janitor finds the expired key")
    client.fill("flood", 6000, BLOCK, batch=256)
    assert client.hits("pinned", 10, BLOCK) == 10
    assert (server.stat("pinned_keys"), server.stat("disk_loads")) == (10, 0)


def test_eviction_still_knows_what_was_read(serve, connect):
    server = serve(memory="16M")
    client = connect(server.url("local"))
    client.fill("read", 100, BLOCK)
    client.fill("unread", 100, BLOCK)
    assert client.hits("read", 100, BLOCK) == 100
    take_over(server)
    client.fill("flood", 5000, BLOCK, batch=256)
    assert (client.hits("read", 100, BLOCK), client.hits("unread", 100, BLOCK)) == (100, 0)


@pytest.mark.parametrize("durability", ["none", "async"])
def test_namespaces_keep_their_keys_quotas_and_counts(serve, connect, durability):
    server = serve(memory="16M", durability=durability)
    url = server.url("local")
    create(url, quiet="5M", busy="5M", dropped="2M")
    quiet, busy = connect(within(url, "quiet")), connect(within(url, "busy"))
    quiet.fill("key", 800, BLOCK)
    assert quiet.op(Kind.PIN, "key0", ttl_ms=HOUR_MS).status == Status.OK
    connect(within(url, "dropped")).fill("key", 5000, 8, batch=1000)
    busy.fill("flood", 6000, BLOCK, batch=256)

    def counts():
        rows = listing(url)
        return [(rows[name]["keys"], rows[name]["evictions"]) for name in ("quiet", "busy")]

    assert quiet.hits("key", 810, BLOCK) == 800
    quiet.ping()
    change(url, "drop", "dropped")
    before = counts()
    take_over(server)
    after = counts()
    assert after[0] == (800, 0) and after[1][1] >= before[1][1] > 0 and sum(after[1]) == 6000
    assert (listing(url)["quiet"]["hits"], listing(url)["quiet"]["misses"]) == (800, 10)
    assert "dropped" not in listing(url) and server.stat("pinned_keys") == 1
    busy.fill("more", 6000, BLOCK, batch=256)
    assert (quiet.hits("key", 800, BLOCK), counts()[0]) == (800, (800, 0))
    wait_until(lambda: server.stat("keys") == 800 + counts()[1][0], "the dropped one is empty")


def test_a_churning_arena_loses_no_memory(serve, connect):
    server = serve(memory="16M")
    client = connect(server.url("local"))
    churners = [connect(server.url(transport)) for transport in ("local", "tcp")]
    for churner in churners:
        churner.churn(12_000_000)
    for threads in (4, 1, 2, 3, 1):
        evictions = server.stat("evictions")
        wait_until(lambda old=evictions: server.stat("evictions") > old + 200, "keys are evicted")
        take_over(server, threads=threads)
    for churner in churners:
        churner.rest()
    client.flush()
    wait_until(lambda: not server.stat("sweeping"), "the flush is swept")
    assert (server.stat("keys"), server.stat("record_bytes")) == (0, 0)
    assert server.stat("arena_free_bytes") % (1 << 20) == 0, "every page of records is free"
    client.fill("whole", 1, server.stat("value_bytes_max") // 2)


def test_flushed_keys_stay_gone(serve, connect):
    server = serve(memory="64M")
    client = connect(server.url("local"))
    client.fill("key", 200_000, 8, batch=1000)
    client.flush()
    take_over(server)
    assert (client.hits("key", 200_000, 8, batch=1000), server.stat("record_bytes")) == (0, 0)


def test_a_deletion_by_prefix_goes_on(serve, connect):
    server = serve(memory="64M", durability="sync")
    client = connect(server.url("local"))
    client.fill("gone", 30_000, 8, batch=1000)
    client.fill("kept", 100, 8)
    with server.raw() as connection:
        assert connection.ask(wire.frame(DELETE_PREFIX, data=b"gone", version=7)).status == 0
    take_over(server)
    wait_until(lambda: server.stat("keys") == 100, "the deletion ends")
    assert client.hits("kept", 100, 8) == 100


def test_keys_that_are_on_disk_alone_are_still_found(serve, connect):
    server = serve(memory="8M", durability="async")
    client = connect(server.url("local"))
    client.fill("key", 6000, BLOCK, batch=256)
    take_over(server)
    assert client.hits("key", 6000, BLOCK) == 6000
    server.kill()
    server.start()
    take_over(server)  # most likely while it warms
    wait_until(lambda: server.stats()["warm_state"] == "done", "the arena is warm")
    assert client.hits("key", 6000, BLOCK) == 6000


def test_a_probe_waits_and_is_never_refused(serve):
    server = serve(metrics_port=free_port())
    url = f"http://127.0.0.1:{server.options['metrics_port']}/readyz"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    answers, ended = [], threading.Event()

    def probe():
        while not ended.wait(0.001):
            try:
                with opener.open(url, timeout=PATIENCE_S) as response:
                    answers.append(response.status)
            except OSError as error:
                answers.append(error)

    prober = threading.Thread(target=probe)
    prober.start()
    try:
        for _ in range(3):
            take_over(server)
            seen = len(answers)
            wait_until(lambda old=seen: len(answers) > old + 1, "a probe is answered")
    finally:
        ended.set()
        prober.join()
    # One whose request this process was too slow to send is hung up on.
    assert all(answer == 200 or "503" not in str(answer) for answer in answers), answers
    assert not any("refused" in str(answer) for answer in answers)


def test_static_shards_are_taken_over_in_turn(serve, connect):
    ports = free_ports(2)
    shards = ",".join(f"127.0.0.1:{port}" for port in ports)
    servers = [serve(port=port, shards=shards) for port in ports]
    client, writer = connect(servers[0].url("tcp")), connect(servers[0].url("tcp"))
    client.fill("key", 1000, 100)
    writer.count("count", batches=4, size=100)
    for server in servers:
        take_over(server)
        await_progress(client, ["count"])
    assert writer.rest() == int(client.get("count"))
    assert client.hits("key", 1000, 100) == 1000


@pytest.mark.parametrize("replicas", [0, 1])
def test_a_member_hands_over_its_sockets_and_its_disk(make_cluster, attach, replicas):
    cluster = make_cluster(1, replicas)
    client, writer = attach(cluster), attach(cluster)
    client.fill("key", 1000, 100)
    writer.count("count", batches=4, size=100)
    for member in cluster.replica_group():
        take_over(member)
        assert "kept the last server's cache" not in member.log
        cluster.settle()
        await_progress(client, ["count"])
    assert writer.rest() == int(client.get("count"))
    assert client.hits("key", 1000, 100) == 1000


def test_with_no_server_it_just_starts(serve):
    server = serve(take_over=True)
    assert "there is nothing to take over" in server.log
    server.kill()
    assert "there is nothing to take over" in server.start().log
    server.stop()
    assert not list(server.socket_path.parent.glob("sock*"))


def test_a_server_that_cannot_hand_over_is_left_alone(serve):
    """Like 0.1.0, this one has no socket for a take-over."""
    server = serve()
    os.unlink(f"{server.socket_path}.take-over")
    assert "0.1.0, which cannot hand over" in successor_of(server).fail_to_start()
    assert kvctl(server.url("local"), "ping").returncode == 0


def test_flags_that_differ_are_named_and_no_client_notices(serve, connect, folder):
    server = serve(durability="sync")
    client = connect(server.url("local"))
    client.put("key", "value")
    for changes, cause in [
        ({"memory": "64M"}, "--memory was 32M and is now 64M"),
        ({"durability": "async"}, "--durability was sync and is now async"),
        ({"data_dir": folder / "other"}, f"--data-dir was {server.data_dir} and is now"),
        ({"resp_port": free_port()}, "--resp-port was not set and is now"),
        ({"port": free_port()}, f"--port was {server.port} and is now"),
        ({"secret_file": folder / "absent"}, "absent"),
    ]:
        successor = successor_of(server, **changes)
        assert successor._start() in (1, 2) and cause in successor.log
    assert (client.get("key"), client.stats().reconnects) == (b"value", 0)
    assert "--memory was 32M and is now 64M" in server.log


def test_clients_get_memory_that_they_cannot_write(serve):
    server = serve()
    for _ in range(2):
        with server.raw(greet=False) as connection, contextlib.ExitStack() as stack:
            connection.socket.sendall(wire.hello())
            fds = socket.recv_fds(connection.socket, 1 << 16, 10)[1]
            for fd in fds:
                stack.callback(os.close, fd)
            _, arena = fds
            for fd in fds:
                with pytest.raises(OSError):
                    mmap.mmap(fd, 4096)
                with pytest.raises(OSError):
                    os.pwrite(fd, b"x", 0)
            assert os.fstat(arena).st_mode & 0o777 == 0o400, "so no one opens it again to write"
        take_over(server)
