"""Both clients, and the back ends' cache, on a real etcd cluster that changes under them."""

import asyncio
import time

import pytest
import rdmakv
from rdmakv import _native as native
from rdmakv._cache import Cache, Lane

from harness import PATIENCE_S, wait_until

ITEMS = {b"key%04d" % i: b"value%d" % i for i in range(1500)}


def move_slots(cluster, slots, shard):
    cluster.ctl("rebalance", "--slots", slots, "--to", cluster.status()["shards"][shard]["id"])


def test_a_call_waits_through_a_failover(make_cluster, connect, transport):
    cluster = make_cluster(1, 1, min_copies=1)
    primary, replica = cluster.replica_group()
    client = connect(cluster.url(transport, primary))
    client.put_many({"count": b"1", "key": b"value"})
    assert client.get("key") == b"value"
    primary.kill()
    assert client.get("key") == b"value"
    assert client.increment("count") == 2
    assert client.client_stats()["transport"] == transport
    assert client.cluster()["epoch"] == replica.stat("cluster_epoch")
    assert connect(client.current_url()).get("count") == b"2"


def test_reads_stay_one_sided_across_leases_and_idleness(make_cluster, connect, one_sided):
    cluster = make_cluster()
    lease_s = cluster.status()["lease_ms"] / 1000
    client = connect(cluster.url(one_sided))
    client.put("key", b"value")
    until = time.monotonic() + 1.5 * lease_s
    while time.monotonic() < until:
        assert client.get("key") == b"value"
    busy = client.client_stats()
    assert busy["one_sided"] > 0.9 * busy["reads"]

    def reads_by_itself_after_a_pause():
        before = client.client_stats()["one_sided"]
        time.sleep(lease_s)
        assert client.get_many(["key", "absent"]) == [b"value", None]
        return client.client_stats()["one_sided"] > before

    wait_until(reads_by_itself_after_a_pause, "an idle client gets a new lease")


def test_a_scan_gives_each_key_once_through_a_move_and_a_failover(make_cluster, connect):
    cluster = make_cluster(2, 1, lease_ms=500, min_copies=1)
    client = connect(cluster.url("local"))
    client.put_many(ITEMS)
    scan = client.scan()
    found = [next(scan) for _ in range(100)]
    move_slots(cluster, "4000-8191", 1)
    found += [next(scan) for _ in range(600)]
    cluster.primary(1).kill()
    assert found + list(scan) == list(ITEMS.items())
    client.delete_all()
    assert not list(client.scan_keys())


def test_async_writes_keep_their_order_through_a_move_and_a_handover(make_cluster):
    cluster = make_cluster(2, 1, lease_ms=500)

    def change():
        move_slots(cluster, "15000-16383", 0)  # with the tag {a}
        cluster.ctl("failover", cluster.replica_group(0)[1].address)

    async def count():
        async with rdmakv.AsyncClient(cluster.url("local"), timeout=PATIENCE_S) as client:
            changing = asyncio.create_task(asyncio.to_thread(change))
            last = 0
            while not changing.done():
                calls = (client.increment("{a}count") for _ in range(50))
                for result in await asyncio.gather(*calls, return_exceptions=True):
                    if isinstance(result, rdmakv.OutcomeUnknownError):
                        unknown.append(result)
                    else:
                        assert last < result <= len(sums) + len(unknown) + 1
                        sums.append(last := result)
            await changing
            assert len(sums) <= await client.increment("{a}count", 0) <= len(sums) + len(unknown)

    sums, unknown = [], []
    asyncio.run(count())
    assert len(sums) > len(unknown)


def test_the_async_client_outlives_the_member_that_it_was_given(make_cluster):
    cluster = make_cluster(1, 1, lease_ms=500, min_copies=1)
    primary = cluster.primary()

    async def main():
        async with rdmakv.AsyncClient(cluster.url("local", primary), timeout=PATIENCE_S) as client:
            await client.put("key", b"value")
            primary.kill()
            assert await client.get("key") == b"value"
            assert [item async for item in client.scan()] == [(b"key", b"value")]
            assert len((await client.cluster())["shards"]) == 1

    asyncio.run(main())


def test_a_cache_returns_after_its_only_listed_member_freezes(make_cluster, cleanup):
    cluster = make_cluster(1, 1, min_copies=1)
    primary = cluster.primary()
    cache = Cache(cluster.url("tcp", primary), timeout=0.2)
    cleanup.callback(cache.close)
    lane = Lane(cache)
    cleanup.callback(lane.close)
    wait_until(lambda: all(lane.run(1, lambda: cache.put([b"key"], [b""]))), "it has stored")
    primary.freeze()
    assert lane.each(native.OP_EXISTS, [b"key"]) == [False]
    assert cache.paused
    wait_until(lambda: all(lane.each(native.OP_EXISTS, [b"key"])), "it hits again")
    primary.thaw()


def test_each_refusal_has_its_class(make_cluster, connect):
    cluster = make_cluster(1, 1, create=False)
    client = connect(cluster.url(), fail_fast=True)
    with pytest.raises(rdmakv.UnavailableError, match="no cluster yet"):
        client.get("key")
    with pytest.raises(rdmakv.InvalidError):
        client.cluster("dance")
    cluster.create(1, 500)
    primary, replica = cluster.replica_group()
    connect(primary.url("local")).put("key", b"value")
    for alone in (replica.url("local"), replica.url("tcp") + "/alone"):
        assert connect(alone).server_stats()["cluster_role"] == "replica"
        with pytest.raises(rdmakv.WrongShardError):
            connect(alone).get("key")

    cluster.etcd.kill()
    replica.kill()
    wait_until(lambda: primary.stat("cluster_lease_left_ms") == 0, "the lease has lapsed")
    with pytest.raises(rdmakv.UnavailableError):
        client.put("key", b"other")


def test_an_address_asks_for_reads_from_replicas(make_cluster, connect):
    cluster = make_cluster(1, 1)
    replica = cluster.replica_group()[1]
    client = connect(cluster.url("tcp") + "?reads=replica")
    client.put("key", b"value")
    wait_until(lambda: client.get("key") and replica.stat("keyspace_hits"), "the replica serves")
    assert client.current_url().endswith("?reads=replica")
