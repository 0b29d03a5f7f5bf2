"""A server with more workers than this machine has cores, and a busy client on each."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Kind

pytestmark = pytest.mark.parametrize("workers", [8, 16])

KEYS = 200
LONG = 200_000


@pytest.fixture
def clients_of(connect, workers):
    """A server gives each new connection to its next worker."""

    def clients_of(server):
        assert server.stat("threads") == workers
        return [connect(server.url(("local", "tcp")[number % 2])) for number in range(workers)]

    return clients_of


def at_once(clients, work):
    """The results of work(client, name), where each client has a name of its own."""
    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(work, clients, (f"{number}:" for number in range(len(clients)))))


def write(client, name):
    client.fill(f"short{name}", KEYS, 100)
    client.fill(f"long{name}", 2, LONG)


def read(client, name):
    return client.hits(f"short{name}", KEYS, 100) + client.hits(f"long{name}", 2, LONG)


@pytest.mark.parametrize("io_uring", ["auto", "off"])
def test_a_kill_loses_no_workers_acknowledged_writes(serve, clients_of, workers, io_uring):
    server = serve(threads=workers, durability="sync", log_size="16M", io_uring=io_uring)

    def change(client, name):
        write(client, name)
        assert client.erase(f"short{name}", 50) == 50
        return [client.op(Kind.INCREMENT, "counter", delta=1).counter for _ in range(10)]

    counts = at_once(clients_of(server), change)
    assert sorted(n for each in counts for n in each) == list(range(1, 10 * workers + 1))
    server.kill()
    clients = clients_of(server.start())
    assert at_once(clients, read) == [KEYS - 50 + 2] * workers
    assert clients[0].op(Kind.INCREMENT, "counter", delta=1).counter == 10 * workers + 1


def test_every_worker_spills_to_the_disk_and_loads_from_it(serve, clients_of, workers):
    server = serve(threads=workers, durability="sync", memory="8M", log_size="16M")
    clients, count = clients_of(server), 1000 // workers
    at_once(clients, lambda client, name: client.fill(name, count, 20_000, batch=4))
    hits = at_once(clients, lambda client, name: client.hits(name, count, 20_000, batch=4))
    assert hits == [count] * workers
    assert server.stat("evictions") and server.stat("disk_loads")


def test_a_full_cache_takes_every_workers_writes(serve, clients_of, workers):
    server = serve(threads=workers, memory="16M")
    count = 32_000 // workers

    def overfill(client, name):
        client.fill(name, count, 1000)
        return client.hits(name, count, 1000)

    assert sum(at_once(clients_of(server), overfill)) > 0
    assert server.stat("evictions") > 10_000


@pytest.mark.parametrize("memory", ["32M", "1G"])
@pytest.mark.parametrize("durability", ["none", "sync"])
def test_flushes_among_writers_leave_nothing_older(serve, clients_of, workers, durability, memory):
    prefix = []
    if memory == "1G":
        # A flush holds 256 partitions' locks, and ThreadSanitizer's deadlock detector stops at 64.
        prefix = ["env", f"TSAN_OPTIONS={os.environ.get('TSAN_OPTIONS', '')} detect_deadlocks=0"]
    server = serve(prefix=prefix, threads=workers, durability=durability, memory=memory)
    clients = clients_of(server)

    def write_and_flush(client, name):
        write(client, name)
        client.flush()
        return read(client, name)

    assert at_once(clients, write_and_flush) == [0] * workers
    at_once(clients, write)
    assert at_once(clients, read) == [KEYS + 2] * workers
