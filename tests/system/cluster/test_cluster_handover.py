"""A handover that takes long."""

from concurrent.futures import ThreadPoolExecutor

from harness import Kind, wait_until, wire


def test_a_write_is_sent_again_through_a_handover_that_outlasts_the_servers_patience(
    make_cluster, attach
):
    """A server holds a request for 3 s. This handover waits longer, for a replica that is frozen
    and has too long a lease to count as silent."""
    cluster = make_cluster(1, 1, lease_ms=60_000)
    primary, replica = cluster.replica_group()
    client = attach(cluster, "tcp", primary)
    client.put("count", "1")

    def logs_a_write():
        before = primary.stat("replication_pending_bytes")
        with primary.raw() as connection:
            put = wire.frame(wire.PUT, b"probe", b"x", size=1)
            connection.socket.sendall(wire.frame(wire.STATS) + put)
            assert connection.receive()  # and the same turn has taken the put
            return primary.stat("replication_pending_bytes") > before

    replica.freeze()
    wait_until(logs_a_write, "a write awaits the replica")
    cluster.ctl("failover", replica.address, "--no-wait", via=primary)
    wait_until(lambda: not logs_a_write(), "the primary pauses writes")
    before = client.stats().requests
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(client.op, Kind.INCREMENT, "count", delta=1)
        try:
            wait_until(lambda: primary.stat("requests_increment") > 1, "it is sent again")
        finally:
            replica.thaw()
        assert adding.result().counter == 2
    assert client.stats().requests > before + 1
    cluster.await_entry(replica, role="primary", state="serving")
