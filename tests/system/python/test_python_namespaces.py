"""Namespaces from both clients, and batches that are whole across a swap."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import rdmakv

from harness import PATIENCE_S, wait_until

MIB = 1 << 20


def test_changing_and_listing_them(either, server, connect):
    assert either.create_namespace("a", 2 * MIB) and not either.create_namespace("a", MIB)
    assert either.create_namespace("b", MIB)
    inside = connect(server.url("local") + "?namespace=a")
    inside.put("key", b"value")
    assert inside.get_many(["key", "absent"]) == [b"value", None] and either.get("key") is None
    either.swap_namespaces("a", "b")
    either.resize_namespace("a", 3 * MIB)
    listed = either.namespaces()
    assert list(listed) == ["default", "a", "b"]
    assert (listed["b"].keys, listed["b"].memory_bytes, listed["b"].hit_ratio) == (1, 2 * MIB, 0.5)
    assert (listed["a"].keys, listed["a"].memory_bytes, listed["a"].hit_ratio) == (0, 3 * MIB, None)
    assert either.drop_namespace("a") and not either.drop_namespace("a")
    with pytest.raises(rdmakv.InvalidError, match='no namespace "a"'):
        either.swap_namespaces("a", "b")
    with pytest.raises(rdmakv.InvalidError, match='no namespace "a"'):
        inside.get("key")
    with pytest.raises(rdmakv.FullError):
        either.create_namespace("huge", 1 << 40)
    for bad in (-1, "4G", 1.5):
        with pytest.raises((TypeError, rdmakv.InvalidError)):
            either.create_namespace("c", bad)


def test_a_client_swaps_its_own_namespace_and_a_watcher_hears_of_it(client, server, connect):
    for name in ("live", "next"):
        client.create_namespace(name, MIB)
    loader = connect(server.url("tcp") + "?namespace=next")
    with connect(server.url("tcp") + "?namespace=live").watch() as watcher:
        loader.put("key", b"fresh")
        loader.swap_namespaces("live", "next")
        assert loader.get("key") is None and loader.current_url().endswith("?namespace=next")
        assert next(iter(watcher)).kind == "missed"


def test_a_deletion_that_outlasts_a_swap_spares_the_other_namespace(client, server, connect):
    for name in ("a", "b"):
        client.create_namespace(name, MIB)
        connect(server.url("local") + f"?namespace={name}").put("key", name.encode())
    inside = connect(server.url("local") + "?namespace=a")
    deletion = inside.delete_prefix("k")
    client.swap_namespaces("a", "b")
    with pytest.raises(rdmakv.Error, match="swapped or dropped"):
        deletion.wait()
    assert inside.get("key") == b"b"


def test_a_swap_ends_a_scan_but_not_one_that_begins_after_it(client, server, connect):
    keys = [b"key%d" % i for i in range(3000)]
    for name in ("a", "b"):
        client.create_namespace(name, MIB)
        connect(f"{server.url('tcp')}?namespace={name}").put_many(dict.fromkeys(keys, b"value"))
    inside = connect(server.url("tcp") + "?namespace=a")
    scan = inside.scan_keys(ordered=False)
    next(scan)
    client.swap_namespaces("a", "b")
    with pytest.raises(rdmakv.Error, match="since the scan began"):
        list(scan)
    client.swap_namespaces("a", "b")
    assert sorted(inside.scan_keys(ordered=False)) == sorted(keys)
    client.swap_namespaces("a", "b")
    assert inside.delete_prefix("key").wait() == 3000


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_batch_of_reads_is_never_from_both_tables(serve, connect, transport, asynchronous):
    server = serve(memory="32M")
    admin, url = connect(server.url("tcp")), server.url(transport) + "?namespace=a"
    keys = [f"key{i}" for i in range(100 if transport == "rdma" else 1000)]
    for name in ("a", "b"):
        admin.create_namespace(name, 8 * MIB)
        connect(f"{server.url('tcp')}?namespace={name}").put_many(
            dict.fromkeys(keys, name.encode())
        )
    reader = connect(url)

    async def read(swaps):
        async with rdmakv.AsyncClient(url, timeout=PATIENCE_S) as other:
            while not swaps.done():
                values = await other.get_many(keys) if asynchronous else reader.get_many(keys)
                assert set(values) in ({b"a"}, {b"b"})

    with ThreadPoolExecutor() as pool:
        count = 5 if transport == "rdma" else 30
        swaps = pool.submit(lambda: [admin.swap_namespaces("a", "b") for _ in range(count)])
        asyncio.run(read(swaps))
        swaps.result()


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_no_write_is_lost_repeated_or_failed_across_swaps(serve, connect, transport, durability):
    server = serve(memory="32M", durability=durability)
    admin = connect(server.url("tcp"))
    for name in ("a", "b"):
        admin.create_namespace(name, 8 * MIB)

    async def write(writer, swaps, number):
        count = 0
        while not swaps.done():
            await writer.increment("counter")
            await writer.put(f"key{number}", bytes(200_000 if number == 0 else 10))
            count += 1
        return count

    async def write_all(swaps):
        url = server.url(transport) + "?namespace=a"
        async with rdmakv.AsyncClient(url, timeout=PATIENCE_S) as writer:
            return sum(await asyncio.gather(*(write(writer, swaps, i) for i in range(8))))

    def swap_after_writes():
        for _ in range(5 if transport == "rdma" else 20):
            before = server.stat("requests_increment")
            wait_until(
                lambda before=before: server.stat("requests_increment") > before, "it writes"
            )
            admin.swap_namespaces("a", "b")

    with ThreadPoolExecutor() as pool:
        swaps = pool.submit(swap_after_writes)
        acknowledged = asyncio.run(write_all(swaps))
        swaps.result()
    counts = [int(connect(f"{server.url('tcp')}?namespace={name}").get("counter")) for name in "ab"]
    assert sum(counts) == acknowledged


@pytest.mark.parametrize("scheme", ["local", "tcp", "rkv"])
def test_connecting_during_swaps_neither_fails_nor_falls_back(client, server, scheme):
    for name in ("a", "b"):
        client.create_namespace(name, MIB)
    with ThreadPoolExecutor() as pool:
        swaps = pool.submit(lambda: [client.swap_namespaces("a", "b") for _ in range(150)])
        while not swaps.done():
            with rdmakv.Client(server.url(scheme) + "?namespace=a", fail_fast=True) as new:
                assert new.get("key") is None
                assert new.client_stats()["transport"] == ("tcp" if scheme == "tcp" else "local")
        swaps.result()
