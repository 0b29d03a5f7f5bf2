"""Members whose disks hold a damaged value, or a directory of format 1."""

import shutil
from pathlib import Path

import pytest

from harness import Kind, RkvError, Status, eventually, wire

FIXTURE = Path(__file__).parents[2] / "support/fixtures/format-1-replica"
MARK = b"this value will be damaged"


@pytest.mark.parametrize("size", [1000, 300_000], ids=["short", "long"])
def test_a_new_replica_copies_all_but_a_damaged_value(make_cluster, attach, size):
    cluster = make_cluster(1, 0)
    primary, client = cluster.primary(), attach(cluster)
    client.fill("key", 1000, 1000, batch=500)
    client.put("key1000-hurt", MARK.center(size))
    client.fill("key", 999, 1000, first=1000, batch=500)
    primary.stop()
    files = [path for path in primary.data_dir.rglob("*") if path.is_file()]
    holders = [path for path in files if MARK in path.read_bytes()]
    assert holders
    for path in holders:
        path.write_bytes(path.read_bytes().replace(MARK, MARK.replace(b"d", b"e", 1)))
    primary.start()
    cluster.settle()

    replica = cluster.add_member()
    cluster.await_registered()
    cluster.ctl("add", "--to", 1, replica.address)
    cluster.await_entry(replica, role="replica", in_sync=True)
    cluster.ctl("failover", replica.address)
    cluster.await_entry(replica, role="primary", state="serving")
    assert eventually(client.hits, "key", 1999, 1000) == 1999
    # A miss would hide the loss.
    with pytest.raises(RkvError, match="CORRUPT: .*key1000-hurt"):
        client.get("key1000-hurt")
    client.put("key1000-hurt", "mended")
    assert client.get("key1000-hurt") == b"mended"


def test_writes_in_line_behind_a_refused_put_are_refused_too(make_cluster):
    cluster = make_cluster(1, 1)
    primary, replica = cluster.replica_group()
    replica.stop()
    cluster.await_entry(replica, in_sync=False)
    # The put finds too few copies only after its value is on the disk.
    frames = wire.frame(wire.PUT, b"key", bytes(100_000), size=100_000, id=1)
    frames += wire.frame(wire.DELETE, b"absent", id=2) + wire.frame(wire.MAP, id=3)
    with primary.raw() as connection:
        connection.socket.sendall(frames)
        replies = [connection.receive() for _ in range(3)]
    outcomes = [(reply.id, reply.status) for reply in replies]
    assert outcomes == [(1, Status.UNAVAILABLE), (2, Status.UNAVAILABLE), (3, Status.OK)]


def test_a_replica_of_format_1_is_migrated_and_passes_its_keys_on(make_cluster, attach):
    cluster = make_cluster(shards=0, create=False)
    empty, old = cluster.add_member(start=False), cluster.add_member(start=False)
    shutil.copytree(FIXTURE / "data", old.data_dir)
    (old.data_dir / "blobs").mkdir()  # git keeps no empty folder
    charter = (FIXTURE / "charter.json").read_text().strip()
    charter = charter.replace("127.0.0.1:7481", empty.address)
    charter = charter.replace("127.0.0.1:7482", old.address)
    cluster.etcd.ctl("put", "/rdmakv/default/charter", charter)
    first_log = old.start().log
    old.kill()
    assert "migrating" not in old.start().log
    cluster.settle()
    empty.start()
    cluster.settle()

    client = attach(cluster)
    for primary in (old, empty):
        if cluster.primary() is not primary:
            cluster.ctl("failover", primary.address)
        cluster.await_entry(primary, role="primary", state="serving")
        found = [eventually(client.op, Kind.GET, key) for key in ("early", "late")]
        assert [each.value for each in found] == [b"before", b"after"]
        assert [each.version for each in found] == [0x1000000001, 0x1000000002]
        assert client.get("deleted") is None
    assert "migrating" in first_log
