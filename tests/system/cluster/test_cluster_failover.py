"""What a cluster promises when its primaries, disks and etcd fail, one story at a time."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Kind, Status, entry_of, eventually, failure, wait_until
from harness.histories import Actor, Histories


def test_readers_of_a_frozen_primary_never_return_old_values_but_a_mutant_does(
    make_cluster, attach, one_sided
):
    cluster = make_cluster(1, 1, min_copies=1)
    primary, replica = cluster.replica_group()
    old = {"changed": b"old", "deleted": b"old", "made": None}
    new = {"changed": b"new", "deleted": None, "made": b"new"}
    writer = attach(cluster)
    writer.put("changed", "old")
    writer.put("deleted", "old")

    def reader_of(key, driver):
        client = attach(cluster, one_sided, primary, driver=driver)
        wait_until(lambda: client.get(key) == old[key] and client.stats().one_sided, "it reads")
        assert client.stats().transport == one_sided
        return client

    # One for each key, so that every read is its client's first since the failover.
    readers = {key: reader_of(key, "puppet") for key in old}
    mutants = {key: reader_of(key, "puppet_without_lease_check") for key in old}

    primary.freeze()
    cluster.await_entry(replica, role="primary", state="serving")
    writer = attach(cluster, "tcp", replica)
    writer.put("changed", "new")
    writer.put("made", "new")
    assert writer.delete("deleted")

    def read(clients):
        return {key: eventually(client.get, key) for key, client in clients.items()}

    assert read(mutants) == old, "the old values are out of reach, so this test shows nothing"
    assert read(readers) == new

    primary.thaw()
    assert read(readers) == new
    cluster.await_entry(primary, role="replica", in_sync=True)


def test_the_whole_cluster_is_killed_and_starts_again_in_any_order(make_cluster, make_etcd, folder):
    seed = int(os.environ.get("RKV_SEED") or random.randrange(1 << 32))
    print(f"RKV_SEED={seed}")
    cluster = make_cluster(2, 1, etcd=make_etcd(3), lease_ms=600)
    histories = Histories(cluster, folder / "histories", seed)
    actors = [
        Actor("tcp", 500),
        Actor("local", 500),
        Actor("tcp", 500),
        Actor("local", 100, "reads"),
    ]
    everyone = [*cluster.members, *cluster.etcd.members]  # so at first etcd comes last
    chance = random.Random(seed)
    for _ in range(2):
        with histories.round(actors) as playing:
            time.sleep(chance.uniform(0.2, 0.5))
            # Frozen first, so that none sees another die.
            for each in everyone:
                each.freeze()
            for each in everyone:
                each.kill()
            for each in everyone:
                each.start()
                time.sleep(chance.choice([0, 0, 0.3]))
            cluster.settle()
            playing.await_service()
        chance.shuffle(everyone)
    outcomes = histories.check_all()
    assert outcomes["refused"] + outcomes["unknown"]


def test_a_replica_with_an_empty_disk_is_never_promoted_before_it_has_caught_up(
    make_cluster, namespaces, attach
):
    keys, size = 600, 20_000
    cluster = make_cluster(1, 1, network=namespaces, lease_ms=500)
    primary, replica = cluster.replica_group()
    client = attach(cluster)
    client.fill("key", keys, size)

    def stays_a_replica():
        cluster.await_entry(primary, alive=False)
        cluster.await_entry(replica, alive=True)
        assert cluster.try_ctl("failover", replica.address, "--no-wait").returncode
        client.set_timeout(1000)  # two leases: time enough for a takeover
        assert failure(client.get, "key0") in (Status.UNAVAILABLE, Status.TIMEOUT)
        client.set_timeout(60000)
        assert entry_of(cluster.status(), replica)["role"] == "replica"

    # etcd still lists it as in sync, since no primary is left to say otherwise.
    primary.kill()
    replica.kill()
    replica.wipe()
    replica.start()
    stays_a_replica()

    # The primary returns, and dies in the middle of the copy.
    with namespaces.rationed(keys * size // 2, primary.machine, replica.machine) as is_spent:
        primary.start()
        wait_until(is_spent, "half of the copy has arrived")
        primary.kill()
    stays_a_replica()
    replica.kill()
    replica.start()
    stays_a_replica()

    primary.start()
    cluster.settle()
    primary.kill()
    cluster.await_entry(replica, role="primary", state="serving")
    assert client.hits("key", keys, size) == keys


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_healthy_shard_serves_through_an_outage_of_etcd(make_cluster, attach, replicas):
    cluster = make_cluster(1, replicas, lease_ms=300)
    primary = cluster.primary()
    writer, reader = attach(cluster, "tcp"), attach(cluster, "local", primary)
    cluster.etcd.kill()
    wait_until(lambda: primary.stats()["cluster_etcd"] == "unreachable", "it misses etcd")
    time.sleep(1)  # three leases
    for value in (b"during", b"the outage"):
        writer.put("key", value)
        assert reader.get("key") == value
    before = reader.stats().one_sided
    wait_until(lambda: reader.get("key") and reader.stats().one_sided > before, "it has a lease")
    assert attach(cluster).get("key") == b"the outage"
    assert cluster.try_ctl("status", timeout_s=0.5).returncode
    cluster.etcd.start()
    cluster.settle()


def test_without_etcd_and_a_replica_service_stops_and_then_resumes_by_itself(make_cluster, attach):
    cluster = make_cluster(1, 1, lease_ms=500)
    primary, replica = cluster.replica_group()
    clients = [attach(cluster, transport, primary) for transport in ("tcp", "local")]
    clients[0].put("key", "before")
    assert [client.get("key") for client in clients] == [b"before"] * 2

    cluster.etcd.kill()
    replica.kill()
    wait_until(lambda: primary.stat("cluster_lease_left_ms") == 0, "the lease has lapsed")
    for client in clients:
        client.set_timeout(300)
        assert failure(client.get, "key") in (Status.UNAVAILABLE, Status.TIMEOUT)
        assert failure(client.put, "key", "during")

    cluster.etcd.start()
    replica.start()
    assert [eventually(client.get, "key") for client in clients] == [b"before"] * 2
    eventually(clients[1].put, "key", "after")
    cluster.settle()


def test_a_primary_that_gets_sigterm_hands_over_and_no_call_fails(make_cluster, attach):
    """The lease is longer than a call's timeout, so nobody can have waited for one."""
    cluster = make_cluster(1, 2, lease_ms=60_000)
    client = attach(cluster, "local")
    client.set_timeout(30_000)
    for turn in range(3):
        primary = cluster.primary()
        with ThreadPoolExecutor() as pool:
            stopped, count = pool.submit(primary.stop), 0
            while not stopped.done() or count < 10:
                count += 1
                client.put("key", f"{turn} {count}")
                assert client.get("key") == f"{turn} {count}".encode()
            stopped.result()
        assert cluster.primary() is not primary
        primary.start()
        cluster.settle()
    assert "seems gone" not in cluster.logs(1 << 20)


def test_a_primary_that_runs_answers_a_challenge(make_cluster):
    cluster = make_cluster(1, 1, lease_ms=10_000)
    key = "/rdmakv/default/charter"

    def config():
        return json.loads(cluster.etcd.ctl("get", "--print-value-only", key))

    challenged = config()
    challenged["shards"][0]["challenge"] = "1"
    cluster.etcd.ctl("put", key, json.dumps(challenged))
    wait_until(lambda: "challenge" not in config()["shards"][0], "the primary has removed it")
    assert cluster.settle()["shards"][0]["term"] == 1


def test_writes_stop_below_min_copies_and_reads_go_on(make_cluster, attach):
    cluster = make_cluster(1, 2, lease_ms=500)
    primary, first, second = cluster.replica_group()
    client = attach(cluster)
    first.stop()
    eventually(client.put, "key", "two copies")

    second.stop()
    wait_until(lambda: primary.stat("cluster_copies") == 1, "the primary is alone")
    client.set_timeout(1000)
    assert failure(client.put, "key", "one copy") == Status.UNAVAILABLE
    assert eventually(client.get, "key") == b"two copies"

    first.start()
    eventually(client.put, "other", "two again")
    assert primary.stat("cluster_copies") == 2
    assert eventually(client.get, "key") == b"two copies"


def total(cluster, name):
    return sum(member.stat(name) for member in cluster.members if member.process)


@pytest.mark.parametrize(
    ("size", "way", "other_way"),
    [(100, "log_catchups", "snapshots"), (60_000, "snapshots", "log_catchups")],
    ids=["log", "snapshot"],
)
def test_a_returning_replica_takes_the_log_while_that_reaches_back_far_enough(
    make_cluster, attach, size, way, other_way
):
    sizes = {"backlog_size": "16M", "backlog_disk_size": 0}
    cluster = make_cluster(1, 1, lease_ms=500, min_copies=1, **sizes)
    primary, replica = cluster.replica_group()
    client, busy = attach(cluster), attach(cluster)
    client.fill("early", 200, 100)
    replica.stop()
    cluster.await_entry(replica, in_sync=False)
    assert client.erase("early", 100) == 100
    client.fill("missed", 400, size, batch=8)
    client.fill("long", 3, 1_000_000)
    client.put("lasting", "value", ttl_ms=3_600_000)

    before = {name: total(cluster, f"replication_{name}") for name in (way, other_way)}
    busy.flood("meanwhile", 20, 1000)
    replica.start()
    cluster.settle()
    busy.rest()
    assert total(cluster, f"replication_{way}") > before[way]
    if way == "log_catchups":
        assert total(cluster, f"replication_{other_way}") == before[other_way]

    primary.stop()
    cluster.await_entry(replica, role="primary", state="serving")
    assert client.hits("early", 100, 100) == 0
    assert client.hits("early", 100, 100, first=100) == 100
    assert client.hits("missed", 400, size, batch=8) == 400
    assert client.hits("long", 3, 1_000_000) == 3
    assert 3_000_000 < client.op(Kind.GET, "lasting").ttl_ms < 3_600_000
    assert client.hits("meanwhile", 20, 1000) == 20


@pytest.mark.parametrize("restarts", [False, pytest.param(True, marks=pytest.mark.campaign)])
def test_a_deposed_primary_drops_its_unacknowledged_tail(
    make_cluster, namespaces, attach, restarts
):
    cluster = make_cluster(1, 1, network=namespaces, lease_ms=1500, min_copies=1)
    primary, replica = cluster.replica_group()
    clients = [attach(cluster) for _ in range(3)]
    for client in clients:
        client.put("changed", "old")
        client.put("deleted", "old")
        client.set_timeout(150)

    with namespaces.parted([primary.machine], [replica.machine, *cluster.etcd.hosts]):
        logged = primary.stat("log_changes")
        assert failure(clients[0].put, "made", "tail") == Status.OUTCOME_UNKNOWN
        assert failure(clients[1].put, "changed", "tail") == Status.OUTCOME_UNKNOWN
        assert failure(clients[2].delete, "deleted") == Status.OUTCOME_UNKNOWN
        wait_until(lambda: primary.stat("log_changes") > logged, "the primary has logged a tail")
        if restarts:
            primary.kill()
        cluster.await_status(
            lambda status: entry_of(status, replica)["role"] == "primary", "the replica takes over"
        )
        client = attach(cluster, "tcp", replica)
        client.put("later", "new")
    if restarts:
        primary.start()
    cluster.settle()

    replica.stop()
    cluster.await_entry(primary, role="primary", state="serving")
    found = [client.get(key) for key in ("made", "changed", "deleted", "later")]
    assert found == [None, b"old", b"old", b"new"]


@pytest.mark.lab
def test_a_replica_in_another_guest_copies_and_follows_over_rdma(make_cluster, guests, attach):
    runs = {"short": (200, 100), "long": (2, 300_000)}
    cluster = make_cluster(1, network=guests, peer_transport="rdma")
    (primary,) = cluster.members
    replica = cluster.add_member(on=guests.peer)
    client = attach(cluster, "rdma", primary)
    for name, run in runs.items():
        client.fill(f"copied-{name}", *run)
    cluster.await_entry(replica, alive=True)
    cluster.ctl("add", "--to", cluster.status()["shards"][0]["id"], replica.address)
    cluster.await_entry(replica, in_sync=True)
    assert replica.stats()["replication_transport"] == "rdma"
    for name, run in runs.items():
        client.fill(f"followed-{name}", *run)

    primary.kill()
    cluster.await_entry(replica, role="primary", state="serving")
    for name, (count, size) in runs.items():
        assert client.hits(f"copied-{name}", count, size) == count
        assert client.hits(f"followed-{name}", count, size) == count
