"""Either process may fail at any step of a take-over. The other then serves."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from harness import PATIENCE_S, Process, free_port, takeover, wait_until
from harness.takeover import MockSuccessor, await_resumption, message, successor_of, take_over


@pytest.fixture(params=["none", "sync"])
def loaded(request, serve, connect):
    """A server with keys and a writer. On return the keys and all its writes must be there."""
    server = serve(durability=request.param, metrics_port=free_port())
    client, writer = connect(server.url("local")), connect(server.url("tcp"))
    client.fill("key", 1000, 100)
    writer.count("count", batches=4, size=100)
    yield server
    before = client.get("count")
    wait_until(lambda: client.get("count") != before, "the writer goes on")
    assert writer.rest() == int(client.get("count"))
    assert client.hits("key", 1000, 100) == 1000
    assert (server.stat("disk_loads"), server.stat("warm_keys")) == (0, 0)


def test_a_successor_that_dies_before_its_claim_costs_nothing(loaded):
    with MockSuccessor(loaded.socket_path):
        pass
    with MockSuccessor(loaded.socket_path) as successor:
        successor.receive()
        successor.socket.send(b"nonsense")
        assert b"does not follow the protocol" in successor.receive()[2]
    with MockSuccessor(loaded.socket_path) as successor:
        successor.go()
    await_resumption(loaded)
    with MockSuccessor(loaded.socket_path) as successor:
        successor.go()
        successor.receive_image()
    await_resumption(loaded, 2)
    take_over(loaded)


def test_a_successor_that_cannot_start_says_why_in_both_logs(loaded):
    """It finds that out last, with the data directory open and the memory mapped."""
    successor = successor_of(loaded, cpus=8000)
    assert "--cpus has processor 8000" in successor.fail_to_start(2)
    await_resumption(loaded)
    cause = successor.log.rpartition("error: ")[2].strip()
    assert f"so this one goes on: {cause}" in loaded.log


def test_a_successor_may_fail_at_any_step(loaded):
    """Each runs out of descriptors a little later, until one gets as far as its bad --cpus."""
    causes = []
    while not causes or "--cpus" not in causes[-1]:
        successor = successor_of(loaded, cpus=8000)
        successor.prefix = ["prlimit", f"--nofile={8 + 3 * len(causes)}"]
        assert successor._start() in (1, 2)
        causes.append(successor.log.rpartition("error: ")[2])
        assert loaded.stat("keys") >= 1000
    assert len(set(causes)) > 3


def test_a_successor_that_hangs_is_killed(loaded):
    script = (
        "import socket, sys\n"
        "link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)\n"
        f"link.connect('{loaded.socket_path}.take-over')\n"
        f"link.send({message(takeover.GO, 200)!r})\n"
        "sys.stdin.read()\n"
    )
    successor = Process([sys.executable, "-c", script])
    try:
        await_resumption(loaded)
        assert successor.read_line() is None
        ending = os.waitid(os.P_PID, successor.pid, os.WEXITED | os.WNOWAIT)
        assert ending.si_status == signal.SIGKILL
    finally:
        successor.close()


def test_the_old_server_keeps_secrets_that_it_could_not_read_again(serve, folder):
    secret = folder / "secret"
    secret.write_bytes(b"s" * 32)
    secret.chmod(0o600)
    server = serve(secret_file=secret)
    secret.rename(folder / "moved")
    with MockSuccessor(server.socket_path) as successor:
        successor.go()
    await_resumption(server)
    (folder / "moved").rename(secret)
    assert server.stat("keys") == 0


@pytest.mark.parametrize(("durability", "left"), [("none", 0), ("sync", 1000)])
def test_memory_that_a_dead_successor_had_claimed_is_not_used(serve, connect, durability, left):
    server = serve(durability=durability)
    client = connect(server.url("local"))
    client.fill("key", 1000, 100)
    with MockSuccessor(server.socket_path) as successor:
        successor.go()
        successor.receive_image()
        successor.claim()
    await_resumption(server)
    assert "lost as in a crash" in server.log and "kept the last server's cache" not in server.log
    assert client.hits("key", 1000, 100) == left


@pytest.fixture
def mock_predecessor(serve, cleanup):
    """Starts a successor, and gives it with the other end of its channel."""
    server = serve(start=False, take_over=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{server.socket_path}.take-over")
        listener.listen()
        listener.settimeout(PATIENCE_S)
        server._spawn()
        link = cleanup.enter_context(listener.accept()[0])
    link.settimeout(PATIENCE_S)
    return server, link


def await_failure(server):
    status, server.process = server.process.wait(PATIENCE_S), None
    assert status == 1
    return server.log


def test_a_later_format_is_refused_before_the_old_server_stops(mock_predecessor):
    server, link = mock_predecessor
    link.send(message(takeover.GREETING, 1000))
    assert link.recv(4096).startswith(message(takeover.FAILURE))
    assert "it hands over in format 1000" in await_failure(server)


def test_a_damaged_image_is_refused(mock_predecessor):
    server, link = mock_predecessor
    link.send(message(takeover.GREETING, takeover.FORMAT, b"a-later-setting\0value\0"))
    assert link.recv(4096).startswith(message(takeover.GO)[:8])
    image = os.memfd_create("image")
    os.write(
        image,
        takeover.IMAGE_HEADER.pack(b"RKVIMG", takeover.FORMAT, 0, 0, 0, 100, 12345) + bytes(100),
    )
    socket.send_fds(link, [message(takeover.IMAGE, 1)], [image])
    os.close(image)
    assert link.recv(4096).startswith(message(takeover.FAILURE))
    assert "damaged" in await_failure(server)


def test_if_the_old_server_dies_the_new_one_starts_alone(mock_predecessor):
    server, link = mock_predecessor
    link.send(message(takeover.GREETING, takeover.FORMAT))
    link.recv(4096)
    link.close()
    wait_until(lambda: "info: ready" in server.log, "it is ready")
    assert "starting without it" in server.log and server.stat("keys") == 0


def test_the_new_server_waits_for_a_dead_one_to_free_its_directory(serve):
    dying = serve(durability="sync")
    os.unlink(f"{dying.socket_path}.take-over")
    successor = successor_of(dying)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{dying.socket_path}.take-over")
        listener.listen()
        listener.settimeout(PATIENCE_S)
        process = successor._spawn()
        with listener.accept()[0] as link:
            link.send(message(takeover.GREETING, takeover.FORMAT))
            link.recv(4096)
    wait_until(lambda: "starting without it" in successor.log, "it has given up")
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    dying.kill()
    dying.process, dying.log_path = process, successor.log_path
    wait_until(lambda: "info: ready" in successor.log, "it is ready")


def test_a_successor_that_is_told_to_stop_leaves_the_old_server(loaded):
    """It starts with the signal already waiting, as if that had come while it mapped the cache."""
    successor = successor_of(loaded)
    script = (
        "import os, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "os.kill(os.getpid(), signal.SIGINT)\n"
        "os.execv(sys.argv[1], sys.argv[1:])\n"
    )
    successor.prefix = [sys.executable, "-c", script]
    assert "told to stop" in successor.fail_to_start(1)
    await_resumption(loaded)


# Bytes of each section, for 32 MiB (8 partitions) and two workers. A later release must load them.
FORMAT_2 = """
redis.last_id=8 namespace.hits=2048 namespace.misses=2048 clock.ms=8 clock.offset_ns=8
cache.keys=8 partition.flush_version=64 partition.flushed_keys=64 partition.last_version=64
partition.keys=64 partition.record_bytes=64 partition.evictions=64 partition.expirations=64
partition.moves=64 partition.loads=64 partition.evicted_since_flush=8 quotas.included=32
quotas.apply=1 tally.keys=64 tally.bytes=64 tally.evictions=64 tally.salt=32
tally.expiring=64 catalog_tally.expiring=64
tally.new_placements=32 tally.new_keys=32 tally.new_bytes=64 tally.changed_bytes=64
catalog_tally.keys=64 catalog_tally.bytes=64 catalog_tally.evictions=64 catalog_tally.salt=32
catalog_tally.new_placements=32 catalog_tally.new_keys=32 catalog_tally.new_bytes=64
catalog_tally.changed_bytes=64 totals.placements=1024 totals.keys=2048 totals.bytes=2048
quotas.page_masks=1024 heap.first_in_pool=4 heap.pool_pages=4 heap.index_pages=4
heap.page.used_bytes=128 heap.page.next_in_pool=128 heap.page.lane=128 heap.lane.free_bytes=24
heap.lane.bytes_allocated=24 heap.lane.bytes_freed=24 heap.lane.occupied=120 heap.lane.first=6936
segments.used_bytes=8 segments.free_count=8 segments.lowest_page=4 segments.free_bits=256
index.splits=8 index.merges=8 index.depth=4 index.part.depth=32 index.part.segments=64
index.part.at_depth=800 index.part.spare_count=32 index.part.first_spare=64
index.entry_counts=4096 pins.dropped=8 history.level=4 history.epoch=4 history.epoch_start=4
history.ghost_capacity=8 history.evictions=32 history.returns=32 history.part.ghosts=64
history.part.evictions=128 history.part.returns=128 evictor.pages_taken=2048
evictor.victim_page=2048 evictor.forced_page=2048 budget.evictions=8 warmer.state=4 warmer.cold=1
warmer.keys=8 warmer.hot_loaded=1 arena.seeds=16 table.edges=16 table.marks=16 table.expiry=16
table.uses=16 descriptors=6
"""


def test_format_2_has_these_sections(serve):
    server = serve(resp_port=free_port())
    with MockSuccessor(server.socket_path) as successor:
        successor.go()
        successor.receive_image()
        sizes = {name: len(data) for name, data in successor.sections().items()}
    expected = {name: int(size) for name, size in (word.split("=") for word in FORMAT_2.split())}
    assert {name: sizes.get(name) for name in expected} == expected


@pytest.mark.rdma
def test_rdma_clients_outlast_a_successor_that_fails(serve, connect):
    server = serve()
    client, writer = connect(server.url("rdma")), connect(server.url("rdma"))
    client.fill("key", 100, 100)
    writer.count("count", batches=4, size=100)
    successor_of(server, cpus=8000).fail_to_start(2)
    await_resumption(server)
    assert client.hits("key", 100, 100) == 100
    assert writer.rest() == int(client.get("count"))
