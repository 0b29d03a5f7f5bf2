"""What was read outlives a flood, however it was read."""

import pytest

from harness import wait_until

BLOCK = 4000


def flood(server, client, prefix="flood"):
    """Writes more than the arena holds, so that each block which was not read goes."""
    client.fill(prefix, server.stat("arena_bytes") * 5 // 4 // BLOCK, BLOCK, batch=256)


def await_reports(server, transport, hits):
    """A report over RDMA may still be on its way when the call has returned."""
    if transport == "rdma":
        wait_until(lambda: server.stat("client_hits") >= hits, "the hits are reported", 20)


@pytest.mark.parametrize(("count", "batch"), [(100, 1), (1000, 100)])
def test_what_an_idle_client_has_read_outlives_a_flood(serve, connect, transport, count, batch):
    server = serve(memory="16M")
    reader, writer = connect(server.url(transport)), connect(server.url("local"))
    writer.fill("read", count, BLOCK)
    writer.fill("unread", 100, BLOCK)
    assert reader.hits("read", count, BLOCK, batch=batch) == count
    await_reports(server, transport, count)
    flood(server, writer)
    assert (writer.hits("read", count, BLOCK), writer.hits("unread", 100, BLOCK)) == (count, 0)


def test_so_does_what_a_killed_local_client_has_read(serve, connect):
    server = serve(memory="8M")
    reader, writer = connect(server.url("local")), connect(server.url("local"))
    writer.fill("read", 100, BLOCK)
    assert reader.hits("read", 100, BLOCK) == 100
    reader.kill()
    wait_until(lambda: server.stat("connections") == 2, "the server has let go of it")
    flood(server, writer)
    assert writer.hits("read", 100, BLOCK) == 100


def warmed(server):
    wait_until(lambda: server.stats()["warm_state"] == "done", "the arena is warm", 20)


def stop_with_hot_keys(server, connect, size, others):
    """The hot keys are the oldest, and sort last, so nothing but their use speaks for them."""
    client = connect(server.url("local"))
    client.fill("zhot", 50, size, batch=8)
    client.fill("cold", others, size, batch=8)
    assert client.hits("zhot", 50, size, batch=8) == 50
    client.close()
    server.stop()


@pytest.mark.parametrize("size", [BLOCK, 70_000])
def test_hot_keys_are_back_in_memory_after_a_restart_and_stay(serve, connect, size):
    server = serve(memory="16M", durability="async")
    stop_with_hot_keys(server, connect, size, (20 << 20) // size)
    warmed(server.start())
    assert server.stat("evictions") < 5, "warming has pushed out what it loaded"
    client = connect(server.url("local"))
    client.fill("new", (14 << 20) // size, size, batch=8)
    loads = server.stat("disk_loads")
    assert client.hits("zhot", 50, size, batch=8) == 50
    assert server.stat("disk_loads") == loads


def test_hot_keys_outlive_the_disk_budgets_evictions_after_a_restart(serve, connect):
    server = serve(durability="async", disk_budget="8M", when_disk_full="evict", log_size="2M")
    stop_with_hot_keys(server, connect, BLOCK, 1500)
    warmed(server.start())
    client = connect(server.url("local"))
    client.fill("new", 400, BLOCK)
    assert server.stat("disk_evictions") > 50
    assert client.hits("zhot", 50, BLOCK) == 50


def test_a_damaged_list_of_hot_keys_harms_nothing(serve, connect):
    server = serve(durability="async")
    stop_with_hot_keys(server, connect, 100, 50)
    path = server.data_dir / "HOT"
    sound = path.read_bytes()
    for damaged in (b"", sound[:-1], sound[:20] + b"\xff" + sound[21:]):
        path.write_bytes(damaged)
        warmed(server.start())
        assert "warming without the list of keys in use" in server.log
        assert server.stat("keys") == 100
        server.stop()


def test_a_use_warms_no_other_key_with_the_same_fingerprint(serve, connect):
    """Among so many keys, about ten that are read share one with a key that is not."""
    server = serve(memory="64M", threads=1)
    reader, writer = connect(server.url("local")), connect(server.url("local"))
    writer.fill("read", 20_000, 200)
    writer.fill("unread", 20_000, 200)
    assert reader.hits("read", 20_000, 200, batch=100) == 20_000
    flood(server, writer)
    assert writer.hits("unread", 20_000, 200) == 0
