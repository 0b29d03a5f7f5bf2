"""The slow log, the counts of commands and CONFIG SET, from the Redis port and from kvctl."""

import re
import time

from talk import Error, encode

from harness import free_port, kvctl, wait_until, wire

MIB = 1 << 20


def commands_of(talk, count=-1):
    """Oldest first."""
    return [entry[3] for entry in reversed(talk("slowlog", "get", count))]


def command_stats(talk):
    lines = re.findall(r"cmdstat_(\w+):(\S+)", talk("info", "commandstats").decode())
    return {name: dict(pair.split("=") for pair in rest.split(",")) for name, rest in lines}


def test_slowlog_has_the_form_and_the_limits_of_redis(serve_resp, talk):
    client = talk(serve_resp(slowlog_us=86_400_000_000))
    assert client("config", "get", "slowlog-log*") == [b"slowlog-log-slower-than", b"-1"]
    client("client", "setname", "web-1")
    assert client("slowlog", "len") == 0
    assert client("config", "set", "slowlog-log-slower-than", 0, "slowlog-max-len", 3) == "OK"
    client("set", "k", "v" * 200)
    client("exists", *range(40))
    client("get", b"\0\xff\n")
    newest, *_ = entries = client("slowlog", "get")
    assert [entry[0] for entry in entries] == [newest[0], newest[0] - 1, newest[0] - 2]
    assert abs(newest[1] - time.time()) < 600
    assert newest[4:] == [b"%b:%d" % (b"127.0.0.1", client.socket.getsockname()[1]), b"web-1"]
    assert [entry[3] for entry in entries] == [
        [b"get", b"\0\xff\n"],
        [b"exists", *(b"%d" % i for i in range(30)), b"... (10 more arguments)"],
        [b"set", b"k", b"v" * 128 + b"... (72 more bytes)"],
    ]
    assert len(client("slowlog", "get", 1)) == 1
    assert isinstance(client("slowlog", "get", -2), Error)
    client("config", "set", "slowlog-log-slower-than", -1)
    assert client("slowlog", "len") == 3
    assert client("slowlog", "reset") == "OK" and client("slowlog", "get") == []


def test_slowlog_keeps_no_secret_and_nothing_of_a_stranger(serve_resp, talk, folder):
    for name in ("write", "read"):
        (folder / name).write_text(f"hunter2-may-{name}-here")
    secrets = {"secret_file": folder / "write", "read_only_secret_file": folder / "read"}
    server = serve_resp(**secrets, slowlog_us=0)
    talk(server)("get", "stranger")
    client, reader = talk(server), talk(server)
    client("auth", "hunter2-may-write-here")
    client("hello", 2, "auth", "default", "hunter2-may-write-here")
    client("config", "set", "requirepass", "hunter2")
    reader("auth", "hunter2-may-read-here")
    assert commands_of(reader) == [
        [name, b"(redacted)"] for name in (b"auth", b"hello", b"config", b"auth")
    ]
    for words in (("slowlog", "reset"), ("config", "set", "maxclients", 1)):
        assert reader(*words).text.startswith("NOPERM")


def test_slowlog_names_requests_that_waited_on_both_ports(serve_resp, talk):
    server = serve_resp(durability="sync", slowlog_us=0)
    client = talk(server)
    client("set", "long", bytes(MIB))
    client("mset", "a", 1, "b", 2)
    client.transaction(("incr", "a"))
    assert kvctl(server.url("tcp"), "-e", "put", "\\x1b[2J key", "v").returncode == 0
    shown = commands_of(client)
    assert shown[:2] == [[b"set", b"long"], [b"mset", b"a", b"1", b"b", b"2"]]
    assert [b"exec"] in shown and [b"put", b"\x1b[2J key"] in shown

    lines = kvctl(server.url("local"), "slowlog", "--limit", 100).stdout.decode().splitlines()
    form = r'\d+ \d{4}-\d\d-\d\dT[\d:]{8}Z \d+\.\d{3}ms tcp://127.0.0.1:\d+ put "\\x1b\[2J key"'
    assert sum(bool(re.fullmatch(form, line)) for line in lines) == 1
    assert len(kvctl(server.url("local"), "slowlog", "--limit", 2).stdout.splitlines()) == 2
    assert kvctl(server.url("local"), "slowlog", "reset").returncode == 0
    assert [b"exec"] not in commands_of(client)


def test_slowlog_finds_a_wait_among_requests_too_many_to_time(make_cluster, talk):
    """The replica is frozen, so that each write waits for as long as the test likes."""
    cluster = make_cluster(create=False, replicas=0, lease_ms=None, resp_port=free_port())
    cluster.add_member(resp_port=free_port())
    primary, replica = cluster.create(1, 30_000).replica_group()
    primary.resp_port = primary.options["resp_port"]
    client, admin = talk(primary), talk(primary)
    admin("config", "set", "slowlog-us", 300_000, "slowlog-entries", 10_000)
    refused, keys = 3000, [b"late%d" % i for i in range(50)]
    replica.freeze()
    with primary.raw("tcp") as native:
        # Requests that fail at once use up the worker's readings of the clock.
        client.send(encode("set") * refused + b"".join(encode("set", key, 1) for key in keys))
        puts = [wire.frame(wire.PUT, key=key, data=b"v", size=1) for key in [b""] * refused + keys]
        native.socket.sendall(b"".join(puts))
        assert all(isinstance(client.read(), Error) for _ in range(refused))
        assert all(native.receive().status for _ in range(refused))
        wait_until(lambda: primary.stat("log_changes") >= 100, "the writes wait")
        time.sleep(0.4)
        replica.thaw()
        assert all(client.read() == "OK" and native.receive().status == 0 for _ in keys)
    shown = commands_of(admin)
    assert all([name, key] in shown for name in (b"set", b"put") for key in keys)


def test_commandstats_count_calls_rejections_and_failures(serve_resp, talk):
    for durability in ("none", "sync"):
        server = serve_resp(durability=durability)
        client = talk(server)
        client.pipeline(
            [("set", "k", "text"), ("incr", "k"), ("incr", "n"), ("incr",), ("nonsense",)]
            + [("incrbyfloat", "k", 1), ("incrbyfloat", "n", 1), ("set", "k", "v", "ex", 0)]
            + [("get", "k")] * 5000
        )
        counts = {
            name: (int(row["calls"]), int(row["rejected_calls"]), int(row["failed_calls"]))
            for name, row in command_stats(client).items()
        }
        assert counts == {
            "set": (2, 0, 1),
            "incr": (2, 1, 1),
            "incrbyfloat": (2, 0, 1),
            "get": (5000, 0, 0),
            "info": (1, 0, 0),
        }
        assert float(command_stats(client)["set"]["usec_per_call"]) > 0
        assert b"cmdstat" not in client("info") and b"cmdstat" in client("info", "all")

        kvctl(server.url("tcp"), "incr", "k")
        kvctl(server.url("tcp"), "get", "absent")
        listed = kvctl(server.url("tcp"), "commands").stdout.decode()
        for line in (
            "native.increment calls 1 errors 1",
            "native.get calls 1 errors 0",
            "resp.incr calls 3 errors 2",
        ):
            assert re.search(rf"^{line} mean_us [\d.]+ p99_us \d+$", listed, re.MULTILINE), listed
        assert server.stat("request_errors") == 5


def test_config_set_takes_both_names_and_says_what_is_wrong(serve_resp, talk):
    server = serve_resp(durability="sync")
    client = talk(server)
    assert (
        client("config", "set", "maxclients", 77, "loglevel", "verbose", "disk-budget", "1gb")
        == "OK"
    )
    client("hello", 3)
    assert client("config", "get", "maxc*", "max-connections", "loglevel", "disk-budget") == {
        b"maxclients": b"77",
        b"max-connections": b"77",
        b"loglevel": b"notice",
        b"disk-budget": b"1073741824",
    }
    assert client.info("maxclients") == "77"
    assert re.search(r"redis://127.0.0.1:\d+ has changed disk-budget from 0 to 1G", server.log)
    for words, cause in [
        (("maxmemory", "1gb"), 'use "memory"'),
        (("port", 1), "only with a restart"),
        (("maxclients", 0), "from 1 to"),
        (("maxclients", b"5\0"), "text of up to"),
        (("maxclients", 5, "loglevel"), "syntax error"),
    ]:
        assert cause in client("config", "set", *words).text
    assert client.info("maxclients") == "77"
