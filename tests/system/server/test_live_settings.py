"""kvctl config: settings that change while the server runs."""

import pytest

from harness import RkvError, Status, failure, kvctl, wait_until, wire

MIB = 1 << 20
DURABLE = {"durability": "sync", "log_size": "4M"}


def config(server, *words, flags=()):
    done = kvctl(server.url("local"), *flags, "config", *words)
    return (done.stdout if done.returncode == 0 else b"error: " + done.stderr).decode()


def test_live_settings_change_together_or_not_at_all(serve):
    server = serve(max_connections=50)
    before = config(server, "get")
    assert "max-connections 50\n" in before and "log-level info\n" in before
    for words, cause in [
        (("poll-us", "soon"), "use a whole number from 0 to"),
        (("memory", "1G"), "memory changes only with a restart"),
        (("log-lvel", "debug"), 'the nearest is "log-level"'),
        (("max-connections", "7"), "is given twice"),
        (("disk-budget", "1G"), "--durability none has no disk budget"),
        (("poll-us", ""), "needs a value"),
        (("poll-us", "1" * 100), "text of up to 63 bytes"),
        (("poll-us",), "usage"),
    ]:
        assert cause in config(server, "set", "max-connections", "60", *words)
    assert config(server, "get") == before

    assert config(server, "set", "MAX_CONNECTIONS", "60", "poll-us", "0") == ""
    assert config(server, "get", "poll-us", "max-connections") == "poll-us 0\nmax-connections 60\n"
    assert "has changed max-connections from 50 to 60, until the next start" in server.log
    server.stop()
    assert config(server.start(), "get") == before


def test_live_settings_need_the_secret_that_writes(serve, folder):
    for name in ("write", "read"):
        (folder / name).write_text(f"the secret with which to {name}")
    server = serve(secret_file=folder / "write", read_only_secret_file=folder / "read")
    reader = ("--secret-file", folder / "read")
    assert "read-only" in config(server, "set", "log-level", "debug", flags=reader)
    assert b"read-only" in kvctl(server.url("local"), *reader, "slowlog", "reset").stderr
    assert config(server, "get", "log-level", flags=reader) == "log-level info\n"


def test_live_log_level_takes_effect(serve):
    server = serve(log_level="info")
    assert "debug: " not in server.log
    config(server, "set", "log-level", "debug")
    wait_until(lambda: "debug: closing local process" in server.log, "a client's end is logged")
    config(server, "set", "log-level", "error")
    assert "has changed log-level from debug to error" in server.log
    config(server, "set", "poll-us", "1")
    assert "poll-us" not in server.log


def test_live_limit_on_connections_takes_effect(serve, connect, transport):
    server = serve(max_connections=2)
    with server.raw() as admin:

        def set_limit(limit):
            reply = admin.ask(
                wire.frame(wire.CONTROL, data=b"config-set\0max-connections\0%d\0" % limit)
            )
            assert reply.status == Status.OK

        url = server.url(transport)
        first = connect(url)
        assert failure(connect, url) == Status.BUSY
        set_limit(10)
        connect(url), connect(url)
        set_limit(1)
        assert failure(connect, url) == Status.BUSY
        first.fill("key", 1, 1)


def test_live_stall_timeout_takes_effect(serve):
    server = serve(stall_timeout_ms=86_400_000)
    with server.raw("tcp") as stalled:
        config(server, "set", "stall-timeout-ms", "500")
        stalled.socket.sendall(wire.frame(wire.PUT, key=b"k", data=b"v", size=MIB, flags=wire.MORE))
        assert stalled.receive().status == Status.TIMEOUT


def test_live_disk_budget_refuses_grows_and_evicts(serve, connect):
    server = serve(**DURABLE)
    client = connect(server.url("local"))
    client.fill("old", 100, 100_000)
    assert "needs a disk-budget" in config(server, "set", "when-disk-full", "evict")

    assert config(server, "set", "disk-budget", "8M") == ""
    with pytest.raises(RkvError, match="FULL: .*budget of 8 MiB"):
        client.fill("new", 1, 1000)
    assert client.hits("old", 100, 100_000) == 100
    config(server, "set", "disk-budget", "16M")
    client.fill("new", 10, 100_000)
    assert server.stat("disk_budget_bytes") == 16 * MIB and server.stat("disk_evictions") == 0

    config(server, "set", "disk-budget", "6M", "when-disk-full", "evict")
    wait_until(lambda: server.stat("disk_used_bytes") <= 6 * MIB, "it has evicted")
    client.fill("more", 100, 100_000)
    assert 4 * MIB < server.stat("disk_used_bytes") <= 6 * MIB

    config(server, "set", "disk-budget", "0", "when-disk-full", "refuse")
    client.fill("last", 100, 100_000)
    assert client.hits("last", 100, 100_000) == 100


def test_live_budget_leaves_room_for_the_pinned_keys(serve, connect):
    server = serve(**DURABLE)
    connect(server.url("local")).fill("key", 1, 2 * MIB)
    assert kvctl(server.url("local"), "pin", "key0", "--for", "1h").returncode == 0
    for words in (("disk-budget", "4M", "when-disk-full", "evict"), ("pin-percent", "1")):
        assert "unpin some first" in config(server, "set", *words)
    assert config(server, "set", "pin-percent", "50") == ""
    assert server.stat("pinned_limit_bytes") == 16 * MIB and server.stat("disk_budget_bytes") == 0


def test_live_budget_and_the_slow_log_know_namespaces(serve):
    server = serve(**DURABLE, slowlog_us=0)
    url = server.url("tcp")
    assert kvctl(url, "namespace", "create", "a", "--memory", "8M").returncode == 0
    assert kvctl(url + "?namespace=a", "put", "key", "v").returncode == 0
    assert b"?namespace=a put key\n" in kvctl(url + "?namespace=a", "slowlog").stdout
    config(server, "set", "disk-budget", "16M", "when-disk-full", "evict")
    assert b"16 MiB" in kvctl(url, "namespace", "create", "b", "--memory", "12M").stderr
    config(server, "set", "disk-budget", "1G")
    assert kvctl(url, "namespace", "create", "b", "--memory", "12M").returncode == 0


def test_live_settings_reach_every_member_that_is_up(make_cluster):
    cluster = make_cluster(shards=1, replicas=2, lease_ms=30_000)
    primary, replica, gone = cluster.replica_group()
    done = kvctl(replica.url("tcp"), "config", "set", "slowlog-entries", "7")
    assert sorted(done.stdout.decode().splitlines()) == sorted(
        f"{member.address} changed" for member in cluster.members
    )
    assert kvctl(replica.url("tcp") + "/alone", "config", "set", "poll-us", "9").returncode == 0
    gone.kill()
    done = kvctl(primary.url("tcp"), "config", "get", "slowlog-entries", "poll-us")
    assert done.stdout.decode().splitlines() == [
        f"{primary.address} slowlog-entries 7",
        f"{primary.address} poll-us 200",
        f"{replica.address} slowlog-entries 7",
        f"{replica.address} poll-us 9",
    ]
    assert done.returncode == 2 and f"1 of 3 servers failed: {gone.address}" in done.stderr.decode()


def test_malformed_control_frames_get_an_error(serve):
    with serve().raw() as connection:
        for data in (b"", b"config-get", b"\0", b"x\0" * 100, b"config-set\0poll-us\0",
                     b"slowlog-get\0", b"slowlog-get\0-1\0", b"config-get\0\xff\0"):  # fmt: skip
            reply = connection.ask(wire.frame(wire.CONTROL, data=data))
            assert reply.status in (Status.INVALID, Status.UNSUPPORTED), data
