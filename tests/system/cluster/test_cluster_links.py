"""Links that drop and lose packets, under load."""

import random
import time

import pytest

from harness import wait_until
from harness.histories import Actor, Histories

DROPS = 10
BACK_WITHIN_S = 5
# For each client and each server that it may dial. A loop with no pause makes thousands.
DIALS_PER_S_MAX = 10


def drop_links(cluster, folder, actors, links, long_s, unplugs):
    """links() gives the hosts whose cable may fail. All the while, 1% of all packets are lost."""
    network, members = cluster.network, cluster.members
    seed = random.randrange(1 << 32)
    histories = Histories(cluster, folder / "histories", seed)
    waits = []
    with histories.round(actors) as playing:
        with network.lossy(1, network.hosts, network.hosts):
            lost_before = network.lost_packets()
            while network.lost_packets() < lost_before + 5:
                assert playing.await_service() < BACK_WITHIN_S
            for drop in range(DROPS):
                hosts = links()
                host = hosts[drop % len(hosts)]
                # A cable that is pulled gives errors at once, which invites a tight loop; a dead
                # switch gives silence. The long drops outlast every lease.
                cut = network.unplugged(host) if unplugs and drop % 2 else network.parted([host])
                dials, began = [each.dials() for each in (network.here, host)], time.monotonic()
                with cut:
                    time.sleep(long_s if drop % 5 < 2 else long_s / 8)
                waits.append(playing.await_service())
                assert waits[-1] < BACK_WITHIN_S, f"service was back after {waits} s"
                dialled = [
                    each.dials() - n for each, n in zip((network.here, host), dials, strict=True)
                ]
                seconds = 1 + time.monotonic() - began
                limit = DIALS_PER_S_MAX * len(actors) * len(members) * seconds
                assert max(dialled) < limit, f"{dialled} dials in {seconds:.1f} s"
        cluster.settle()
    outcomes = histories.check_all()
    assert outcomes["refused"] + outcomes["unknown"], "no client noticed a drop"
    assert [member.starts for member in members] == [1] * len(members)
    print(f"service was back after {', '.join(f'{wait:.1f}' for wait in waits)} s; {outcomes}")


def test_service_returns_after_each_of_ten_link_drops_with_1_percent_loss(
    make_cluster, namespaces, folder
):
    cluster = make_cluster(1, 1, network=namespaces)
    actors = [Actor("tcp", 300), Actor("tcp", 2000), Actor("tcp", 300, "reads")]

    def links():
        primary, replica = cluster.replica_group()
        return [primary.machine, namespaces.here, replica.machine]

    drop_links(cluster, folder, actors, links, long_s=2, unplugs=True)


@pytest.mark.campaign
@pytest.mark.lab
def test_service_returns_after_each_of_ten_rdma_link_drops_with_1_percent_loss(
    make_cluster, guests, folder
):
    cluster = make_cluster(0, network=guests, create=False, peer_transport="rdma")
    far = cluster.add_member(on=guests.peer)
    cluster.add_member()
    cluster.create(replicas=1, lease_ms=2000)
    actors = [
        Actor("rdma", 1000, "ttl", 100),
        Actor("rdma", 3000, "ttl", 100),
        Actor("rdma", 1000, "reads", 100),
    ]

    def primary_is_far():
        if cluster.replica_group(0, cluster.settle())[0] is far:
            return True
        cluster.try_ctl("failover", far.address)
        return False

    def links():
        # So that each drop cuts the clients off from it.
        wait_until(primary_is_far, "the primary is beyond the cable")
        return [guests.peer]

    drop_links(cluster, folder, actors, links, long_s=6, unplugs=False)
    assert cluster.replica_group()[1].stats()["replication_transport"] == "rdma"
