"""Where there are replicas, an acknowledged write has two copies."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE_S, RkvError, Status, eventually, failure, free_port, kvctl, wait_until


def await_alone(primary):
    wait_until(lambda: primary.stat("cluster_copies") == 1, "the primary is alone")


def refusal(client, key):
    client.set_timeout(700)
    with pytest.raises(RkvError) as refused:
        client.put(key, "one copy")
    client.set_timeout(60000)
    assert refused.value.status == Status.UNAVAILABLE
    return str(refused.value)


def test_no_acknowledged_write_is_lost_with_the_primarys_disk(make_cluster, attach):
    cluster = make_cluster(1, 1, lease_ms=500)
    primary, replica = cluster.replica_group()
    client = attach(cluster)
    client.put("key", "two copies")
    replica.stop()
    await_alone(primary)
    said = refusal(client, "key")
    for words in ("need 2 copies", "add --to 1", "--replicas 0", "--min-copies 1"):
        assert words in said
    assert eventually(client.get, "key") == b"two copies"
    wait_until(lambda: "refusing writes" in primary.log, "it logs the refusal")
    assert primary.stat("cluster_copies_required") == 2

    primary.kill()
    primary.wipe()
    replica.start()
    cluster.await_entry(primary, alive=False)
    cluster.await_entry(replica, alive=True)
    assert "shard 1 refuses writes" in cluster.ctl("failover", replica.address, "--force")
    assert eventually(client.get, "key") == b"two copies"
    refusal(client, "key")
    primary.start()
    eventually(client.put, "key", "two again")


def test_a_write_under_way_as_the_replica_is_lost_is_answered_but_not_acknowledged(
    make_cluster, attach
):
    cluster = make_cluster(1, 1, lease_ms=10000)
    primary, replica = cluster.replica_group()
    writer, reader = attach(cluster), attach(cluster, "local", primary)
    writer.put("key", "old")
    assert reader.get("key") == b"old"
    logged = primary.stat("log_changes")
    replica.freeze()
    with ThreadPoolExecutor() as pool:
        put = pool.submit(writer.put, "key", "new")
        wait_until(lambda: primary.stat("log_changes") > logged, "the write is in the log")
        replica.kill()
        with pytest.raises(RkvError, match="too few copies") as unknown:
            put.result()
    assert unknown.value.status == Status.OUTCOME_UNKNOWN
    # Memory and the disk agree on it, and nothing is left that would hold a checkpoint up.
    assert reader.get("key") == b"new"
    assert b'"new"' in kvctl(cluster.url(), "dump").stdout
    assert kvctl(cluster.url(), "backup").returncode == 0


@pytest.mark.parametrize("command", [b"SET a 1", b"MSET {a}1 1 {a}2 2", b"FLUSHALL"])
def test_nor_is_such_a_write_acknowledged_on_the_redis_port(make_cluster, command):
    cluster = make_cluster(0, create=False)
    primary, replica = (cluster.add_member(resp_port=free_port()) for _ in range(2))
    cluster.create(1, lease_ms=10000)
    logged = primary.stat("log_changes")
    replica.freeze()
    with socket.create_connection((primary.host, primary.options["resp_port"]), PATIENCE_S) as port:
        port.sendall(command + b"\r\n")
        wait_until(lambda: primary.stat("log_changes") > logged, "the write is in the log")
        replica.kill()
        reply = port.makefile("rb").readline()
    assert reply.startswith(b"-") and b"too few copies" in reply


def test_a_new_primary_takes_no_writes_alone_until_the_operator_accepts_one_copy(
    make_cluster, attach
):
    cluster = make_cluster(1, 1, lease_ms=500)
    primary, replica = cluster.replica_group()
    client = attach(cluster)
    client.put("key", "two copies")
    primary.stop()
    cluster.await_entry(replica, role="primary", state="serving")
    assert eventually(client.get, "key") == b"two copies"
    refusal(client, "key")
    assert "--replicas 0" in cluster.try_ctl("remove", primary.address).stderr
    cluster.ctl("remove", primary.address, "--replicas", 0)
    eventually(client.put, "key", "one copy, by choice")


def test_min_copies_1_takes_writes_without_the_replica(make_cluster, attach):
    cluster = make_cluster(1, 1, min_copies=1)
    primary, replica = cluster.replica_group()
    replica.stop()
    await_alone(primary)
    attach(cluster).put("key", "one copy, by choice")


def test_writes_go_on_while_a_shard_gets_its_first_replica(make_cluster, attach):
    cluster = make_cluster(lease_ms=10000)
    primary, replica = cluster.members[0], cluster.add_member()
    client = attach(cluster, "tcp", primary)
    cluster.await_registered()
    replica.freeze()
    epoch = primary.stat("cluster_epoch")
    cluster.ctl("add", "--to", 1, replica.address, "--no-wait")
    wait_until(lambda: primary.stat("cluster_epoch") > epoch, "the primary knows of its replica")
    client.put("key", "one copy, as before")
    replica.thaw()
    cluster.settle()
    replica.stop()
    cluster.await_entry(replica, in_sync=False)
    await_alone(primary)
    refusal(client, "key")


def test_slots_do_not_move_to_a_shard_that_has_one_copy_in_sync(make_cluster, attach):
    cluster = make_cluster(2, 1, lease_ms=500)
    target, its_replica = cluster.replica_group(0)
    client = attach(cluster)
    client.fill("{a}key", 50, 100)  # slot 15495
    its_replica.stop()
    await_alone(target)
    done = cluster.try_ctl("rebalance", "--slots", 15495, "--to", 1, "--wait", "1500ms")
    assert done.returncode == 1 and "the target has too few copies" in done.stderr
    assert cluster.status()["shards"][0]["slots"] == "0-8191"
    assert not failure(client.put, "{a}later", "value")
    its_replica.start()
    assert cluster.settle()["shards"][0]["slots"] == "0-8191 15495"
    assert client.hits("{a}key", 50, 100) == 50


def test_a_plain_create_replicates_and_a_rebalance_keeps_it_so(make_cluster):
    cluster = make_cluster(1, 1, create=False)
    cluster.await_registered()
    assert "1 shard, with 1 replica" in cluster.ctl("create", "--lease-ms", 500)
    first, second = cluster.add_member(), cluster.add_member()
    cluster.await_registered()
    assert "needs 1 replica" in cluster.ctl("add", first.address)
    done = cluster.try_ctl("rebalance")
    assert done.returncode == 2 and "--replicas 0" in done.stderr
    cluster.ctl("add", "--to", 2, second.address)
    cluster.ctl("rebalance")
    shards = cluster.status()["shards"]
    assert [(shard["slot_count"], shard["copies"]) for shard in shards] == [(8192, 2)] * 2
