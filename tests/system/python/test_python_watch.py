"""Watching from Python: a server that is slow, full or away, and clusters that change."""

import asyncio
import concurrent.futures
import os

import pytest
import rdmakv
from rdmakv import Event

from harness import PATIENCE_S, free_ports, wait_until

KEYS = [b"bar", b"foo"]  # in slots 5061 and 12182


@pytest.fixture
def watch(cleanup):
    return lambda client, *prefix: cleanup.enter_context(client.watch(*prefix))


def take(watcher, count=1):
    return [watcher.poll(PATIENCE_S) for _ in range(count)]


def take_past_errors(watcher):
    def attempt():
        try:
            return watcher.poll(PATIENCE_S)
        except (rdmakv.UnavailableError, rdmakv.TimedOutError):
            return None

    return wait_until(attempt, "an event comes")


def require_whole_stream(client, watcher):
    """Writes a key of each shard, and again after any further change of the map."""

    def attempt():
        stored = set(zip(KEYS, client.put_many({key: b"v" for key in KEYS}), strict=True))
        while stored and (event := take_past_errors(watcher)).kind != "missed":
            stored.discard((event.key, event.version))
        return not stored

    wait_until(attempt, "each shard's events come")


@pytest.mark.parametrize("durability", ["none", "async", "sync"])
def test_each_kind_of_write_gives_its_event(serve, connect, watch, durability):
    client = connect(serve(durability=durability).url("local"))
    watcher = watch(client, "k")
    assert watcher.poll() is None
    client.put("other", b"value")
    version = client.put("k", bytes(200_000))
    assert next(watcher) == Event("stored", b"k", 200_000, version, None)
    client.expire("k", 900)
    renewed = next(watcher)
    assert (renewed.kind, renewed.size) == ("stored", 200_000) and 0 < renewed.ttl <= 900
    client.delete("k")
    client.delete_all()
    assert take(watcher, 2) == [Event("deleted", b"k"), Event("flushed")]


def test_a_slow_watcher_is_told_and_the_others_miss_nothing(serve, connect, watch):
    server = serve()
    client = connect(server.url("tcp"))
    slow, quick, narrow = watch(client), watch(client), watch(client, "narrow")
    keys = [b"%4096d" % i for i in range(500)]
    for _ in range(9):
        versions = client.put_many({key: b"" for key in keys})
        assert {event.version for event in take(quick, len(keys))} == set(versions)
    wait_until(lambda: server.stat("watchers") == 2, "the slow one's queue is freed")
    assert server.stat("watch_overflows") == 1
    wait_until(lambda: slow.poll(PATIENCE_S).kind == "missed", "it is told")
    client.put("narrow", b"")
    assert [take(watcher)[0].key for watcher in (slow, quick, narrow)] == [b"narrow"] * 3


def test_the_disk_budget_evicts_and_leaving_memory_does_not(serve, connect, watch):
    server = serve(memory="4M", durability="async", disk_budget="16M", when_disk_full="evict")
    client = connect(server.url("local"))
    watcher = watch(client)
    keys = [b"%d" % i for i in range(400)]
    for key in keys:
        client.put(key, bytes(50_000))
    kinds, mirror = set(), set()

    def agrees():
        while event := watcher.poll():
            kinds.add(event.kind)
            (mirror.add if event.kind == "stored" else mirror.remove)(event.key)
        return mirror == set(client.scan_keys())

    wait_until(agrees, "the events give the server's keys")
    assert kinds == {"stored", "evicted"} and len(mirror) > server.stat("keys")


def test_a_frozen_server_is_an_error_and_then_missed_events(server, connect, watch):
    client = connect(server.url("tcp"))
    client.timeout = 0.3

    def start():
        try:
            return watch(client)
        except (rdmakv.UnavailableError, rdmakv.TimedOutError):
            return None

    watcher = wait_until(start, "it starts within its short timeout")
    server.freeze()
    with pytest.raises(rdmakv.TimedOutError, match="did not answer"):
        watcher.poll(PATIENCE_S)
    server.thaw()
    assert take_past_errors(watcher) == Event("missed")


def test_another_thread_ends_it_and_a_forked_child_cannot_use_it(client, watch):
    watcher = watch(client)
    if not (child := os.fork()):
        try:
            watcher.poll()
        except rdmakv.ForkedError:
            watcher.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    client.put("key", b"")
    assert take(watcher)[0].key == b"key"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        rest = pool.submit(list, watcher)
        watcher.close()
        assert rest.result(PATIENCE_S) == []


def test_asyncio_waits_can_be_cancelled_and_closed(server):
    async def main():
        async with rdmakv.AsyncClient(server.url("local")) as client, client.watch("k") as watcher:
            assert await watcher.poll(0.001) is None
            waiting = asyncio.create_task(watcher.poll(None))
            await asyncio.sleep(0)
            with pytest.raises(rdmakv.InvalidError, match="another task"):
                await watcher.poll()
            waiting.cancel()
            await asyncio.wait([waiting])
            versions = await client.put_many({f"k{i}": b"" for i in range(1000)})
            assert {(await anext(watcher)).version for _ in versions} == set(versions)
            waiting = asyncio.create_task(watcher.poll(None))
            await asyncio.sleep(0)
            await watcher.aclose()
            assert await waiting is None and [event async for event in watcher] == []

    asyncio.run(asyncio.wait_for(main(), PATIENCE_S))


def test_a_static_shard_that_is_down_stops_no_other(serve, connect, watch):
    ports = free_ports(2)
    shards = ",".join(f"127.0.0.1:{port}" for port in ports)
    first, second = (serve(port=port, shards=shards) for port in ports)
    client = connect(first.url("tcp"))
    watcher = watch(client)
    client.delete_all()
    assert [event.kind for event in take(watcher, 4)] == ["flushed", "missed"] * 2
    second.kill()
    with pytest.raises(rdmakv.UnavailableError, match=str(second.port)):
        watcher.poll(PATIENCE_S)
    client.put("bar", b"")
    assert take_past_errors(watcher).key == b"bar"
    second.start()
    assert take_past_errors(watcher) == Event("missed")
    require_whole_stream(client, watcher)


def test_a_move_of_slots_is_missed_events(make_cluster, connect, watch):
    cluster = make_cluster(2, lease_ms=500)
    client = connect(cluster.url("tcp"))
    watcher = watch(client)
    alone = watch(connect(cluster.primary(1).url("local")))
    cluster.ctl("rebalance", "--slots", "5000-5100", "--to", cluster.status()["shards"][1]["id"])
    assert take(watcher) == take(alone) == [Event("missed")]
    require_whole_stream(client, watcher)


def test_a_frozen_primary_that_is_replaced_is_missed_events(make_cluster, connect, watch):
    cluster = make_cluster(1, 1, min_copies=1, lease_ms=500)
    primary = cluster.primary()
    client = connect(cluster.url("local"))
    watcher = watch(client)
    primary.freeze()
    assert take(watcher) == [Event("missed")]
    primary.kill()
    require_whole_stream(connect(cluster.url("local")), watcher)
