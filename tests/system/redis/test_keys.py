"""The same data through both ports, long values, listing, and shards."""

import random
import time

import pytest
from talk import Error, Null

from harness import free_port, kvctl, run


def test_both_ports_see_the_same_data(serve_resp, talk, connect, one_sided):
    server = serve_resp()
    redis, native = talk(server), connect(server.url(one_sided))
    long = random.randbytes(300_000)
    native.put("native", "1", ttl_ms=500_000)
    assert redis("incr", "native") == 2
    assert 0 < redis("ttl", "native") <= 500
    redis.pipeline(
        [("set", "long", long), ("mset", "a", "x", "b", "y"), ("rename", "long", "moved")]
    )
    redis("set", "dated", "z", "exat", int(time.time()) + 500)
    server.freeze()
    found = [native.get(key) for key in ("native", "a", "b", "moved", "long", "dated")]
    assert found == [b"2", b"x", b"y", long, None, b"z"]


def test_a_key_with_the_farthest_expiry_survives_a_dump_and_a_load(serve_resp, talk, folder):
    source, target = serve_resp(), serve_resp()
    assert talk(source)("set", "k", "v", "pxat", 2**63 - 1) == "OK"
    for server, command in [(source, "dump"), (target, "load")]:
        done = kvctl(server.url("tcp"), command, folder / "dump")
        assert done.returncode == 0, done.stderr
    assert 2**52 < talk(target)("pttl", "k") <= 2**53
    for transport in ("local", "tcp"):
        assert int(kvctl(source.url(transport), "ttl", "k").stdout) == 2**53


def test_a_long_value_streams_with_no_copy_on_the_heap(serve_resp, talk):
    server = serve_resp(memory="128M")
    client, value = talk(server), random.randbytes(1 << 20) * 80 + b"end"
    before = server.memory_kib("RssAnon")
    assert client("set", "k", value, "ex", 1000) == "OK"
    client.send(b"get k\r\n")
    client.file.peek(1)
    assert server.is_sanitized() or server.memory_kib("RssAnon") - before < 16 << 10
    assert client.read() == value
    assert client("getrange", "k", -3, -1) == b"end"


def test_a_value_that_cannot_fit_is_refused_and_the_connection_kept(serve_resp, talk):
    client = talk(serve_resp(memory="4M"))
    refusal, got = client.pipeline([("set", "k", bytes(5 << 20)), ("get", "k")])
    assert "--memory" in refusal.text
    assert got == Null("$")


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_long_keys_are_written_renamed_and_listed(serve_resp, talk, durability):
    client = talk(serve_resp(durability=durability))
    keys, long = [b"k" * size for size in (501, 1024, 4096)], random.randbytes(300_000)
    for key in keys:
        other = key[:-1] + b"!"
        commands = [("set", other, long), ("rename", other, key), ("get", key), ("get", other)]
        assert client.pipeline(commands) == ["OK", "OK", long, Null("$")]
    assert sorted(client("keys", "k*")) == keys
    assert client("del", *keys) == len(keys)


@pytest.mark.parametrize("key", [b"", b"k" * 4097])
def test_a_key_of_an_impossible_length_is_absent_and_cannot_be_made(serve_resp, talk, key):
    client = talk(serve_resp())
    client("set", "good", 1)
    writes = [("set", key, 1), ("set", key, bytes(200_000)), ("incr", key), ("append", key, 1)]
    writes += [("mset", "other", 1, key, 1), ("rename", "good", key)]
    refusal = Error(f"ERR a key must have 1 to 4096 bytes, and this one has {len(key)}")
    assert client.pipeline(writes) == [refusal] * len(writes)
    reads = [("get", key), ("mget", key, "good"), ("del", key), ("ttl", key), ("watch", key)]
    assert client.pipeline(reads) == [Null("$"), [Null("$"), b"1"], 0, -2, "OK"]
    assert client("keys", "*") == [b"good"]


@pytest.mark.parametrize("durability", ["none", "async"])
def test_listing_covers_every_key(serve_resp, talk, durability):
    options = {} if durability == "none" else {"memory": "4M", "log_size": "8M"}
    server = serve_resp(durability=durability, **options)
    client, keys = talk(server), {b"key:%d" % i for i in range(6000)}
    assert client("randomkey") == Null("$")
    client.pipeline([("set", key, bytes(1000)) for key in keys])
    assert durability == "none" or server.stat("keys") < len(keys) / 2
    assert client("dbsize") == len(keys)
    assert sorted(client("keys", "*")) == sorted(keys)
    assert len(client("keys", "key:1?")) == 10
    drawn = set(client.pipeline([("randomkey",)] * 60))
    assert drawn <= keys
    assert len(drawn) > 30
    assert len({key[4] for key in drawn}) > 3

    cursor, seen = b"0", []
    for _ in keys:
        cursor, page = talk(server)("scan", cursor, "match", "key:*", "count", 500)
        assert int(cursor) < 2**53
        seen += page
        if cursor == b"0":
            break
    assert sorted(seen) == sorted(keys)
    assert client("scan", 0, "type", "hash")[1] == []
    assert client("exists", *keys) == len(keys)
    assert client.transaction(("dbsize",)).text.startswith("EXECABORT")


def test_shards_send_clients_to_the_owner(serve_resp, talk, run_client):
    ports = [(free_port(), free_port()) for _ in range(2)]
    shards = ",".join(f"127.0.0.1:{port} resp {resp}" for port, resp in ports)
    servers = [serve_resp(port=port, resp_port=resp, shards=shards) for port, resp in ports]
    first, second = (talk(server) for server in servers)
    assert first("cluster", "keyslot", "foo") == 12182
    assert first("set", "foo", bytes(100_000)) == Error(f"MOVED 12182 127.0.0.1:{ports[1][1]}")
    assert second("mget", "foo", "bar").text.startswith("CROSSSLOT")
    assert second.transaction(("set", "foo", 1), ("set", "a", 1)).text.startswith("CROSSSLOT")
    assert second("mset", "{foo}a", 1, "{foo}b", 2) == "OK"
    slots = first("cluster", "slots")
    assert [(low, high, node[1]) for low, high, node in slots] == [
        (0, 8191, ports[0][1]),
        (8192, 16383, ports[1][1]),
    ]
    assert second("cluster", "myid") == slots[1][2][2]
    assert [shard[1] for shard in first("cluster", "shards")] == [[0, 8191], [8192, 16383]]
    assert b"myself,master - 0 0 1 connected 0-8191\n" in first("cluster", "nodes")
    assert run("redis-cli", "-c", "-p", ports[0][1], "set", "foo", "moved").stdout == "OK\n"
    assert second("get", "foo") == b"moved"
    run_client("redis-py", "cluster", ports[0][1])
    run_client("ioredis", "cluster", ports[0][1])
