"""Slots that move between shards while clients work, and moves that are interrupted."""

import json
import time
from contextlib import contextmanager

import pytest

from harness import Kind, Status, failure, wait_until

HOUR_MS = 3_600_000
# The hash tag {a} is slot 15495, which the second of two shards begins with.
SLOTS = "15000-16383"
RUNS = {"{a}short": (300, 100), "{a}middling": (300, 20_000), "{a}long": (2, 3_000_000)}
RUNS["everywhere"] = (500, 50)


def fill(client):
    for prefix, (count, size) in RUNS.items():
        client.fill(prefix, count, size)


def require_all(client):
    for prefix, (count, size) in RUNS.items():
        assert client.hits(prefix, count, size) == count, prefix


def test_long_values_ttls_and_versions_survive_a_move_a_failover_and_a_removal(
    make_cluster, attach
):
    cluster = make_cluster(1, lease_ms=500)
    client, reader, busy = attach(cluster), attach(cluster, "local"), attach(cluster)
    fill(client)
    values = {f"{{a}}lasting{size}": bytes([size % 251]) * size for size in (0, 10, 200_000)}
    began = time.monotonic()
    versions = {k: client.op(Kind.PUT, k, v, ttl_ms=HOUR_MS).version for k, v in values.items()}
    written = time.monotonic()
    client.put("{a}brief", "value", ttl_ms=3000)
    client.put("{a}kept", "value", ttl_ms=3000)
    client.op(Kind.EXPIRE, "{a}kept", ttl_ms=0)

    def require_the_same():
        require_all(reader)
        for key, value in values.items():
            least_age_ms = (time.monotonic() - written) * 1000
            found = client.op(Kind.GET, key)
            assert (found.value, found.version) == (value, versions[key])
            age_ms = HOUR_MS - found.ttl_ms
            assert least_age_ms - 100 < age_ms < (time.monotonic() - began) * 1000 + 100

    new = [cluster.add_member(), cluster.add_member()]
    cluster.await_registered()
    cluster.ctl("add", *(member.address for member in new))
    first, second = (shard["id"] for shard in cluster.settle()["shards"])
    busy.flood("meanwhile", 20, 1000)
    cluster.ctl("rebalance", "--slots", "8192-16383", "--to", second)
    busy.rest()
    assert [shard["slots"] for shard in cluster.status()["shards"]] == ["0-8191", "8192-16383"]
    require_the_same()

    primary, replica = cluster.replica_group(1)
    primary.kill()
    cluster.await_entry(replica, role="primary", state="serving")
    require_the_same()

    primary.start()  # a move's target needs its two copies
    cluster.ctl("remove", "--shard", first)
    assert [shard["slots"] for shard in cluster.status()["shards"]] == ["0-16383"]
    cluster.members[0].stop()
    require_the_same()
    assert reader.hits("meanwhile", 20, 1000) == 20
    wait_until(lambda: reader.get("{a}brief") is None, "the key has expired", timeout_s=5)
    kept = reader.op(Kind.GET, "{a}kept")
    assert (kept.value, kept.ttl_ms) == (b"value", 0)


@contextmanager
def stalled_move(cluster):
    """Of SLOTS, from the second shard to the first. Some keys have arrived, and not all."""
    target, source = cluster.primary(0), cluster.primary(1)
    with cluster.network.rationed(3 << 20, source.machine, target.machine) as is_spent:
        to = cluster.status()["shards"][0]["id"]
        cluster.ctl("rebalance", "--slots", SLOTS, "--to", to, "--no-wait")
        wait_until(is_spent, "a quarter of the bytes have arrived")
        assert cluster.status()["move"]["phase"] == "copying"
        yield source, target


@pytest.mark.parametrize(
    "how",
    [
        "source dies",
        "cancelled",
        pytest.param("target dies", marks=pytest.mark.campaign),
        pytest.param("all die", marks=pytest.mark.campaign),
    ],
)
def test_an_interrupted_move_finishes_or_rolls_back(make_cluster, namespaces, attach, how):
    cluster = make_cluster(2, 1, network=namespaces, lease_ms=600)
    client = attach(cluster)
    fill(client)
    for prefix in ("{a}1deleted", "{a}0changed"):
        client.fill(prefix, 300, 100)

    with stalled_move(cluster) as (source, target):
        # Keys are copied in order, so the target already has these.
        assert client.erase("{a}1deleted", 300) == 300
        client.fill("{a}0changed", 300, 100, seed=1)
        if how == "target dies":  # once is enough, since the server first holds it for seconds
            assert failure(client.flush) == Status.BUSY
        victims = {"source dies": [source], "target dies": [target], "all die": cluster.members}
        for victim in victims.get(how, []):
            victim.kill()
        if how == "cancelled":
            cluster.ctl("rebalance", "--cancel", "--no-wait")
    if how == "target dies":  # its successor goes on once it has a second copy
        cluster.await_seat(target, role="replica")
    if how in ("target dies", "all die"):
        for victim in victims[how]:
            victim.start()

    def require_whole(slots):
        status = cluster.settle()
        assert [shard["slots"] for shard in status["shards"]] == slots, json.dumps(status)
        require_all(client)
        assert client.hits("{a}1deleted", 300, 100) == 0
        assert client.hits("{a}0changed", 300, 100, seed=1) == 300

    if how == "cancelled":
        require_whole(["0-8191", "8192-16383"])
        # What the first try left at the target would now show.
        cluster.ctl("rebalance", "--slots", SLOTS, "--to", cluster.status()["shards"][0]["id"])
    require_whole([f"0-8191 {SLOTS}", "8192-14999"])


def test_slots_are_served_while_etcd_is_too_full_to_end_their_move(
    make_cluster, namespaces, attach
):
    cluster = make_cluster(2, network=namespaces, lease_ms=5000)
    client = attach(cluster)
    fill(client)
    with stalled_move(cluster) as (_, target):
        cluster.etcd.kill()
        cluster.etcd.members[0].flags["quota-backend-bytes"] = 1
        cluster.etcd.start()
        cluster.etcd.network.here.run(
            "etcdctl", f"--endpoints={cluster.etcd.endpoints}", "put", "one", "more", check=False
        )
    moving = sum(count for prefix, (count, _) in RUNS.items() if "{a}" in prefix)
    wait_until(lambda: target.stat("disk_keys") > moving, "the keys have arrived")
    until = time.monotonic() + 3  # many turns of the source's
    while time.monotonic() < until:
        require_all(client)
        client.put("{a}new", "value")
