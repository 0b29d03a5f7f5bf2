"""What each call does. The RDMA runs share few servers and avoid NumPy, since the lab is slow."""

import asyncio
import copy
import ctypes
import inspect
import logging
import random
from datetime import timedelta

import pytest
import rdmakv

from harness import PATIENCE_S, Status, free_port, wait_until

MIB = 1 << 20


def check_single_keys(client):
    assert client.get("clé") is None
    assert client.put("clé", b"\0value")
    assert client.get("clé".encode()) == b"\0value"
    assert "clé" in client
    assert client.put(b"\xff\0", b"")
    assert client.get(b"\xff\0") == b""
    item = client.get_item("clé", offset=1, length=3)
    assert (item.value, item.size) == (b"val", 6)
    assert client.get_item("clé", offset=4).value == b"ue"
    assert [client.delete("clé"), client.delete("clé")] == [True, False]
    assert client.get_item("clé") is client.info("clé") is None


def check_conditions(client):
    assert client.put("c", b"0", if_present=True) is None
    first = client.put("c", b"1", if_absent=True)
    assert client.put("c", b"2", if_absent=True) is None
    assert client.get_item("c", if_changed=first) == rdmakv.Item(None, 1, first, None)
    second = client.put("c", b"3", if_version=first)
    assert client.put("c", b"4", if_version=first) is None
    assert client.get_item("c", if_changed=first) == rdmakv.Item(b"3", 1, second, None)
    assert not client.delete("c", if_version=first)
    assert client.delete("c", if_version=second)


def check_ttls_and_counters(client):
    client.put("t", b"1", ttl=timedelta(hours=1))
    client.put("t", b"2", keep_ttl=True)
    assert 3000 < client.info("t").ttl < 3700
    assert client.expire("t", None)
    assert client.info("t").ttl is None
    assert not client.expire("absent", 1)
    assert client.expire("t", 1e-9)
    wait_until(lambda: client.get("t") is None, "the key expires")
    assert [client.increment("n"), client.increment("n", -(2**40))] == [1, 1 - 2**40]


def check_batches(client):
    versions = client.put_many({"a": b"1", "b": [b"2", b"2"]})
    assert versions == [client.info("a").version, client.info("b").version]
    versions = client.put_many([("b", b"x"), ("d", b"4")], if_absent=True)
    assert versions == [None, client.info("d").version]
    assert client.put_many_from(["d"], b"4") == [client.info("d").version]
    assert client.get_many(iter(["a", "b", "x", b"d"])) == [b"1", b"22", None, b"4"]
    assert client.count_leading(["a", "b", "x", "d"]) == 2
    rows = bytearray(3)
    assert client.get_many_into(["d", "x", "a"], rows) == [1, None, 1]
    assert rows[::2] == b"41"
    assert client.delete_many(["a", "x"]) == [True, False]
    assert client.exists_many(["a", "b"]) == [False, True]
    assert client.get_many([]) == client.put_many({}) == []
    assert sorted(client.scan(start="b", stop="e")) == [(b"b", b"22"), (b"d", b"4")]


def check_long_values(client, transport):
    value = random.Random(1).randbytes(MIB // 2)
    client.put("long", value)
    assert client.get("long") == value
    pool = bytearray(MIB)
    client.register(pool)
    assert client.get_into("long", pool) == len(value)
    assert pool[: len(value)] == value
    assert client.client_stats()["direct_bytes"] == (len(value) if transport == "rdma" else 0)
    client.unregister(pool)


async def check_asyncio(url):
    async with rdmakv.AsyncClient(url, timeout=PATIENCE_S) as client:
        assert all(await asyncio.gather(*(client.put(f"q{i}", b"%d" % i) for i in range(8))))
        assert await client.get_many(["q7", "none"]) == [b"7", None]
        into = bytearray(MIB)
        assert await client.get_into("long", into) == MIB // 2
        assert into[: MIB // 2] == await client.get("long")


def test_python_calls_work_on_each_transport(server, connect, transport):
    client = connect(server.url(transport))
    assert client.client_stats()["transport"] == transport
    check_single_keys(client)
    check_conditions(client)
    check_ttls_and_counters(client)
    check_batches(client)
    check_long_values(client, transport)
    asyncio.run(check_asyncio(server.url(transport)))
    client.ping()
    client.delete_all()
    assert client.server_stats()["keys"] == 0


def test_scans_are_ordered_resumable_iterators(serve, connect):
    client = connect(serve(durability="async").url("tcp"))
    keys = [b"k%04d" % i for i in range(700)]
    client.put_many((key, key * 2) for key in [*keys, b"other"])
    assert list(client.scan("k", ordered=True)) == [(key, key * 2) for key in keys]
    scan = client.scan_keys("k", ordered=True)
    assert [next(scan) for _ in range(300)] == keys[:300]
    rest = list(client.scan_keys("k", ordered=True, cursor=scan.cursor))
    assert 400 <= len(rest) < 700
    assert rest == keys[-len(rest) :]
    client.close()
    with pytest.raises(rdmakv.InvalidError, match="closed"):
        next(scan)


def test_an_address_list_reaches_a_cluster(serve, connect):
    ports = [free_port(), free_port()]
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    shards = [serve(port=port, shards=addresses) for port in ports]
    client = connect(f"rkv://{addresses}")
    items = {b"key%d" % i: b"%d" % i for i in range(100)}
    client.put_many(items)
    assert client.get_many(items) == [client.get(key) for key in items] == list(items.values())
    assert dict(client.scan()) == items
    assert all(0 < shard.stat("keys") < 100 for shard in shards)
    with pytest.raises(rdmakv.WrongShardError):
        connect(shards[0].url("local")).get_many(items)

    client.put("{bar}", b"")  # of the first shard, as {foo} is of the second
    shards[1].kill()
    assert client.count_leading(["{bar}", "{bar}absent", "{foo}"]) == 1
    with pytest.raises(rdmakv.UnavailableError):
        client.count_leading(["{bar}", "{foo}", "{bar}absent"])


def test_a_secret_admits_a_client_and_its_copies(serve, connect, folder):
    right, wrong = folder / "right", folder / "wrong"
    for path in (right, wrong):
        path.touch(0o600)
        path.write_text(path.name * 8)
    url = serve(secret_file=right).url("tcp")
    for secret_file in (wrong, ""):
        with pytest.raises(rdmakv.DeniedError):
            connect(url, secret_file=secret_file)
    client = connect(url, secret_file=right)
    assert client.put("k", b"v")
    with copy.copy(client) as other:
        assert other.get("k") == b"v"


def test_each_failure_has_its_class_and_says_why(server, connect, client):
    client.put("text", b"words")
    for kind, words, call in [
        (rdmakv.InvalidError, "key", lambda: client.get("")),
        (rdmakv.InvalidError, "4096", lambda: client.get_many(["text", "k" * 4097])),
        (rdmakv.InvalidError, "ttl", lambda: client.put("k", b"", ttl=0)),
        (rdmakv.InvalidError, "ttl", lambda: client.put("k", b"", ttl=float("nan"))),
        (rdmakv.InvalidError, "timeout", lambda: connect(server.url("tcp"), timeout=-1)),
        (rdmakv.InvalidError, "nonsense", lambda: connect("nonsense")),
        (rdmakv.NotANumberError, None, lambda: client.increment("text")),
        (rdmakv.TooLargeError, None, lambda: client.put("k", bytes(40 * MIB))),
        (rdmakv.BufferTooSmallError, "5", lambda: client.get_into("text", bytearray(4))),
        (rdmakv.UnsupportedError, None, lambda: next(client.scan(ordered=True))),
        (ConnectionError, "refused", lambda: connect(f"tcp://127.0.0.1:{free_port()}")),
        (TypeError, "str or bytes, not int", lambda: client.get(1)),
        (TypeError, "not one key", lambda: client.get_many("text")),
        (TypeError, "encode", lambda: client.put("k", "text")),
        (TypeError, "NoneType", lambda: client.put("k", None)),
        (TypeError, "read-only", lambda: client.get_into("text", b"12345")),
        (TypeError, "objects", lambda: client.get_into("text", (ctypes.py_object * 1)())),
        (ValueError, "contiguous", lambda: client.put("k", memoryview(b"1234")[::2])),
        (ValueError, "equal rows", lambda: client.get_many_into(["a", "b"], bytearray(3))),
        (ValueError, "a row has 6", lambda: client.get_many_into(["text"], bytearray(6))),
        (ValueError, "1 keys but 2", lambda: client.put_many_from(["k"], [b"1", b"2"])),
        (OverflowError, None, lambda: client.get_item("text", offset=-1)),
        (OverflowError, None, lambda: client.increment("n", 2**63)),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert dict(client.scan()) == {b"text": b"words"}


def test_every_failing_status_has_a_class():
    classes = {rdmakv.errors._from_status(status, "").__class__ for status in Status if status > 3}
    assert len(classes - {rdmakv.Error}) == len(Status) - 4


def test_a_client_outlives_its_server(server, connect):
    client = connect(server.url("tcp"))
    server.freeze()
    client.timeout = 0.05
    with pytest.raises(TimeoutError):
        client.get("k")
    with pytest.raises(rdmakv.OutcomeUnknownError):
        client.put("k", b"1")
    server.kill()
    with pytest.raises(rdmakv.UnavailableError):
        client.get("k")
    server.start()
    client.timeout = PATIENCE_S
    assert client.put("k", b"2")


def test_a_fallback_to_tcp_is_logged(serve, connect, caplog):
    server = serve()
    server.socket_path.unlink()
    with caplog.at_level(logging.WARNING, "rdmakv"):
        connect(server.url("rkv"))
    assert "falls back to TCP" in caplog.text


def test_both_clients_take_the_same_arguments():
    names = {name for name in dir(rdmakv.Client) if not name.startswith("_")}
    for name in names - {"closed", "timeout"}:
        blocking, awaited = (
            list(inspect.signature(getattr(kind, name)).parameters)
            for kind in (rdmakv.Client, rdmakv.AsyncClient)
        )
        assert blocking == awaited, name


def test_the_package_shows_only_what_it_declares():
    shown = {name for name, item in vars(rdmakv).items() if not inspect.ismodule(item)}
    assert {name for name in shown if not name.startswith("_")} == set(rdmakv.__all__)
