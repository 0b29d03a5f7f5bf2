"""A copy gets a damaged value back from another, and never passes the damage on."""

import contextlib
import random
import struct

import pytest

from harness import Kind, RkvError, Status, eventually, kvctl, wait_until, wire

COPY, REPAIR = 40, 41
HASH = 1 << 6
HOUR_MS = 3_600_000
# In the index, in the log's segment, and in a segment of values.
SIZES = (100, 5000, 300_000)


def mark_of(key):
    return f"the value of {key} will be damaged".encode()


def value_of(key, size):
    return mark_of(key) + random.Random(key).randbytes(size)


def packed_hash(value):
    """Of one field."""
    size, length = len(value), b""
    while size >= 0x80:
        size, length = size >> 7, length + bytes([size & 0x7F | 0x80])
    entry = b"\x01" + length + bytes([size]) + b"f" + value
    if len(entry) < 60_000:
        return b"\x01\x01\x00" + entry
    return b"\x02" + entry + struct.pack("<III", 0x80000001, 1, len(entry))


def put_all(client):
    """Gives what a get of each key should find: a string with a TTL, and a hash, of each size."""
    expected = {}
    for size in SIZES:
        for key, flags, ttl_ms in ((f"string{size}", 0, HOUR_MS), (f"hash{size}", HASH, 0)):
            value = packed_hash(value_of(key, size)) if flags else value_of(key, size)
            version = client.op(Kind.PUT, key, value, flags=flags, ttl_ms=ttl_ms).version
            expected[key] = (value, version, bool(ttl_ms))
    return expected


def get_all(client, keys):
    found = {key: client.op(Kind.GET, key, flags=HASH * key.startswith("hash")) for key in keys}
    return {key: (got.value, got.version, got.ttl_ms > 0) for key, got in found.items()}


def leave_only_on_disk(client, *members):
    client.fill("filler", 400, 50_000, batch=8)
    for member in members:
        wait_until(lambda m=member: m.stat("checkpoint_lag_bytes") == 0, "it has checkpointed")


def damage(member, *keys, mark_of=mark_of):
    """In place, so the member may be running."""
    left = set(keys)
    for path in [*member.data_dir.glob("segments/*"), *member.data_dir.glob("index/*.mdb")]:
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            data = file.read()
            for key in keys:
                at = -1
                while (at := data.find(mark_of(key), at + 1)) >= 0:
                    file.seek(at)
                    file.write(b"T")
                    left.discard(key)
    assert not left


def promote(cluster, member):
    cluster.ctl("failover", member.address)
    cluster.await_entry(member, role="primary", state="serving")


def damaged_in_backup(member):
    """A backup reads every value from the disk."""
    kvctl(f"{member.url('tcp')}/alone", "backup")
    assert member.stats()["backup_state"] == "done"
    return member.stat("backup_damaged_keys")


def test_a_read_waits_while_the_primary_repairs_from_a_replica(make_cluster, attach):
    cluster = make_cluster(1, 2, memory="8M")
    primary, first, second = cluster.replica_group()
    client = attach(cluster)
    expected = put_all(client)
    leave_only_on_disk(client, *cluster.members)
    damage(primary, *expected)
    # Whichever replica it asks first, it must go on to the other for some.
    damage(first, "string100", "hash300000")
    damage(second, "hash5000", "string300000")

    assert get_all(client, expected) == expected
    assert primary.stat("replication_repairs") == len(expected)
    assert primary.stat("replication_failed_repairs") == 0
    version = expected["hash5000"][1]
    assert (
        f'repaired the value of key "hash5000", at version {version}, from {first}' in primary.log
    )
    assert [damaged_in_backup(member) for member in cluster.members] == [0, 0, 0]
    promote(cluster, second)
    assert get_all(client, expected) == expected


def test_a_replica_repairs_from_its_primary(make_cluster, attach):
    cluster = make_cluster(1, 1, memory="8M")
    primary, replica = cluster.replica_group()
    client = attach(cluster)
    expected = put_all(client)
    leave_only_on_disk(client, replica)
    damage(replica, *expected)

    assert damaged_in_backup(replica) > 0
    wait_until(lambda: replica.stat("replication_repairs") == len(expected), "it has repaired all")
    assert f"from {primary}" in replica.log and primary.stat("replication_repairs") == 0
    assert damaged_in_backup(replica) == 0
    promote(cluster, replica)
    assert get_all(client, expected) == expected


def test_a_primary_that_had_lost_its_namespaces_serves_them_once_repaired(make_cluster):
    cluster = make_cluster(1, 1)
    _, heir = cluster.replica_group()
    url, name = f"{cluster.url()}?namespace=precious", "precious"
    assert kvctl(cluster.url(), "namespace", "create", name, "--memory", "4M").returncode == 0
    assert kvctl(url, "put", "key", "value").returncode == 0
    heir.stop()
    damage(heir, name, mark_of=str.encode)
    heir.start()
    assert "the list of namespaces is lost" in heir.log
    cluster.settle()
    promote(cluster, heir)
    wait_until(lambda: damaged_in_backup(heir) == 0, "it has repaired the list")
    wait_until(lambda: kvctl(url, "get", "key").stdout == b"value", "it serves the namespace")


def test_a_value_that_every_copy_has_lost_stays_an_error(make_cluster, attach):
    cluster = make_cluster(1, 1, memory="8M")
    client = attach(cluster)
    expected = put_all(client)
    leave_only_on_disk(client, *cluster.members)
    for member in cluster.members:
        damage(member, *expected)
    for key in expected:
        with pytest.raises(RkvError, match=f"CORRUPT: .*{key}"):
            get_all(client, [key])
    primary = cluster.primary()
    assert primary.stat("replication_failed_repairs") >= len(expected)
    assert primary.stat("replication_repairs") == 0 and "was not repaired" in primary.log


def test_a_snapshot_leaves_a_replica_the_values_that_its_primary_has_lost(make_cluster, attach):
    cluster = make_cluster(1, 1, min_copies=1, lease_ms=2000)
    primary, replica = cluster.replica_group()
    client = attach(cluster)
    expected = put_all(client)
    outdated = [f"outdated{size}" for size in SIZES]
    for key, size in zip(outdated, SIZES, strict=True):
        client.put(key, bytes(size))
    replica.stop()
    cluster.await_entry(replica, in_sync=False)
    for key, size in zip(outdated, SIZES, strict=True):
        client.put(key, value_of(key, size))
    primary.stop()
    damage(primary, *expected, *outdated)
    primary.start()
    replica.start()
    cluster.settle()
    assert replica.stat("replication_snapshots") == 1

    for member in (replica, primary):
        promote(cluster, member)
        assert eventually(get_all, client, expected) == expected
        # The replica's older value must never stand in for the one that was lost.
        for key in outdated:
            with pytest.raises(RkvError, match=f"CORRUPT: .*{key}"):
                client.get(key)
        cluster.settle()


def test_a_member_gives_only_the_version_asked_for_and_only_to_its_shard(make_cluster, attach):
    cluster = make_cluster(1, 1)
    primary, replica = cluster.replica_group()
    version = attach(cluster).op(Kind.PUT, "key", "value").version
    (identity,) = struct.unpack_from("<Q", (primary.data_dir / "CLUSTER").read_bytes(), 8)

    def ask(member, kind, key=b"key", version=version, shard=(identity, 1)):
        with member.raw() as peer:
            return peer.ask(wire.frame(kind, key, struct.pack("<QQ", *shard), version=version))

    assert ask(replica, COPY).data == b"value"
    assert ask(primary, REPAIR).status == Status.OK
    for member, kind, other in ((replica, COPY, primary), (primary, REPAIR, replica)):
        assert ask(member, kind, version=version - 1).status == Status.NOT_FOUND
        assert ask(member, kind, key=b"other").status == Status.NOT_FOUND
        assert ask(member, kind, shard=(identity, 2)).status == Status.BUSY
        assert ask(member, kind, shard=(identity ^ 1, 1)).status == Status.BUSY
        assert ask(other, kind).status == Status.BUSY
        for malformed in ({"key": b""}, {"key": bytes(4097)}, {"version": 0}):
            assert ask(member, kind, **malformed).status == Status.PROTOCOL
    assert attach(cluster).op(Kind.GET, "key").version == version
