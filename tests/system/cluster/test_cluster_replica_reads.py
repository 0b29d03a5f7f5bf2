"""What docs/reference/replica-reads.md promises a client whose address has ?reads=."""

import time

import pytest

from harness import RkvError, Status, failure, kvctl, wait_until


def reads_of(member):
    stats = member.stats()
    return int(stats["keyspace_hits"]) + int(stats["keyspace_misses"])


def await_reads_at(member, client, key="key"):
    before = reads_of(member)

    def has_served():
        for _ in range(5):
            client.get(key)
        return reads_of(member) > before

    wait_until(has_served, f"{member} serves reads")


def test_a_replica_serves_reads_and_has_every_acknowledged_write(make_cluster, connect, transport):
    cluster = make_cluster(1, 1)
    primary, replica = cluster.replica_group()
    client = connect(cluster.url(transport, primary) + "?reads=replica")
    client.fill("long", 2, 200_000)
    await_reads_at(replica, client)
    assert client.stats().transport == transport
    for round in range(8):
        client.put("key", f"value{round}")
        assert client.get("key") == f"value{round}".encode()
        assert client.delete("key")
        assert client.get("key") is None
    assert client.hits("long", 2, 200_000) == 2
    if transport != "tcp":
        wait_until(lambda: client.get("key") or replica.stat("client_reads"), "one is one-sided")

    client.put("key", "value")
    await_reads_at(replica, client)
    client.flush()
    assert client.get("key") is None
    await_reads_at(replica, client)


def test_other_clients_never_read_from_a_replica(make_cluster, connect):
    cluster = make_cluster(1, 1)
    primary, replica = cluster.replica_group()
    asking = connect(cluster.url("local") + "?reads=replica")
    asking.put("key", "value")
    for ending in ("", "?reads=primary"):
        for transport in ("local", "tcp"):
            client = connect(cluster.url(transport, replica) + ending)
            for _ in range(50):
                assert client.get("key") == b"value"
    assert reads_of(replica) == 0
    alone = connect(f"tcp://{replica.address}/alone")
    await_reads_at(replica, asking)
    assert failure(alone.get, "key") == Status.WRONG_SHARD


def test_clients_spread_over_every_copy(make_cluster, connect):
    cluster = make_cluster(1, 2)
    connect(cluster.url()).put("key", "value")

    def source_of_a_new_client():
        client = connect(cluster.url() + "?reads=any")
        assert client.hits("absent", 50, 1, batch=1) == 0
        before = {member: reads_of(member) for member in cluster.members}
        assert client.get("key") == b"value"
        client.close()
        return {member for member in cluster.members if reads_of(member) > before[member]}

    seen = set()
    wait_until(lambda: seen.update(source_of_a_new_client()) or len(seen) == 3, "each has a client")


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_reads_go_to_the_primary_while_the_replica_is_away(make_cluster, connect, transport):
    cluster = make_cluster(1, 1, min_copies=1)
    primary, replica = cluster.replica_group()
    lease_s = cluster.status()["lease_ms"] / 1000
    writer = connect(cluster.url("tcp", primary))
    reader = connect(cluster.url(transport, primary) + "?reads=replica")
    for leave, come_back in ((replica.freeze, replica.thaw), (replica.kill, replica.start)):
        writer.put("key", "old")
        await_reads_at(replica, reader)
        leave()
        left = time.monotonic()
        writer.put("key", "new")
        time.sleep(max(0, left + lease_s - time.monotonic()))
        assert reader.get("key") == b"new"
        come_back()
        assert reader.get("key") == b"new"
    await_reads_at(replica, reader)


def test_a_replica_that_is_cut_off_stops_serving_within_a_lease(make_cluster, namespaces, connect):
    cluster = make_cluster(1, 1, network=namespaces, min_copies=1)
    primary, replica = cluster.replica_group()
    prefix = namespaces.here.prefix
    writer = connect(cluster.url("tcp", primary), prefix=prefix)
    readers = [
        connect(cluster.url(transport, primary) + "?reads=replica", prefix=prefix)
        for transport in ("tcp", "local")
    ]
    writer.put("key", "old")
    for reader in readers:
        await_reads_at(replica, reader)
    others = [primary.machine, *cluster.etcd.hosts]
    with namespaces.parted([replica.machine], others):
        writer.put("key", "new")
        time.sleep(cluster.status()["lease_ms"] / 1000)
        assert [reader.get("key") for reader in readers] == [b"new", b"new"]


def test_a_client_takes_another_replica_and_follows_a_failover(make_cluster, connect):
    cluster = make_cluster(1, 2, min_copies=1)
    primary, *replicas = cluster.replica_group()
    client = connect(cluster.url() + "?reads=replica")
    client.put("key", "value")
    wait_until(lambda: client.get("key") and any(map(reads_of, replicas)), "a replica serves")
    chosen, other = sorted(replicas, key=reads_of, reverse=True)
    chosen.kill()
    await_reads_at(other, client)
    cluster.ctl("failover", other.address)
    client.put("key", "later")
    await_reads_at(primary, client)
    assert client.get("key") == b"later"


def test_a_swap_of_namespaces_reaches_those_who_read_from_replicas(make_cluster, connect):
    cluster = make_cluster(1, 1)
    replica = cluster.replica_group()[1]
    for name in ("live", "next"):
        assert kvctl(cluster.url(), "namespace", "create", name, "--memory", "1M").returncode == 0
        connect(f"{cluster.url()}?namespace={name}").put("key", name)
    reader = connect(cluster.url("local") + "?reads=replica&namespace=live")
    await_reads_at(replica, reader)
    assert reader.get("key") == b"live"
    assert kvctl(cluster.url(), "namespace", "swap", "live", "next").returncode == 0
    assert reader.get("key") == b"next"
    await_reads_at(replica, reader)
    assert reader.get("key") == b"next"


def test_a_server_with_no_replica_serves_such_a_client_itself(serve, connect):
    client = connect(serve().url("tcp") + "?reads=replica")
    client.put("key", "value")
    assert client.get("key") == b"value"


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("tcp://127.0.0.1:1?reads=replicas", "primary, replica or any"),
        ("tcp://127.0.0.1:1?reads=any&reads=any", "goes once"),
        ("tcp://127.0.0.1:1?namespace=a?reads=any", "put '&' between"),
        ("tcp://127.0.0.1:1/alone?reads=any", "needs the whole cluster"),
        ("local:///nowhere?reads=replica", "needs the whole cluster"),
    ],
)
def test_a_mistyped_address_says_what_is_wrong(connect, address, complaint):
    with pytest.raises(RkvError, match=complaint):
        connect(address)
