"""A cluster whose members change addresses or stay away, and one that is restored from a backup."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Kind, entry_of, eventually, free_port, kvctl, wait_until

HOUR_MS = 3_600_000


def readdress(member, port):
    member.options["port"] = member.port = port
    member.address = f"{member.host}:{port}"


def await_whole(cluster):
    """cluster.settle(), once the status has no address that the harness has forgotten."""
    cluster.await_status(
        lambda status: all(entry_of(status, m).get("in_sync") for m in cluster.members),
        "every member is in sync at its address",
    )
    return cluster.settle()


@pytest.mark.parametrize("addresses", ["new", "each other's"])
def test_all_members_may_change_their_addresses_at_once(make_cluster, attach, addresses):
    cluster = make_cluster(2, 1)
    attach(cluster).fill("key", 200, 100)
    groups = [set(cluster.replica_group(shard)) for shard in range(2)]
    behind = cluster.replica_group(0)[1]
    behind.stop()
    cluster.await_entry(behind, in_sync=False)
    for member in cluster.members:
        if member.process:
            member.kill()
    ports = [free_port() if addresses == "new" else member.port for member in cluster.members]
    for member, port in zip(cluster.members, ports[1:] + ports[:1], strict=True):
        readdress(member, port)
    for member in cluster.members:
        member.start()
    await_whole(cluster)
    assert [set(cluster.replica_group(shard)) for shard in range(2)] == groups
    client = attach(cluster)
    assert client.hits("key", 200, 100) == 200
    client.fill("later", 20, 100)


def test_a_copy_of_a_directory_does_not_take_its_running_servers_place(make_cluster):
    cluster = make_cluster(1, 1, lease_ms=10_000)
    replica, copy = cluster.replica_group()[1], cluster.add_member(start=False)
    copy.start()
    copy.stop()
    shutil.copy(replica.data_dir / "CLUSTER", copy.data_dir)
    copy.start()
    wait_until(lambda: f"or a copy of it, at {replica}" in copy.log, "it says why it waits")
    assert entry_of(cluster.status(), replica)["in_sync"]
    assert not entry_of(cluster.status(), copy)


def test_a_spare_of_another_zone_replaces_a_replica_that_stays_away(make_cluster, attach):
    cluster = make_cluster(0, create=False, replace_after_ms=200)
    primary, replica = cluster.add_member(zone="a"), cluster.add_member(zone="b")
    cluster.create(1)
    near, far = cluster.add_member(zone="a"), cluster.add_member(zone="c")
    cluster.await_registered()
    client = attach(cluster, "tcp", primary)
    client.fill("key", 100, 100)
    replica.stop()
    assert cluster.await_entry(far, role="replica", in_sync=True)["zone"] == "c"
    eventually(client.put, "later", "two copies")
    replica.start()
    cluster.await_entry(replica, state="spare")
    assert entry_of(cluster.status(), near)["role"] == "spare"
    cluster.ctl("failover", far.address)
    assert attach(cluster).hits("key", 100, 100) == 100


def test_a_zone_is_one_word(serve):
    server = serve(start=False, etcd="http://127.0.0.1:1", durability="sync", zone="a b")
    assert "--zone is up to 63" in server.fail_to_start(2)


def ctl(url, *words, status=0):
    done = kvctl(url, "-t", "60s", *words)
    assert done.returncode == status, done.stderr
    return (done.stdout + done.stderr).decode()


def test_a_backup_made_during_moves_restores_onto_another_shape(make_cluster, attach, folder):
    old, backup = make_cluster(2), folder / "backup"
    client = attach(old)
    client.fill("key", 3000, 100)
    client.fill("long", 2, 300_000)
    client.put("lasting", "value", ttl_ms=HOUR_MS)
    ctl(old.url(), "namespace", "create", "other", "--memory", "2M")
    ctl(f"{old.url()}?namespace=other", "put", "key0", "its own")
    with ThreadPoolExecutor() as pool:
        moving, count = (
            pool.submit(old.ctl, "rebalance", "--slots", "0-6000", "--to", 2),
            0,
        )
        while not count or not moving.done():
            count += 1
            assert "dumped 3003\n" in ctl(old.url(), "cluster", "backup", folder / str(count))
        moving.result()
    for url in (old.members[0].url("local"), f"{old.members[0].url('tcp')}/alone"):
        assert "one shard alone" in ctl(url, "cluster", "backup", backup, status=2)
    old.etcd.kill()
    ctl(old.url(), "cluster", "backup", backup)
    assert "File exists" in ctl(old.url(), "cluster", "backup", backup, status=2)
    old.stop()

    new = make_cluster(3)
    assert "loaded 3003\n" in ctl(new.url(), "cluster", "restore", backup)
    client = attach(new)
    assert client.hits("key", 3000, 100) == 3000 and client.hits("long", 2, 300_000) == 2
    assert 0 < client.op(Kind.GET, "lasting").ttl_ms < HOUR_MS
    assert ctl(f"{new.url()}?namespace=other", "get", "key0") == "its own"

    client.put("lasting", "newer")
    assert "it has keys" in ctl(new.url(), "cluster", "restore", backup, status=2)
    assert client.get("lasting") == b"newer"
    ctl(new.url(), "cluster", "restore", backup, "--force")
    assert client.get("lasting") == b"value"


def test_a_backup_that_is_not_whole_is_refused(serve, folder):
    url, backup = serve().url("tcp"), folder / "backup"
    ctl(url, "put", "key", "value")
    ctl(url, "cluster", "backup", backup)
    ctl(url, "flush")
    manifest = backup / "backup.json"
    for content, words in (
        ({"format": 2}, "not of format 1"),
        ({"format": 1, "namespaces": [{"name": "../default"}]}, "backup.json: "),
        (
            {"format": 1, "namespaces": [{"name": "default"}, {"name": "lost"}]},
            "lost.jsonl",
        ),
    ):
        manifest.write_text(json.dumps(content))
        assert words in ctl(url, "cluster", "restore", backup, status=2)
    manifest.unlink()
    assert "no finished backup" in ctl(url, "cluster", "restore", backup, status=2)
    assert not ctl(url, "keys")
    assert "usage" in ctl(url, "cluster", "backup", status=2)
