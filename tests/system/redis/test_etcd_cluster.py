"""The Redis port of the members of an etcd cluster."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from talk import Error, Null, encode

from harness import Process, free_port, run, wait_until

# These keys are in the slots 5061 and 12182.
LOW, HIGH = "bar", "foo"


def add_member(cluster):
    port = free_port()
    member = cluster.add_member(resp_port=port)
    member.resp_port = port
    return member


@pytest.fixture
def cluster_of(make_cluster):
    def cluster_of(shards, replicas=0, lease_ms=1500, **options):
        cluster = make_cluster(0, create=False, **options)
        for _ in range(shards * (1 + replicas)):
            add_member(cluster)
        return cluster.create(replicas, lease_ms)

    return cluster_of


def moved(slot, member):
    return Error(f"MOVED {slot} 127.0.0.1:{member.resp_port}")


def is_down(reply):
    return isinstance(reply, Error) and reply.text.startswith("CLUSTERDOWN ")


def layout(talk):
    runs = talk("cluster", "slots")
    return [(first, last, [node[1] for node in nodes]) for first, last, *nodes in runs]


def await_layout(talk, *runs):
    wanted = [(first, last, [member.resp_port for member in group]) for first, last, group in runs]
    wait_until(lambda: layout(talk) == wanted, f"its map is {wanted}")


def test_before_there_is_a_cluster_it_is_down(make_cluster, talk):
    client = talk(add_member(make_cluster(0, create=False)))
    wait_until(lambda: client.info("ready") == "1", "etcd has answered it")
    assert "no cluster yet" in client("dbsize").text
    assert is_down(client("get", LOW)) and is_down(client("dbsize"))
    assert client("cluster", "slots") == client("cluster", "shards") == []
    assert b"cluster_state:fail" in client("cluster", "info")
    assert client("cluster", "nodes").startswith(client("cluster", "myid"))
    assert (client("ping"), client.info("redis_mode")) == ("PONG", "cluster")


def test_every_member_tells_the_map_and_serves_only_its_part(cluster_of, talk):
    cluster = cluster_of(2, 1)
    low, high, spare = cluster.replica_group(0), cluster.replica_group(1), add_member(cluster)
    for member in cluster.members:
        client = talk(member)
        await_layout(client, (0, 8191, low), (8192, 16383, high))
        for words in (("set", LOW, 1), ("get", LOW), ("set", LOW, "x" * 200_000), ("del", LOW)):
            assert (client(*words) == moved(5061, low[0])) == (member is not low[0])
        (own,) = (line for line in client("cluster", "nodes").splitlines() if b"myself" in line)
        assert own.startswith(client("cluster", "myid"))
        assert (
            (b"slave" in own) == (client.info("role") == "slave") == (member in (low[1], high[1]))
        )

    primary, replica = map(talk, low)
    assert b"slave " + primary("cluster", "myid") in replica("cluster", "nodes")
    assert replica.info("master_port") == str(low[0].resp_port)
    assert primary.info("connected_slaves") == "1"
    assert primary("set", LOW, 2) == replica("readonly") == "OK"
    wait_until(lambda: replica("get", LOW) == b"2", "it serves reads")
    assert replica("get", HIGH) == moved(12182, high[0])
    assert replica("del", LOW) == moved(5061, low[0])
    assert replica("hello", 3)[b"role"] == b"replica"
    nodes = replica("cluster", "shards")[1][b"nodes"]
    assert [(node[b"role"], node[b"port"]) for node in nodes] == [
        (b"master", high[0].resp_port),
        (b"replica", high[1].resp_port),
    ]
    assert b"cluster_known_nodes:5\r\ncluster_size:2" in talk(spare)("cluster", "info")
    report = run("redis-cli", "--cluster", "check", f"127.0.0.1:{low[1].resp_port}").stdout
    assert "All nodes agree" in report and "All 16384 slots covered" in report


KEYLESS_READS = (("dbsize",), ("keys", "*"), ("scan", 0), ("randomkey",))


def test_a_healthy_replica_or_spare_says_what_it_is(cluster_of, talk):
    cluster = cluster_of(1, 1, lease_ms=6000)
    (primary, replica), spare = cluster.replica_group(), add_member(cluster)
    for member, role in ((replica, "replica"), (spare, "spare")):
        client = talk(member)
        await_layout(client, (0, 16383, [primary, replica]))
        wait_until(lambda one=client: one.info("ready") == "1", "it is ready")
        for words in KEYLESS_READS:
            assert client(*words).text.startswith(f"ERR this server is a {role}")
        for reply in (client("flushall"), client("flushdb"), client.transaction(("flushall",))):
            assert reply.text.startswith(f"READONLY this server is a {role}")
        assert client("ping") == "PONG"
        assert client.info("cluster_role") == role
        assert b"cluster_state:ok" in client("cluster", "info")
    client = talk(replica)
    assert client("dbsize").text.endswith(f"127.0.0.1:{primary.resp_port}")
    assert client.info("master_link_status") == "up"
    primary.kill()
    wait_until(lambda: client.info("master_link_status") == "down", "it has lost its primary")
    assert client("ping") == "PONG" and "replica" in client.info("not_ready_reason")


def test_every_member_names_etcd_when_it_is_down_and_is_needed(cluster_of, talk):
    cluster = cluster_of(1, 1)
    replica = cluster.replica_group()[1]
    add_member(cluster)
    cluster.await_registered()
    cluster.etcd.members[0].kill()
    replica.kill()
    replica.start()
    add_member(cluster)
    for member in cluster.members:
        client = talk(member)
        wait_until(lambda one=client: is_down(one("ping")), "it has noticed")
        for words in (*KEYLESS_READS, ("flushall",), ("ping",)):
            reply = client(*words)
            assert is_down(reply) and "etcd" in reply.text, words
        state = dict(line.split(":", 1) for line in client("cluster", "info").decode().splitlines())
        assert state["cluster_state"] == "fail" and "etcd" in state["cluster_state_reason"]
        assert client.info("ready") == "0" and "etcd" in client.info("not_ready_reason")
    assert "etcd" in client("get", LOW).text


def test_a_server_with_no_redis_port_is_never_named(make_cluster, talk):
    cluster = make_cluster(0, create=False)
    first = add_member(cluster)
    for _ in range(3):
        cluster.add_member()
    cluster.create(1)
    client = talk(first)
    assert layout(client) == [(0, 8191, [first.resp_port])]
    reply = client("get", HIGH)
    assert is_down(reply) and "--resp-port" in reply.text


def force_successor(cluster, old, new):
    """Only a successor that is forced waits for a lease after it has been named."""
    new.stop()
    cluster.await_entry(new, in_sync=False)
    old.stop()
    new.start()
    cluster.await_entry(new, alive=True)
    cluster.ctl("failover", new.address, "--force", "--no-wait")


def test_a_successor_holds_commands_until_it_serves(cluster_of, talk):
    cluster = cluster_of(1, 1, lease_ms=3000, min_copies=1)
    old, new = cluster.replica_group()
    assert talk(old).transaction(("set", LOW, 1), ("set", "{bar}2", 2)) == ["OK", "OK"]
    commands = [("get", LOW), ("set", "a", "b"), ("set", "long", "x" * 200_000), ("del", "{bar}2")]
    force_successor(cluster, old, new)
    clients = [talk(new) for _ in commands]
    await_layout(clients[0], (0, 16383, [new, old]))
    for client, words in zip(clients, commands, strict=True):
        client.send(encode(*words))
    assert [client.read() for client in clients] == [b"1", "OK", "OK", 1]
    assert clients[0].pipeline([("get", "a"), ("strlen", "long")]) == [b"b", 200_000]


def test_a_command_that_cannot_wait_so_long_is_to_be_tried_again(cluster_of, talk):
    cluster = cluster_of(1, 1, lease_ms=6000, stall_timeout_ms=500, min_copies=1)
    old, new = cluster.replica_group()
    force_successor(cluster, old, new)
    client = talk(new)
    await_layout(client, (0, 16383, [new, old]))
    assert client("incr", LOW).text.startswith("TRYAGAIN ")
    cluster.settle()
    assert client("incr", LOW) == 1


@pytest.mark.parametrize("change", ["failover", "move"])
def test_a_planned_change_is_one_redirect_and_no_error(cluster_of, talk, change):
    cluster = cluster_of(1, 1) if change == "failover" else cluster_of(2)
    clients = [talk(member) for member in cluster.members]
    assert all(layout(client) for client in clients)
    count = 0
    with ThreadPoolExecutor() as pool:
        for old, new in [(0, 1), (1, 0)] * 2:
            heir = cluster.members[new]
            move = ("rebalance", "--slots", 5061, "--to", new + 1)
            order = pool.submit(
                cluster.ctl, *(move if change == "move" else (change, heir.address))
            )
            ended = False
            while not isinstance(reply := clients[old]("incr", LOW), Error):
                count += 1
                assert reply == count
                assert not ended, order.result()
                ended = order.done()
            assert reply == moved(5061, heir)
            count += 1
            assert clients[new]("incr", LOW) == count
            order.result()


def test_a_held_command_is_answered_when_its_server_stops(cluster_of, talk):
    cluster = cluster_of(1, 1, lease_ms=60_000, stall_timeout_ms=600_000)
    old, new = cluster.replica_group()
    force_successor(cluster, old, new)
    client = talk(new)
    await_layout(client, (0, 16383, [new, old]))
    client.send(encode("ping") + encode("incr", LOW))
    assert client.read() == "PONG"
    new.stop()
    assert client.read().text.startswith(("TRYAGAIN ", "CLUSTERDOWN "))


def test_without_a_lease_nothing_is_read_or_written(cluster_of, talk):
    cluster = cluster_of(1, 1)
    primary, replica = cluster.replica_group()
    client = talk(primary)
    assert client("set", LOW, 1) == "OK"
    cluster.etcd.members[0].freeze()
    replica.kill()
    wait_until(lambda: b"cluster_state:fail" in client("cluster", "info"), "its lease has ended")
    for command in (
        f"get {LOW},get absent,mget {LOW},exists {LOW},ttl {LOW},set {LOW} 2,incr {LOW},del {LOW},"
        "dbsize,keys *,scan 0,randomkey,flushall"
    ).split(","):
        assert is_down(client(*command.split())), command
    assert is_down(client.transaction(("get", LOW)))
    cluster.etcd.members[0].thaw()
    wait_until(lambda: not is_down(client("get", LOW)), "it serves again")
    assert client("get", LOW) == b"1"


def test_too_few_copies_stop_writes_but_not_reads(cluster_of, talk):
    cluster = cluster_of(1, 1)
    primary, replica = cluster.replica_group()
    client = talk(primary)
    wait_until(lambda: client("set", LOW, 1) == "OK", "it has two copies")
    replica.kill()
    wait_until(lambda: primary.stat("cluster_copies") == 1, "the replica is out of sync")
    for reply in (client("set", LOW, 2), client("incr", LOW)):
        assert is_down(reply) and "--min-copies" in reply.text
    assert client("get", LOW) == b"1"


def test_a_thawed_primary_never_gives_the_old_value(cluster_of, talk):
    cluster = cluster_of(1, 1, min_copies=1)
    old, new = cluster.replica_group()
    stale = talk(old)
    assert layout(stale) and stale("set", LOW, "old") == "OK"
    old.freeze()
    cluster.await_entry(new, role="primary", state="serving")
    assert talk(new)("set", LOW, "new") == "OK"
    stale.send(encode("get", LOW) + encode("mget", LOW) + encode("set", LOW, "stale"))
    old.thaw()
    for reply in (stale.read() for _ in range(3)):
        assert is_down(reply) or reply == moved(5061, new)
    wait_until(lambda: stale("get", LOW) == moved(5061, new), "it names its successor")
    assert talk(new)("get", LOW) == b"new"


def test_a_transaction_does_not_outlive_its_slot(cluster_of, talk):
    cluster = cluster_of(2)
    here, there = cluster.members
    queued, watcher, other = talk(here), talk(here), talk(there)
    assert watcher.pipeline([("set", LOW, 1), ("watch", LOW)]) == ["OK", "OK"]
    assert queued.pipeline([("multi",), ("incr", LOW)]) == ["OK", "QUEUED"]
    cluster.ctl("rebalance", "--slots", 5061, "--to", 2)
    assert queued("exec") == moved(5061, there)
    assert other("incr", LOW) == 2
    assert (queued("dbsize"), other("dbsize")) == (0, 1)
    cluster.ctl("rebalance", "--slots", 5061, "--to", 1)
    assert watcher.transaction(("set", LOW, 0)) == Null("*")
    assert watcher("watch", LOW) == "OK"
    assert watcher.transaction(("incr", LOW)) == [3]


def test_redis_cli_follows_a_failover_and_a_move(cluster_of):
    cluster = cluster_of(2, 1, min_copies=1)
    (dead, heir), (_, entry) = cluster.replica_group(0), cluster.replica_group(1)

    def cli(*words):
        return run("redis-cli", "-c", "-p", entry.resp_port, *words).stdout

    assert cli("set", LOW, 1) == "OK\n"
    dead.kill()
    cluster.await_entry(heir, role="primary")
    epoch = cluster.status()["epoch"]
    wait_until(lambda: min(m.stat("cluster_epoch") for m in (entry, heir)) >= epoch, "they know")
    assert cli("incr", LOW) == "2\n"
    cluster.ctl("rebalance", "--slots", "5000-5999", "--to", 2)
    assert cli("incr", LOW) == "3\n"


@pytest.mark.parametrize("library", ["redis-py", "ioredis"])
def test_one_client_of_a_library_follows_every_change(cluster_of, client_command, cleanup, library):
    cluster = cluster_of(2, 1, min_copies=1)
    (_, heir), (dead, survivor) = cluster.replica_group(0), cluster.replica_group(1)
    client = Process([*client_command(library), "follow", heir.resp_port])
    cleanup.callback(client.close)

    def errors():
        """Since the last time. It first checks every write that was acknowledged."""
        client.write_line("check")
        line = client.read_line()
        assert line.startswith("checked"), line + client.finish()
        return line.removeprefix("checked").strip()

    assert not errors()
    cluster.ctl("failover", heir.address)
    assert not errors()
    third = add_member(cluster)
    cluster.await_registered()
    cluster.ctl("add", third.address)
    cluster.ctl("rebalance", "--replicas", 0)
    assert not errors()
    dead.kill()
    cluster.await_entry(survivor, role="primary", state="serving")
    print("while a primary was dead:", errors())
    assert not errors()
    client.finish()


def test_appends_reach_a_replica_a_new_replica_and_another_shard(cluster_of, talk):
    cluster = cluster_of(1, replicas=1)
    primary, replica = cluster.replica_group()
    noise = random.Random(1).randbytes
    value = noise(70_000)
    assert talk(primary)("set", LOW, value) == "OK"

    def append_at(member):
        nonlocal value
        say = talk(member)
        wait_until(lambda: say("strlen", LOW) == len(value), "it serves the key")
        assert say("get", LOW) == value
        pieces = [noise(size) for size in (1, 100, 3000, 70_000, 5)]
        say.pipeline([("append", LOW, piece) for piece in pieces])
        value += b"".join(pieces)

    append_at(primary)
    cluster.ctl("failover", replica.address)
    append_at(replica)
    newcomer, *others = (add_member(cluster) for _ in range(3))
    cluster.await_registered()
    cluster.ctl("add", "--to", 1, newcomer.address)
    cluster.await_entry(newcomer, role="replica", in_sync=True)
    cluster.ctl("failover", newcomer.address)
    append_at(newcomer)
    cluster.ctl("add", *(member.address for member in others))
    cluster.ctl("rebalance", "--slots", 5061, "--to", 2, "--replicas", 1)
    append_at(cluster.primary(1))
