"""A cluster that 0.1.0 made comes up whole. tests/support/fixtures/make_cluster tells its story."""

import hashlib
import json
import shutil

from harness import Kind, eventually
from harness.process import ROOT

FIXTURE = ROOT / "tests/support/fixtures/format-1-cluster"
PORTS = range(7481, 7486)


def contents(client, keys):
    found = {key: eventually(client.op, Kind.GET, key) for key in keys}
    return {key: (got.version, hashlib.sha256(got.value).hexdigest()) for key, got in found.items()}


def test_its_keys_roles_and_slots_are_kept_and_it_works_on(make_cluster, attach):
    cluster = make_cluster(shards=0, create=False)
    members = {port: cluster.add_member(start=False) for port in PORTS}
    stored = (FIXTURE / "etcd").read_text()
    for port, member in members.items():
        shutil.copytree(FIXTURE / str(port), member.data_dir)
        (member.data_dir / "blobs").mkdir(exist_ok=True)  # git keeps no empty folder
        stored = stored.replace(f"127.0.0.1:{port}", f"@{port}@")
    for port, member in members.items():
        stored = stored.replace(f"@{port}@", member.address)
    lines = stored.splitlines()
    keys = dict(zip(lines[::2], lines[1::2], strict=True))
    # The killed servers' presences are still there, and end with their lease as they would have.
    lease = cluster.etcd.ctl("lease", "grant", 2).split()[1]
    for key, value in keys.items():
        cluster.etcd.ctl("put", *([f"--lease={lease}"] if "/servers/" in key else []), key, value)
    for member in members.values():
        member.start()
    cluster.await_registered()
    status = cluster.settle()

    groups = [{members[7481], members[7482]}, {members[7483], members[7484]}]
    assert [set(cluster.replica_group(shard, status)) for shard in range(2)] == groups
    assert [spare["address"] for spare in status["spares"]] == [members[7485].address]
    before = json.loads(keys["/rdmakv/default/charter"])
    after = json.loads(cluster.etcd.ctl("get", "--print-value-only", "/rdmakv/default/charter"))
    assert (after["cluster"], after["lease_ms"]) == (before["cluster"], 1500)
    assert [s["slots"] for s in after["shards"]] == [s["slots"] for s in before["shards"]]
    assert all("migrating" in member.log for group in groups for member in group)

    listed = map(str.split, (FIXTURE / "contents").read_text().splitlines())
    expected = {key: (int(version), digest) for key, version, digest in listed}
    client = attach(cluster)

    def check():
        assert contents(client, expected) == expected
        assert [client.get(key) for key in ("early1", "{foo}deleted")] == [None, None]
        assert all(client.op(Kind.GET, f"{{{tag}}}lasting").ttl_ms for tag in ("foo", "bar"))

    assert len(expected) == 45
    check()
    for shard in range(2):
        replica = cluster.replica_group(shard)[1]
        assert replica.stat("replication_snapshots") == 0
        cluster.ctl("failover", replica.address)
    check()
    cluster.ctl("add", "--to", 1, members[7485].address)
    cluster.ctl("rebalance", "--slots", "12000-13000", "--to", 1, "--replicas", 1)
    check()
    written = eventually(client.op, Kind.PUT, "{foo}last", "by this release")
    assert written.version > expected["{foo}last"][0]
