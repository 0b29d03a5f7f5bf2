"""A replica that has missed more than the backlog holds. The Redis port makes the appends and
transactions among that."""

import random

import pytest

from harness import Kind, free_port, kvctl, wait_until

MIB = 1 << 20
HOUR_MS = 3_600_000
# They are 24 MB of log, which a backlog of 16 MiB cannot hold.
FILLERS, FILLER_BYTES = 400, 60_000
MARK = b"this part of the log will be damaged"


def noise(seed, size):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def shard_of(make_cluster):
    def shard_of(**options):
        cluster = make_cluster(0, create=False, backlog_size="16M", min_copies=1, **options)
        for _ in range(2):
            port = free_port()
            cluster.add_member(resp_port=port).resp_port = port
        return cluster.create(1, 1000), *cluster.replica_group()

    return shard_of


def send_away(cluster, replica):
    replica.stop()
    cluster.await_entry(replica, in_sync=False)


def push_out_of_memory(client, primary):
    client.fill("filler", FILLERS, FILLER_BYTES, batch=8)
    assert primary.stat("disk_backlog_bytes") > 0


def bring_back(cluster, replica):
    """Returns how many snapshots that took, with the replica as the primary."""
    replica.start()
    cluster.settle()
    snapshots = replica.stat("replication_snapshots")
    cluster.ctl("failover", replica.address)
    cluster.await_entry(replica, role="primary", state="serving")
    return snapshots


def contents(cluster, client):
    """Each key's value and version, and whether it has a TTL."""
    keys = kvctl(cluster.url(), "keys").stdout.split()
    found = {key: client.op(Kind.GET, key) for key in keys if not key.startswith(b"filler")}
    return {key: (got.value, got.version, got.ttl_ms > 0) for key, got in found.items()}


def test_the_log_on_disk_brings_every_kind_of_change_with_no_snapshot(shard_of, attach, talk):
    cluster, primary, replica = shard_of()
    client, redis = attach(cluster), talk(primary)
    for key in ("deleted", "grown", "given-a-ttl", "replaced-twice", "kept"):
        client.put(key, noise(key, 100_000))
    client.put("made-lasting", "value", ttl_ms=HOUR_MS)
    send_away(cluster, replica)

    client.delete("deleted")
    client.put("replaced-twice", noise(1, 300_000))
    client.put("expired", noise(2, 100_000), ttl_ms=1)
    client.fill("long", 70, 70_000)  # more than are fetched at once
    assert redis("APPEND", "grown", noise(3, 200_000)) == 300_000
    assert redis("PEXPIRE", "given-a-ttl", HOUR_MS) == redis("PERSIST", "made-lasting") == 1
    writes = [("SET", f"{{one}}{n}", noise(n, size)) for n, size in enumerate((10, 5000, 90_000))]
    assert len(redis.transaction(*writes, ("INCR", "{one}count"), ("DEL", "{one}0"))) == 5
    push_out_of_memory(client, primary)
    client.put("replaced-twice", noise(4, 200_000))
    assert redis("APPEND", "grown", "end") == 300_003
    expected = contents(cluster, client)
    assert len(expected) == 78 and expected[b"given-a-ttl"][2] and not expected[b"made-lasting"][2]

    assert bring_back(cluster, replica) == 0
    assert "the log, from the disk" in primary.log
    assert contents(cluster, client) == expected
    assert client.hits("filler", FILLERS, FILLER_BYTES, batch=8) == FILLERS
    wait_until(lambda: primary.stat("disk_backlog_bytes") == 0, "it has dropped the old log")


@pytest.mark.parametrize("place", ["first", "later"])
def test_damage_in_the_old_log_leads_to_a_snapshot(shard_of, attach, place):
    cluster, primary, replica = shard_of()
    client = attach(cluster)
    client.put("deleted", "value")
    send_away(cluster, replica)
    if place == "later":
        client.fill("filler", 50, FILLER_BYTES, seed=1, batch=8)
    client.put("marked", MARK)
    client.delete("deleted")
    push_out_of_memory(client, primary)
    # The value itself is in the index and in a .log file, which stay sound.
    (path,) = (p for p in primary.data_dir.glob("segments/*.val") if has_mark(p))
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(MARK))
        file.write(b"T")

    assert bring_back(cluster, replica) > 0
    assert path.name in primary.log and "the old log there fails its checksum" in primary.log
    assert ("the log, from the disk" in primary.log) == (place == "later")
    assert (client.get("marked"), client.get("deleted")) == (MARK, None)
    assert client.hits("filler", FILLERS, FILLER_BYTES, batch=8) == FILLERS


def has_mark(path):
    try:
        return MARK in path.read_bytes()
    except FileNotFoundError:  # a spare file that has just been renamed
        return False


def test_the_old_log_keeps_to_its_limit_and_a_snapshot_brings_the_rest(shard_of, attach):
    cluster, primary, replica = shard_of(backlog_disk_size="5M")
    client = attach(cluster)
    client.fill("early", 5000, 300, batch=500)
    client.put("zzz", "beyond the primary's last key")
    send_away(cluster, replica)
    assert client.erase("early", 2500) == 2500 and client.delete("zzz")
    taken = []
    for first in range(0, FILLERS, 20):
        client.fill("filler", 20, FILLER_BYTES, first=first, batch=8)
        taken.append(primary.stat("disk_backlog_bytes"))
    assert max(taken) <= 5 * MIB
    wait_until(lambda: primary.stat("disk_backlog_bytes") == 0, "it drops what is of no use")

    assert bring_back(cluster, replica) > 0
    assert client.hits("early", 2500, 300, batch=500) == 0 and client.get("zzz") is None
    assert client.hits("early", 2500, 300, first=2500, batch=500) == 2500
    assert client.hits("filler", FILLERS, FILLER_BYTES, batch=8) == FILLERS


def test_a_shard_whose_replica_keeps_up_writes_its_log_once(shard_of, attach):
    cluster, primary, replica = shard_of()
    attach(cluster).fill("filler", FILLERS, FILLER_BYTES, batch=8)
    assert primary.stat("disk_backlog_bytes") == replica.stat("disk_backlog_bytes") == 0
