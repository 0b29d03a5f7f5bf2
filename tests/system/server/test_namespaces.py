"""One server's namespaces: separate keys, swaps, drops, and what lasts a restart."""

import json
import os
import signal
import struct
import subprocess
import urllib.request

import pytest

from harness import RkvError, Status, failure, free_port, kvctl, wait_until, wire
from harness.client import LAZY_CONNECT
from harness.namespaces import change, create, listing, within
from harness.process import program

DURABLE = {"durability": "sync", "log_size": "4M"}
MARK = b"\xff\xf8rkvns\xfe"
FRAME_NAMESPACES = 26


@pytest.fixture(params=[{}, DURABLE], ids=["memory", "disk"])
def server(request, serve):
    server = serve(memory="32M", **request.param)
    create(server.url("tcp"), a="8M", b="8M")
    return server


def lines(url, *words):
    done = kvctl(url, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().splitlines()


def test_each_has_its_own_keys_and_counts(server, connect, transport):
    url = server.url(transport)
    clients = {name: connect(within(url, name)) for name in ("default", "a", "b")}
    for name, client in clients.items():
        client.put("key", name)
        client.put("long", name * 100_000)
    clients["a"].put("only in a", "value")
    for name, client in clients.items():
        assert client.get("key") == name.encode()
        assert client.get("long") == name.encode() * 100_000
        assert (client.get("only in a") is None) == (name != "a")
        assert client.stats().one_sided == (0 if transport == "tcp" else 3)
    assert connect(url).get("key") == b"default"
    assert clients["b"].delete("key") and clients["a"].get("key") == b"a"
    for client in clients.values():
        client.ping()

    def counts():
        return {n: (r["keys"], r["hits"], r["misses"]) for n, r in listing(url).items() if n > "a"}

    assert listing(url)["a"]["keys"] == 3 and server.stat("keys") == 6
    wait_until(lambda: counts()["b"] == (1, 2, 1), "the reads are counted")
    assert (listing(url)["a"]["hits"], listing(url)["a"]["misses"]) == (4, 0)
    assert counts()["default"][0::2] == (2, 1)


def test_scans_flushes_and_deletions_keep_to_their_namespace(server, connect):
    url = server.url("local")
    keys = [b"\x00", b"k1", b"k2", b"\xff", b"\xff\xff"]
    clients = {name: connect(within(url, name)) for name in ("default", "a", "b")}
    for name, client in clients.items():
        client.fill(name, 700, 10)
        for key in keys:
            client.put(key, name)

    def held(name):
        return len(lines(within(url, name), "keys"))

    assert [held(name) for name in clients] == [705] * 3
    assert sorted(lines(within(url, "a"), "keys", "--prefix", "k")) == ["k1", "k2"]
    if server.options.get("durability") == "sync":
        for name in clients:
            found = lines(within(url, name), "scan", "--keys-only", "--after", "k1")
            assert found == ["k2", '"\\xff"', '"\\xff\\xff"']
    assert lines(url, "-e", "del-prefix", "\\xff") == ["2"]
    assert lines(within(url, "a"), "del-prefix", "k") == ["2"]
    assert [held(name) for name in clients] == [703, 703, 705]
    clients["default"].flush()
    assert [held(name) for name in clients] == [0, 703, 705]
    clients["a"].flush()
    assert [held(name) for name in clients] == [0, 0, 705]
    assert clients["b"].hits("b", 700, 10) == 700


def test_a_dump_is_of_one_namespace_and_says_so(server, connect, folder):
    url = server.url("local")
    connect(within(url, "a")).fill("k", 50, 10)
    assert b"only the default namespace" in kvctl(url, "dump").stderr
    assert lines(within(url, "a"), "dump", folder / "dump") == ["dumped 50"]
    lines(within(url, "b"), "load", folder / "dump")
    assert connect(within(url, "b")).hits("k", 50, 10) == 50


def test_a_watcher_sees_only_its_namespace(server, connect, cleanup):
    url = server.url("tcp")
    watchers = {}
    for name in ("default", "a"):
        command = [program("kvctl"), "-s", within(url, name), "watch", "--limit", "1"]
        watchers[name] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        cleanup.callback(watchers[name].kill)
    wait_until(lambda: server.stat("watchers") == 2, "both watch")
    for name in ("b", "a", "default"):
        connect(within(url, name)).put(f"key-of-{name}", "value")
    for name, watcher in watchers.items():
        assert watcher.communicate(timeout=60)[0].split()[:2] == ["stored", f"key-of-{name}"]


def test_idle_clients_see_a_swap_as_soon_as_it_returns(server, connect, transport):
    url = server.url(transport)
    a, b = connect(within(url, "a")), connect(within(url, "b"))
    a.put("key", "first")
    b.put("key", "second")
    for expected in [(b"second", b"first"), (b"first", b"second")] * 2:
        assert {a.get("key"), b.get("key")} == {b"first", b"second"}  # so they have tokens
        change(server.url("tcp"), "swap", "a", "b")
        assert (a.get("key"), b.get("key")) == expected
    change(server.url("tcp"), "swap", "a", "b")
    a.put("key", "third")
    assert (a.get("key"), b.get("key")) == (b"third", b"first")


def test_a_frozen_client_delays_no_swap_and_sees_it_afterwards(server, connect, transport):
    client = connect(within(server.url(transport), "a"))
    client.put("key", "old")
    assert client.get("key") == b"old"
    client.freeze()
    try:
        change(server.url("tcp"), "swap", "a", "b")
    finally:
        os.kill(client.pid, signal.SIGCONT)
    assert client.get("key") is None


def test_a_drop_is_at_once_and_the_keys_go_afterwards(server, connect, transport):
    url = server.url(transport)
    client, other = connect(within(url, "a")), connect(within(url, "b"))
    client.fill("k", 2000, 100)
    other.fill("k", 10, 100)
    assert client.hits("k", 5, 100) == 5
    change(server.url("tcp"), "drop", "a")
    for call in (lambda: client.get("k1"), lambda: client.put("k1", "v"), client.flush):
        with pytest.raises(RkvError, match='no namespace "a"') as caught:
            call()
        assert caught.value.status == Status.INVALID
    create(server.url("tcp"), a="8M")
    assert client.hits("k", 2000, 100) == 0
    wait_until(lambda: server.stat("keys") == 10, "its keys are deleted")
    assert other.hits("k", 10, 100) == 10


def test_a_missing_namespace_is_named_and_a_lazy_client_gets_it_once_it_is_made(serve, connect):
    server = serve()
    url = within(server.url("local"), "later")
    with pytest.raises(RkvError, match="kvctl namespace create later --memory"):
        connect(url)
    lazy = connect(url, flags=LAZY_CONNECT)
    assert failure(lazy.get, "key") == Status.INVALID
    create(url, later="1M")
    lazy.put("key", "value")
    assert lazy.get("key") == b"value" and lazy.stats().one_sided == 1


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        ("?namespace=", "cannot name a namespace"),
        ("?namespace=a b", "cannot name a namespace"),
        ("?namespace=" + "x" * 64, "1 to 63"),
        ("?namespace=a/alone", "at the very end"),
        ("?namespace=a&namespace=b", "goes once"),
        ("?ns=a", "only namespace=NAME"),
    ],
)
def test_a_mistyped_address_says_what_is_wrong(ending, complaint):
    done = kvctl(f"tcp://127.0.0.1:{free_port()}{ending}", "get", "key")
    assert done.returncode == 2 and complaint in done.stderr.decode()


def test_bad_changes_are_refused_with_their_cause(server):
    url = server.url("local")
    assert "exists already" in change(url, "create", "a", "--memory", "1M", status=1)
    assert 'no namespace "c"' in change(url, "drop", "c", status=1)
    assert 'no namespace "c"' in change(url, "swap", "a", "c", status=1)
    for words, complaint in [
        (("create", "c", "--memory", "17M"), "more than the 16 MiB"),
        (("resize", "a", "--memory", "25M"), "more than the 24 MiB"),
        (("create", "c", "--memory", "4"), "such as 4G"),
        (("create", "c"), "usage: namespace create NAME --memory SIZE"),
        (("drop", "default"), "always exists"),
        (("swap", "a", "a"), "with itself"),
        (("create", "a\x1b", "--memory", "1M"), "cannot name"),
        (("make", "c"), "unknown action"),
    ]:
        assert complaint in change(url, *words, status=2)
    change(url, "resize", "a", "--memory", "24M")
    quotas = {name: row["memory_bytes"] >> 20 for name, row in listing(url).items()}
    assert quotas == {"default": 0, "a": 24, "b": 8}
    assert lines(url, "namespace", "list")[2].split()[:3] == ["a", "24", "MiB"]


def test_keys_at_the_limits(server, connect, transport):
    url = server.url(transport)
    named, plain = connect(within(url, "a")), connect(url)
    named.put("k" * 4084, "value")
    named.put(MARK, "value")
    assert named.get("k" * 4084) == named.get(MARK) == b"value"
    for call in (lambda: named.put("k" * 4085, "v"), lambda: named.get("k" * 4085)):
        with pytest.raises(RkvError, match="limit is 4084"):
            call()
    stored = MARK + struct.pack("<I", listing(url)["a"]["id"]) + MARK
    for key in (MARK, stored):
        assert failure(plain.get, key) == failure(plain.delete, key) == Status.INVALID
    assert named.get(MARK) == b"value"


def test_there_may_be_239_and_a_dropped_one_makes_room(serve):
    url = serve(memory="256M").url("local")
    script = "".join(f"namespace create n{i} --memory 1M\n" for i in range(240))
    answers = kvctl(url, stdin=script.encode()).stdout.decode().splitlines()
    assert answers[:239] == ["ok"] * 239 and "there may be 239" in answers[239]
    change(url, "drop", "n7")
    make = ("namespace", "create", "another", "--memory", "1M")
    wait_until(lambda: kvctl(url, *make).returncode == 0, "its number is free")
    assert len(listing(url)) == 240


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_they_last_a_restart_and_go_into_a_backup(serve, connect, durability):
    server = serve(memory="16M", durability=durability, log_size="4M")
    url = server.url("local")
    create(url, a="2M", b="4M", gone="1M")
    for name in ("a", "b", "gone"):
        connect(within(url, name)).fill(name, 300, 1000)
    change(url, "swap", "a", "b")
    change(url, "drop", "gone")
    server.kill() if durability == "sync" else server.stop()
    server.start()
    restored = serve(memory="16M", durability="sync", data_dir=lines(url, "backup")[0])
    for one in (server, restored):
        url = one.url("local")
        quotas = {name: row["memory_bytes"] >> 20 for name, row in listing(url).items()}
        assert quotas == {"default": 10, "a": 4, "b": 2}
        assert connect(within(url, "a")).hits("b", 300, 1000) == 300
        assert connect(within(url, "b")).hits("a", 300, 1000) == 300
        wait_until(lambda one=one: one.stat("keys") == 600, "the dropped keys are gone")


def test_a_full_disk_budget_does_not_prevent_a_drop(serve, connect):
    server = serve(memory="16M", disk_budget="4M", **DURABLE)
    url = server.url("local")
    create(url, a="4M")
    client = connect(within(url, "a"))
    for size in (50_000, 10):
        assert failure(client.fill, f"k{size}-", 10_000, size) == Status.FULL
    change(url, "drop", "a")
    wait_until(lambda: failure(connect(url).put, "key", bytes(60_000)) is None, "there is room")


def test_a_cache_starts_with_those_of_its_setting(serve, connect):
    server = serve(memory="16M", namespaces="a=2M, b = 1.5 MiB")
    url = server.url("local")
    client = connect(within(url, "b"))
    client.put("key", "value")
    assert listing(url)["b"]["memory_bytes"] == 1536 << 10
    server.stop()
    server.start()
    assert client.get("key") is None
    for options, complaint in [
        ({"namespaces": "a"}, "as in a=4G"),
        ({"namespaces": "a=1M,a=2M"}, "listed twice"),
        ({"namespaces": "a=1G", "memory": "16M"}, "over --memory"),
        ({"namespaces": "a=1M", **DURABLE}, "is for --durability none"),
    ]:
        assert complaint in serve(start=False, **options).fail_to_start(2)


def test_a_read_only_secret_lists_but_changes_nothing(serve, folder):
    for name in ("full", "reader"):
        (folder / name).write_text(name * 10 + "\n")
        (folder / name).chmod(0o600)
    server = serve(secret_file=folder / "full", read_only_secret_file=folder / "reader")

    def run(secret, *words, ending=""):
        return kvctl(server.url("tcp") + ending, "--secret-file", folder / secret, *words)

    assert run("full", "namespace", "create", "a", "--memory", "1M").returncode == 0
    assert run("full", "put", "key", "value", ending="?namespace=a").returncode == 0
    assert run("reader", "get", "key", ending="?namespace=a").stdout == b"value"
    assert b"read-only" in run("reader", "namespace", "drop", "a").stderr
    rows = run("reader", "namespace", "list", "--json").stdout.splitlines()
    assert [json.loads(row)["name"] for row in rows] == ["default", "a"]


def test_the_metrics_have_each_namespace(serve, connect):
    port = free_port()
    server = serve(memory="16M", metrics_port=port, namespaces="a=2M")
    client = connect(within(server.url("tcp"), "a"))
    client.put("key", "value")
    assert client.get("key") and not client.get("absent") and not client.get("absent")
    text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    for figure in ("keys", 1), ("hits_total", 1), ("misses_total", 2), ("quota_bytes", 2 << 20):
        assert 'rdmakv_namespace_{}{{name="a"}} {}\n'.format(*figure) in text
    assert 'rdmakv_namespace_misses_total{name="default"} 0\n' in text


def entry(id, quota, state, name):
    return struct.pack("<IQBB", id, quota, state, len(name)) + name


@pytest.mark.parametrize(
    "entries",
    [
        b"\x01",
        entry(0, 1 << 20, 1, b"a"),
        entry(255, 1 << 20, 1, b"a"),
        entry(1, 1 << 20, 9, b"a"),
        entry(1, 1 << 63, 1, b"a"),
        entry(1, 1 << 20, 1, b'a"}'),
        entry(1, 1 << 20, 1, b"a" * 64),
        entry(1, 1 << 20, 1, b"abc")[:-1],
        entry(1, 1 << 20, 1, b"a") + entry(2, 1 << 20, 1, b"a"),
        entry(1, 1 << 20, 1, b"a") + entry(257, 1 << 20, 1, b"b"),
        b"".join(entry(i, 1 << 20, 1, b"%063d" % i) for i in range(1, 140)),
    ],
    ids=range(11),
)
def test_a_malformed_catalog_ends_the_connection_and_changes_nothing(serve, entries):
    server = serve()
    with server.raw("tcp") as raw:
        reply = raw.ask(wire.frame(FRAME_NAMESPACES, data=struct.pack("<Q", 1) + entries))
        assert reply.status == Status.PROTOCOL
    assert list(listing(server.url("tcp"))) == ["default"]
