"""TLS between servers, and to every server that a client is sent to."""

from harness import kvctl, wait_until


def test_tls_reaches_every_static_shard_by_its_own_name(serve, authority):
    names = ("IP:127.0.0.1", "IP:127.0.0.1", "DNS:elsewhere.test")
    identities = [authority.issue(f"shard{i}", name) for i, name in enumerate(names)]
    servers = [
        serve(start=False, **identity.options, tls_ca_file=authority.cert)
        for identity in identities
    ]
    for server in servers:
        server.options["shards"] = ",".join(f"{each.host}:{each.port}" for each in servers)
        server.start()
    put = (servers[0].url("tls"), *authority.flags(identities[0]), "put")
    assert b"certificate is not for 127.0.0.1" in kvctl(*put, "foo", "v").stderr
    wait_until(lambda: "certificate is not for 127.0.0.1" in servers[0].log, "shards check too")
    assert servers[2].stat("keys") == 0

    servers[2].stop()
    servers[2].options.update(identities[0].options)
    servers[2].start()
    for key in ("bar", "demo:3", "foo"):
        assert kvctl(*put, key, "v").returncode == 0
    assert [server.stat("keys") for server in servers] == [1, 1, 1]
    url = servers[0].url("tls")
    assert kvctl(url, *put[1:-1], "namespace", "create", "a", "--memory", "1M").returncode == 0
    assert kvctl(url + "?namespace=a", *put[1:], "foo", "other").returncode == 0
    assert kvctl(url, *put[1:-1], "get", "foo").stdout == b"v"
    assert kvctl(url, *put[1:-1], "config", "get", "poll-us").stdout.count(b"poll-us 200") == 3
    assert not any("needs TLS; connect" in server.log for server in servers)


def test_tls_carries_replication_a_failover_and_a_move(make_cluster, authority, attach):
    identity = authority.issue("member", "DNS:kv.test")
    tls = {**identity.options, "tls_ca_file": authority.cert, "tls_server_name": "kv.test"}
    cluster = make_cluster(shards=2, replicas=1, **tls)
    primary, replica = cluster.replica_group()
    prefix = [*authority.prefix(authority.issue("client")), "RDMAKV_TLS_SERVER_NAME=kv.test"]
    client = attach(cluster, "tls", replica, prefix=prefix)
    client.fill("key", 200, 1000)
    client.fill("long", 4, 1_000_000)
    assert replica.stats()["replication_transport"] == "tls"

    primary.kill()
    cluster.await_entry(replica, role="primary", state="serving")
    assert client.hits("key", 200, 1000) == 200
    primary.start()
    cluster.settle()
    cluster.ctl("rebalance", "--slots", "0-4000", "--to", 2)
    assert client.hits("key", 200, 1000) == 200 and client.hits("long", 4, 1_000_000) == 4
    assert "needs TLS; connect" not in cluster.logs(1 << 20)
