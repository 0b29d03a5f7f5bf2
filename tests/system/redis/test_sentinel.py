"""A cluster of one shard, as a plain Redis with replicas and sentinels."""

import http.client

import pytest
from talk import Error, Null, encode

from harness import PATIENCE_S, Process, free_port, wait_until
from harness.takeover import take_over


def add_member(cluster):
    ports = {"resp_port": free_port(), "metrics_port": free_port()}
    member = cluster.add_member(**ports)
    member.resp_port = ports["resp_port"]
    return member


@pytest.fixture
def shard_of(make_cluster):
    def shard_of(servers, **options):
        cluster = make_cluster(0, create=False, **options)
        for _ in range(servers):
            add_member(cluster)
        return cluster.create(servers - 1, 1500)

    return shard_of


def probe(server, path):
    connection = http.client.HTTPConnection(
        "127.0.0.1", server.options["metrics_port"], timeout=PATIENCE_S
    )
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    finally:
        connection.close()


def await_roles(primary, *replicas):
    wait_until(lambda: probe(primary, "/primary") == 200, "the primary says so")
    for replica in replicas:
        wait_until(lambda one=replica: probe(one, "/replica") == 200, "a replica says so")


def address(member):
    return [b"127.0.0.1", b"%d" % member.resp_port]


def test_the_primary_takes_any_keys_and_a_replica_no_writes(shard_of, talk):
    cluster = shard_of(2)
    primary, replica = cluster.replica_group()
    await_roles(primary, replica)
    writer, reader = talk(primary), talk(replica)
    assert writer("mset", "foo", 1, "bar", 2) == writer("watch", "foo", "bar") == "OK"
    assert writer.transaction(("incr", "foo"), ("rename", "bar", "baz")) == [2, "OK"]
    assert writer("hello", 2)[9] == b"standalone" and writer.info("redis_mode") == "standalone"
    for words in (("set", "foo", 3), ("set", "foo", bytes(100_000)), ("del", "foo", "baz")):
        assert reader(*words).text.startswith("READONLY ")
    for words in (("flushall",), ("flushdb",), ("swapdb", 1, 2), ("move", "foo", 1)):
        assert reader(*words).text.startswith("READONLY ")
    assert reader.transaction(("set", "foo", 3)).text.startswith("EXECABORT ")
    assert reader("cluster", "slots")[0][2][1] == primary.resp_port
    assert reader("set", "foo", 3) == Error(f"MOVED 12182 127.0.0.1:{primary.resp_port}")


def test_a_replica_answers_reads_while_it_is_in_sync(shard_of, talk):
    cluster = shard_of(2, min_copies=1)
    primary, replica = cluster.replica_group()
    writer, long = talk(primary), bytes(range(256)) * 1000
    writes = [("set", "long", long), ("setex", "foo", 1000, 1), ("hset", "bar", "f", "v")]
    assert writer.pipeline([("select", 2), *writes]) == ["OK", "OK", "OK", 1]
    reads = [("get", "foo"), ("mget", "foo", "x", "long"), ("hgetall", "bar"), ("get", "long")]
    reads += [("type", "bar"), ("expiretime", "foo"), ("get", "bar"), ("exists", "foo", "bar")]
    for _ in ("from memory", "after a restart"):
        await_roles(primary, replica)
        reader = talk(replica)
        wait_until(lambda one=reader: one("get", "foo") == Null("$"), "it serves reads")
        assert reader("select", 2) == "OK"
        assert reader.transaction(*reads) == reader.pipeline(reads) == writer.pipeline(reads)
        assert writer("incr", "foo") == int(reader("get", "foo"))
        assert reader("cluster", "slots") and reader("get", "foo").text.startswith("MOVED ")
        assert reader("readonly") == "OK" and reader("get", "long") == long
        assert reader("readwrite") == "OK" and reader("get", "foo").text.startswith("MOVED ")
        replica.stop()
        replica.start()
    await_roles(primary, replica)
    reader = talk(replica)
    cluster.etcd.members[0].freeze()
    wait_until(lambda: isinstance(reader("exists", "foo"), Error), "its lease has ended")
    cluster.etcd.members[0].thaw()


def test_every_member_tells_who_is_what(shard_of, talk):
    cluster = shard_of(2, cluster_name="cache")
    (primary, replica), spare = cluster.replica_group(), add_member(cluster)
    await_roles(primary, replica)
    wait_until(lambda: probe(spare, "/readyz") == 200, "the spare is ready")
    for path, member in (("/primary", primary), ("/replica", replica)):
        assert [probe(m, path) for m in cluster.members] == [
            200 if m is member else 503 for m in cluster.members
        ]
    first, second = talk(primary), talk(replica)
    before = first("role")[1]
    assert first.pipeline([("set", "k", 1), ("wait", 1, 0), ("wait", 2, 30)]) == ["OK", 1, 1]
    role, offset, replicas = first("role")
    assert (role, replicas) == (b"master", [[*address(replica), b"%d" % offset]])
    assert second("role") == [b"slave", b"127.0.0.1", primary.resp_port, b"connected", offset]
    assert offset > before and second.info("slave_repl_offset") == first.info("master_repl_offset")
    assert first.info("slave0").startswith(f"ip=127.0.0.1,port={replica.resp_port},state=online,")
    assert "replica" in second("wait", 0, 0).text
    assert talk(spare)("role")[::3] == [b"slave", b"connect"]

    for member in cluster.members:
        sentinel = talk(member)
        sentinel("hello", 3)
        assert sentinel("sentinel", "get-master-addr-by-name", "cache") == address(primary)
        assert sentinel("sentinel", "get-master-addr-by-name", "other") == Null("_")
        assert sentinel("sentinel", "master", "x") == Error("ERR No such master with that name")
        (entry,) = sentinel("sentinel", "masters")
        assert (entry[b"name"], entry[b"flags"]) == (b"cache", b"master")
        (entry,) = sentinel("sentinel", "replicas", "cache")
        assert [entry[b"ip"], entry[b"port"], entry[b"flags"]] == [*address(replica), b"slave"]
        others = {int(entry[b"port"]) for entry in sentinel("sentinel", "sentinels", "cache")}
        assert others == {primary.resp_port, replica.resp_port} - {member.resp_port}

    replica.kill()
    wait_until(lambda: first("wait", 0, 0) == 0, "the replica is out of sync")
    assert first("sentinel", "slaves", "cache")[0][9].startswith(b"s_down")
    first.send(encode("wait", 1, 0))
    replica.start()
    assert first.read() == 1


def test_a_lone_server_is_a_primary_and_no_sentinel(serve_resp, talk):
    server = serve_resp(metrics_port=free_port())
    assert (probe(server, "/primary"), probe(server, "/replica")) == (200, 503)
    assert "in no cluster" in talk(server)("sentinel", "masters").text


def test_a_failover_ends_old_connections_and_keeps_the_databases(shard_of, talk):
    cluster = shard_of(2)
    old, new = cluster.replica_group()
    writer, idle = talk(old), talk(old)
    assert idle("ping") == "PONG"
    steps = [("select", 1), ("set", "k", "one"), ("select", 3), ("set", "k", "three")]
    assert writer.pipeline(steps) == ["OK"] * 4
    cluster.ctl("failover", new.address)
    await_roles(new, old)
    for client in (writer, idle):
        client.send(encode("ping") + encode("set", "k", "lost") + encode("ping"))
        assert client.rest() == b"+PONG\r\n"
    assert talk(old)("set", "k", "lost").text.startswith("READONLY ")
    cluster.settle()
    steps = [("flushdb",), ("swapdb", 1, 2), ("select", 3), ("get", "k")]
    assert talk(new).pipeline(steps) == ["OK", "OK", "OK", b"three"]
    cluster.ctl("failover", old.address)
    await_roles(old)
    assert talk(old).pipeline([("select", 2), ("get", "k")]) == ["OK", b"one"]


def test_so_does_a_primarys_take_over(shard_of, talk):
    old, new = shard_of(2).replica_group()
    plain, clustered = talk(old), talk(old)
    assert plain("ping") == "PONG" and clustered("cluster", "slots")
    take_over(old)
    await_roles(new, old)
    assert clustered("set", "foo", 1) == Error(f"MOVED 12182 127.0.0.1:{new.resp_port}")
    plain.send(encode("set", "foo", 1))
    assert plain.rest() == b""


def test_a_library_that_keeps_writing_to_a_replica_is_sent_away(shard_of, talk):
    primary, replica = shard_of(2).replica_group()
    await_roles(primary, replica)
    library, person = talk(replica), talk(replica)
    assert library("client", "setinfo", "lib-name", "some-library") == "OK"
    assert person("set", "k", 1).text.startswith("READONLY ")

    def is_sent_away():
        try:
            assert library("set", "k", 1).text.startswith("READONLY ")
        except ConnectionError:
            return True
        return False

    assert not is_sent_away()
    wait_until(is_sent_away, "its connection has ended")
    assert person("set", "k", 1).text.startswith("READONLY ")


def test_libraries_follow_a_handover_and_a_death(shard_of, client_command, cleanup):
    cluster = shard_of(3)
    first, second, _ = cluster.replica_group()
    ports = ",".join(str(member.resp_port) for member in cluster.members)
    clients = {}
    for library in ("redis-py", "ioredis"):
        for kind, where in (("sentinel", ports), ("follow", first.resp_port)):
            clients[library, kind] = Process([*client_command(library), kind, where])
            cleanup.callback(clients[library, kind].close)

    def errors():
        """Since the last time. Each client first checks every write that was acknowledged."""
        found = {}
        for name, client in clients.items():
            client.write_line("check")
            line = client.read_line()
            assert line.startswith("checked"), f"{name}: {line}{client.finish()}"
            if line.strip() != "checked":
                found[name] = line
        return found

    assert not errors()
    cluster.ctl("failover", second.address)
    # At its defaults, this one alone does not send a command again when its connection ends.
    seen = errors()
    assert "ConnectionError" in seen.pop(("redis-py", "sentinel"), "ConnectionError") and not seen
    assert not errors()
    cluster.settle()
    second.kill()
    cluster.await_status(
        lambda status: any(
            server["address"] != second.address and server.get("state") == "serving"
            for server in status["shards"][0]["members"]
        ),
        "a replica serves",
    )
    print("while the primary was dead:", errors())
    assert not errors()
    for client in clients.values():
        client.finish()
