"""Seeded faults under load, against a real etcd. Porcupine judges what the clients saw."""

import os
import random
import shutil
import time

import pytest

from harness.histories import Actor, Histories
from harness.nemesis import TO_LINKS, TO_PROCESSES, TO_THE_CABLE, Nemesis
from harness.process import BUILD

SEED = int(os.environ.get("RKV_SEED") or random.randrange(1 << 32))
# Written first and read last, so that snapshots and moves have something to carry: count and size.
BALLAST = {"short": (3000, 100), "long": (12, 300_000)}
ROUNDS_IN_VAIN_MAX = 30

NATIVE_ACTORS = [
    Actor("tcp", 400),
    Actor("local", 400),
    Actor("tcp", 8000),
    Actor("local", 8000),
    Actor("local", 100, "reads", 600),
    Actor("tcp", 100, "reads"),
]


def torment(cluster, name, nemesis, actors, faults, at_once, must_see):
    """Until there have been that many faults, and they have led to all of `must_see`."""
    folder = BUILD / "torture" / f"cluster-{name}"
    print(f"RKV_SEED={SEED}; after a failure, the histories and logs stay in {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    histories = Histories(cluster, folder, SEED)
    keeper = cluster.connect()
    began, slowest_s = time.monotonic(), 0.0
    try:
        for prefix, (count, size) in BALLAST.items():
            keeper.fill(prefix, count, size)
        in_vain = 0
        while (short := nemesis.seen.total() < faults) or must_see - set(+nemesis.effects):
            in_vain += not short
            assert in_vain < ROUNDS_IN_VAIN_MAX, f"of {must_see}, it saw {nemesis.effects}"
            with histories.round(actors) as playing:
                text = nemesis.strike(at_once)
                print(f"round {len(histories.paths) - 1}: {text}", flush=True)
                slowest_s = max(slowest_s, playing.await_service())
            histories.check_round()
        outcomes = histories.check_all()
        for prefix, (count, size) in BALLAST.items():
            assert keeper.hits(prefix, count, size) == count
    finally:
        keeper.close()
        (folder / "logs").write_text(cluster.logs(tail=1 << 24))
    assert outcomes["unmet"] and outcomes["refused"] + outcomes["unknown"], outcomes
    shutil.rmtree(folder)
    print(f"{name}: {nemesis.seen.total()} faults in {time.monotonic() - began:.0f} s")
    for counts in (nemesis.seen, nemesis.effects, outcomes):
        print("  " + ", ".join(f"{count} {what}" for what, count in sorted(counts.items())))
    print(f"  once the cluster had settled, every client was served within {slowest_s:.1f} s")


EFFECTS = {"failovers", "snapshots", "log catch-ups", "moves"}


def two_shards(make_cluster, replicas, **options):
    """The first needs two copies of a write. The second takes writes with one, so that its new
    primaries are written to while the old ones are still cut off."""
    cluster = make_cluster(1, replicas, create=False, **options)
    for _ in range(1 + replicas):
        cluster.add_member(min_copies=1)
    return cluster.create(replicas, lease_ms=600)


def test_a_few_faults_of_each_sort_leave_every_history_linearizable(
    make_cluster, make_etcd, namespaces
):
    cluster = two_shards(make_cluster, 1, etcd=make_etcd(3, network=namespaces))
    deck = [
        *("kill primary", "freeze primary", "part primary", "disown primary", "promote replica"),
        *("kill replica", "deafen replica", "wipe replica", "kill etcd", "part etcd"),
        *("move slots", "interrupt source"),
    ]
    nemesis = Nemesis(cluster, SEED, deck, takeover_s=2)
    torment(cluster, "short", nemesis, NATIVE_ACTORS, len(deck), 4, EFFECTS)


@pytest.mark.campaign
def test_many_faults_leave_every_history_linearizable(make_cluster, make_etcd, namespaces):
    cluster = two_shards(make_cluster, 2, etcd=make_etcd(3, network=namespaces), memory="8M")
    # A third shard has two copies, and one member has too little memory for its keys.
    third = [cluster.add_member(memory="4M").address, cluster.add_member().address]
    cluster.await_registered()
    cluster.ctl("add", *third)
    cluster.ctl("rebalance", "--replicas", 1)
    faults = int(os.environ.get("RKV_FAULTS", 200))
    # A sample is too short to be sure of these.
    rare = {"moves cancelled", "moves interrupted", "disks lost"} if faults >= 100 else set()
    nemesis = Nemesis(cluster, SEED, TO_PROCESSES + TO_LINKS, takeover_s=2.2)
    torment(cluster, "native", nemesis, NATIVE_ACTORS, faults, 4, EFFECTS | rare)


@pytest.mark.campaign
@pytest.mark.lab
def test_faults_over_rdma_leave_every_history_linearizable(make_cluster, make_etcd, guests):
    # One member, since three in an emulated guest can take longer to answer than a server waits.
    etcd = make_etcd(1, network=guests)
    cluster = make_cluster(0, etcd=etcd, create=False, peer_transport="rdma", memory="16M")
    # Each shard has a member in each guest, and each guest begins with one primary.
    for host in (guests.here, guests.peer):
        cluster.add_member(on=host)
    cluster.create(replicas=1, lease_ms=3000)
    # As in two_shards(), the second takes writes with one copy.
    second = [cluster.add_member(on=h, min_copies=1).address for h in (guests.peer, guests.here)]
    cluster.await_registered()
    cluster.ctl("add", *second)
    cluster.ctl("rebalance")
    deck = [
        *("kill primary", "freeze primary", "kill replica", "wipe replica", "promote replica"),
        *("kill etcd", "move slots", "interrupt source", *TO_THE_CABLE),
    ]
    actors = [
        Actor("rdma", 2000, calls_per_s=40),
        Actor("rdma", 20000, calls_per_s=40),
        Actor("local", 2000, calls_per_s=40),
        Actor("rdma", 500, "reads", 80),
    ]
    nemesis = Nemesis(cluster, SEED, deck, takeover_s=8)
    faults = int(os.environ.get("RKV_RDMA_FAULTS", len(deck)))
    torment(cluster, "rdma", nemesis, actors, faults, 3, EFFECTS)
    for shard in range(2):
        assert cluster.replica_group(shard)[1].stats()["replication_transport"] == "rdma"
