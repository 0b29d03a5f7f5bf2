"""A member's backup, dump and scan hold the keys of its shard's slots, and no others."""

import json
import time

import pytest

from harness import program, run, wait_until

HOUR_MS = 3_600_000
# {a} is slot 15495 and {d} is slot 11298, both of the second of two shards.
SIZES = {"short": 10, "in-pieces": 20_000, "long": 200_000}


def fill(client, tag):
    """With a value of each way that the disk stores one. Returns the keys."""
    keys = set()
    for name, size in SIZES.items():
        for ttl_ms in (0, HOUR_MS):
            keys.add(key := f"{{{tag}}}{name}{ttl_ms}")
            client.put(key, "v" * size, ttl_ms=ttl_ms)
    return keys


def ctl(cluster, url, *words, check=True):
    return cluster.network.here.run(program("kvctl"), "-s", url, "-t", "30s", *words, check=check)


def alone(member):
    return member.url("tcp") + "/alone"


def dumped(text):
    records = (json.loads(line) for line in text.splitlines())
    return {record["key"] for record in records if "key" in record}


@pytest.fixture
def restore(serve):
    def restore(path):
        """The keys of a backup, read as docs/reference/storage.md says."""
        assert "is sound" in run(program("kvserver"), "--check", "--data-dir", path).stderr
        server = serve(durability="sync", data_dir=path)
        keys = dumped(run(program("kvctl"), "-s", server.url("local"), "dump").stdout)
        assert server.stat("disk_keys") == len(keys)
        server.stop()
        return keys

    return restore


def test_keys_that_a_move_has_yet_to_delete_are_left_out(make_cluster, attach, restore):
    # The source keeps them for a lease.
    cluster = make_cluster(2, 1, lease_ms=60000)
    source, its_replica = cluster.replica_group(1)
    client = attach(cluster)
    moved, kept = fill(client, "a"), fill(client, "d")
    cluster.ctl("rebalance", "--slots", 15495, "--to", 1, "--no-wait")
    epoch = cluster.await_status(lambda s: s["move"]["phase"] == "cleaning", "it cleans")["epoch"]
    wait_until(lambda: all(m.stat("cluster_epoch") == epoch for m in cluster.members), "all know")

    paths = ctl(cluster, cluster.url(), "backup").stdout.split()
    assert source.stat("disk_keys") == len(moved | kept)
    copied = sum(file.stat().st_size for file in (source.data_dir / paths[1]).glob("segments/*"))
    assert copied < source.stat("disk_blob_bytes") * 0.75, "the moved values take no room in it"
    assert [restore(path) for path in paths] == [moved, kept]
    assert restore(ctl(cluster, alone(its_replica), "backup").stdout.strip()) == kept
    assert dumped(ctl(cluster, alone(source), "dump").stdout) == kept
    assert set(ctl(cluster, alone(source), "scan", "--keys-only").stdout.split()) == kept


def test_keys_that_a_move_has_half_copied_are_left_out(make_cluster, namespaces, attach, restore):
    cluster = make_cluster(2, network=namespaces, lease_ms=5000)
    target, source = cluster.members
    client = attach(cluster)
    client.put("b", "slot 3300")
    client.put("{a}0first", "deleted once it has been copied")
    client.fill("{a}ballast", 300, 20_000)
    with namespaces.rationed(4 << 20, source.machine, target.machine) as is_spent:
        cluster.ctl("rebalance", "--slots", 15495, "--to", 1, "--no-wait")
        wait_until(is_spent, "part of the slot has arrived")
        assert client.delete("{a}0first")
        paths = ctl(cluster, cluster.url(), "backup").stdout.split()
        assert target.stat("disk_keys") > 2
        assert dumped(ctl(cluster, alone(target), "dump").stdout) == {"b"}
    ours, theirs = (restore(path) for path in paths)
    assert ours == {"b"}
    assert len(theirs) == 300 and "{a}0first" not in theirs


def test_a_server_whose_keys_may_be_out_of_date_makes_no_backup(make_cluster, attach, restore):
    cluster = make_cluster(1, 2, lease_ms=500)
    primary, behind, removed = cluster.replica_group()
    attach(cluster).put("key", "value")

    def refusal(member):
        done = ctl(cluster, alone(member), "-t", "1s", "backup", check=False)
        assert done.returncode == 2
        return done.stderr

    cluster.ctl("remove", removed.address)
    cluster.await_entry(removed, state="spare")
    assert "in no shard" in refusal(removed)

    behind.stop()
    cluster.await_entry(behind, in_sync=False)
    primary.stop()
    behind.start()
    cluster.await_entry(behind, alive=True)
    assert "not in sync" in refusal(behind)

    # A primary knows its slots without etcd, and that is when a backup is wanted most.
    primary.start()
    cluster.settle()
    cluster.etcd.kill()
    wait_until(lambda: behind.stats()["cluster_etcd"] == "unreachable", "it misses etcd")
    time.sleep(0.5)  # the lease
    assert "until etcd answers" in refusal(behind)
    assert restore(ctl(cluster, alone(primary), "backup").stdout.strip()) == {"key"}
