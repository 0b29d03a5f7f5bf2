"""A replica has its shard's keys in memory, and shows them to no client that has not asked."""

from harness import Status, wait_until, wire

KEYS, LONG_KEYS, LONG_BYTES = 2000, 10, 300_000


def fill(client, seed=0):
    client.fill("key", KEYS, 100, seed=seed)
    client.fill("long", LONG_KEYS, LONG_BYTES, seed=seed)


def promote(cluster, member):
    cluster.ctl("failover", member.address)
    cluster.settle()


def await_warm(member):
    wait_until(
        lambda: member.stat("keys") == KEYS + LONG_KEYS
        and member.stats()["warm_state"] != "running",
        "it has every key in memory",
    )


def serves_from_memory(cluster, attach, member, seed=0):
    loads = member.stat("disk_loads")
    client = attach(cluster, "tcp", member)
    assert client.hits("key", KEYS, 100, seed=seed) == KEYS
    assert client.hits("long", LONG_KEYS, LONG_BYTES, seed=seed) == LONG_KEYS
    return member.stat("disk_loads") == loads


def test_roles_change_and_nothing_is_read_from_disk(make_cluster, attach):
    cluster = make_cluster(1, 1, min_copies=1)
    first, second = cluster.replica_group()
    client = attach(cluster)
    fill(client)
    await_warm(second)
    with second.raw() as connection:
        assert connection.ask(wire.frame(wire.GET, b"key0", size=100)).status == Status.WRONG_SHARD

    promote(cluster, second)
    assert serves_from_memory(cluster, attach, second)
    assert first.stat("keys") == KEYS + LONG_KEYS

    fill(client, seed=1)
    await_warm(first)
    second.kill()
    cluster.await_entry(first, role="primary", state="serving")
    assert serves_from_memory(cluster, attach, first, seed=1)


def test_a_replica_warms_after_a_restart_and_after_a_snapshot(make_cluster, attach):
    cluster = make_cluster(1, 2)
    _, restarted, wiped = cluster.replica_group()
    client = attach(cluster)
    client.put("flushed", "value")
    client.flush()
    fill(client)
    for member in (restarted, wiped):
        member.stop()
        if member is wiped:
            member.wipe()
        member.start()
        cluster.settle()
        await_warm(member)
        promote(cluster, member)
        assert serves_from_memory(cluster, attach, member)
        assert client.get("flushed") is None


def test_a_replica_of_more_than_its_memory_loses_nothing(make_cluster, attach):
    cluster = make_cluster(1, 1, memory="4M")
    replica = cluster.replica_group()[1]
    client = attach(cluster, "local")
    client.fill("key", 3000, 3000)
    client.fill("key", 1000, 3000, seed=1)
    assert client.erase("key", 1000, first=1000) == 1000
    assert replica.stat("evictions") > 0
    promote(cluster, replica)
    assert client.hits("key", 1000, 3000, seed=1) == 1000
    assert client.hits("key", 2000, 3000, first=1000) == 1000


def test_a_replica_keeps_in_memory_what_its_primary_is_asked_for(make_cluster, attach):
    cluster = make_cluster(1, 1, memory="4M")
    replica = cluster.replica_group()[1]
    client = attach(cluster)
    client.fill("hot", 100, 3000)
    client.fill("cold", 3000, 3000)
    before = replica.stat("disk_loads")

    def has_loaded_them():
        assert client.hits("hot", 100, 3000) == 100
        return replica.stat("disk_loads") >= before + 100

    wait_until(has_loaded_them, "the replica brings them in")
    promote(cluster, replica)
    before = replica.stat("disk_loads")
    assert client.hits("hot", 100, 3000) == 100
    assert replica.stat("disk_loads") == before


def test_slots_arrive_warm_and_leave_nothing_in_memory(make_cluster, attach):
    cluster = make_cluster(2, 1)
    target, target_replica = cluster.replica_group(0)
    source = cluster.replica_group(1)
    fill(attach(cluster))
    cluster.ctl("rebalance", "--slots", "8192-16383", "--to", cluster.status()["shards"][0]["id"])
    for member in (target, target_replica):
        await_warm(member)
    assert serves_from_memory(cluster, attach, target)
    wait_until(lambda: not any(member.stat("keys") for member in source), "the source is empty")
