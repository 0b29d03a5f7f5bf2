"""Long values over two cables between the lab's guests, and what an idle connection costs."""

import contextlib
import time

import pytest

from harness import RkvError, Status, free_ports, lab, rdma_address, run, wait_until
from harness import client as options

pytestmark = pytest.mark.lab
SIZE = 3 << 20


@pytest.fixture
def two_rails(serve, second_rail):
    return lambda **flags: serve(bind=f"{rdma_address()},{second_rail}", **flags)


@contextlib.contextmanager
def cut(interface):
    run("tc", "qdisc", "add", "dev", interface, "root", "netem", "loss", "100%")
    # As a lost carrier does. With a neighbour that it still knows, siw would block in a connect.
    assert lab.on_peer(["ip", "neighbour", "flush", "dev", interface]).finish() == ""
    try:
        yield
    finally:
        run("tc", "qdisc", "delete", "dev", interface, "root")


def there_and_back(client, seed):
    client.ask("put-from", b"long", seed)
    assert client.ask("get-into", b"long", seed).whole


def with_rails(client, count):
    """Its rails connect in the background of its calls, which in a guest can take a while."""
    client.ask("register", SIZE)

    def has_them():
        there_and_back(client, 0)
        return client.stats().rails == count

    wait_until(has_them, "the rails are up")
    return client


def test_values_are_striped_and_a_cut_cable_costs_only_bandwidth(two_rails, connect):
    server = two_rails(slice_size="8M")
    client = with_rails(connect(server.url("rdma"), on_peer=True), 2)
    before, counts = lab.traffic(), client.stats()
    there_and_back(client, 1)
    for (interface, way), total in lab.traffic().items():
        assert total - before[interface, way] > SIZE / 8, f"{interface} carried little {way}"
    assert client.stats().direct_sent_bytes - counts.direct_sent_bytes == SIZE
    assert client.stats().direct_bytes - counts.direct_bytes == SIZE

    with cut("eth2"):
        there_and_back(client, 2)
        assert client.stats().rails == 1
    wait_until(lambda: there_and_back(client, 3) or client.stats().rails == 2, "it is used again")
    assert client.stats().reconnects == 0


def test_rails_prove_the_secret_too(two_rails, connect, folder):
    secret = folder / "secret"
    secret.write_text("correct-horse-battery-staple\n")
    secret.chmod(0o600)
    server = two_rails(secret_file=secret, insecure=None)
    client = connect(server.url("rdma"), prefix=["env", f"RDMAKV_SECRET_FILE={secret}"])
    with_rails(client, 2)
    assert server.stat("rdma_rails") == 2 and server.stat("rdma_rail_bytes_in") >= SIZE


def test_a_pool_is_locked_once_for_all_shards_and_connections(serve, connect):
    ports = free_ports(3)
    shards = ",".join(f"{rdma_address()}:{port}" for port in ports)
    servers = [serve(port=port, shards=shards, memory="16M") for port in ports]
    # The pool fits once and not twice, beside three connections.
    client = connect(servers[0].url("rdma"), prefix=lab.as_nobody(9 << 20))
    client.ask("register", 4 << 20)
    for server in servers:
        server.stop()
        server.start()
    for key in (b"a", b"b", b"c"):  # one on each shard
        wait_until(lambda key=key: puts(client, key), "the shard is back")
        assert client.ask("get-into", key, 0).whole
    assert all(server.stat("keys") == 1 for server in servers)
    assert client.stats().direct_bytes > 0 and client.stats().warnings == 0


def puts(client, key):
    try:
        client.ask("put-from", key, 0)
    except RkvError as error:
        assert error.status == Status.UNAVAILABLE
        return False
    return True


def test_memory_that_a_later_device_cannot_lock_is_warned_of_and_copied(serve, connect):
    server = serve()
    url = server.url("rkv")
    client = connect(url, flags=options.LAZY_CONNECT, on_peer=True, prefix=lab.as_nobody(2 << 20))
    client.ask("register", SIZE)
    there_and_back(client, 1)
    stats = client.stats()
    assert (stats.transport, stats.warnings, stats.direct_bytes) == ("rdma", 1, 0)


def test_a_pool_that_fits_only_one_device_takes_one_rail(two_rails, connect):
    client = connect(two_rails().url("rdma"), on_peer=True, prefix=lab.as_nobody(SIZE + (2 << 20)))
    client.ask("register", SIZE)
    there_and_back(client, 1)
    stats = client.stats()
    assert (stats.warnings, stats.direct_bytes) == (1, SIZE)


def test_a_put_from_memory_whose_pages_were_replaced_stores_the_right_bytes(serve, connect):
    client = connect(serve().url("rdma"))
    with_rails(client, 1)
    client.ask("drop-pages")
    there_and_back(client, 5)


def test_connections_that_were_busy_give_their_receives_to_others(serve, connect):
    server = serve(threads=1, memory="16M")

    def burst():
        client = connect(server.url("rdma"))
        client.fill("key", 40, 9000, batch=40)  # no two share a message
        return client

    first = burst()
    pinned_kib = server.memory_kib("VmPin")
    time.sleep(2.6)
    burst()
    # A wide window is 224 KiB, and buffers come 256 KiB at a time.
    time.sleep(2.6)
    burst()
    if lab.shares_receives():
        assert server.memory_kib("VmPin") - pinned_kib <= 256 + 32
    first.fill("key", 40, 9000, seed=1, batch=40)
    assert first.hits("key", 40, 9000, seed=1) == 40
    assert first.stats().reconnects == server.stat("rdma_completion_errors") == 0
