"""A Redis client's connection outlives a take-over, in whatever state it is."""

import random
import socket
import threading

import pytest
from talk import Error, Null, Talk, encode

from harness import wait_until
from harness.takeover import MockSuccessor, await_resumption, take_over


def fail_to_take_over(server):
    with MockSuccessor(server.socket_path) as successor:
        successor.go()
        successor.receive_image()
    await_resumption(server)


@pytest.mark.parametrize("change", [take_over, fail_to_take_over])
def test_a_session_goes_on(serve_resp, talk, folder, change):
    secrets = {"secret_file": b"w" * 32, "read_only_secret_file": b"r" * 32}
    for name, secret in secrets.items():
        (folder / name).write_bytes(secret)
        (folder / name).chmod(0o600)
    server = serve_resp(**{name: folder / name for name in secrets})
    writer, reader, stranger, queuer, spoiled, watcher = (talk(server) for _ in range(6))
    for client in (writer, queuer, spoiled, watcher):
        assert client("auth", b"w" * 32) == "OK"
    assert reader("auth", b"r" * 32) == "OK"
    number = writer("hello", 3, "setname", "mine")[b"id"]
    assert queuer.pipeline([("multi",), ("set", "a", 1), ("incr", "a")])[-1] == "QUEUED"
    assert isinstance(spoiled.pipeline([("multi",), ("set", "b", 1), ("get",)])[-1], Error)
    assert watcher("watch", "a") == "OK"
    change(server)
    assert writer.pipeline([("client", "getname"), ("client", "id"), ("get", "a")]) == [
        b"mine",
        number,
        Null("_"),
    ]
    assert reader("set", "a", 0).text.startswith("NOPERM")
    assert stranger("get", "a").text.startswith("NOAUTH")
    assert queuer.pipeline([("incr", "a"), ("exec",)]) == ["QUEUED", ["OK", 2, 3]]
    assert spoiled("exec").text.startswith("EXECABORT")
    assert watcher.transaction(("set", "a", 0)) == Null("*")
    assert watcher.transaction(("get", "a")) == [b"3"]
    assert talk(server)("hello", 3, "auth", "default", b"w" * 32)[b"id"] > number + 5


def test_a_successor_with_a_secret_asks_for_it(serve_resp, talk, folder):
    (folder / "secret").write_bytes(b"w" * 32)
    (folder / "secret").chmod(0o600)
    server = serve_resp()
    client = talk(server)
    assert client("ping") == "PONG"
    take_over(server, secret_file=folder / "secret")
    assert client("get", "a").text.startswith("NOAUTH")


def test_commands_may_be_cut_anywhere(serve_resp, talk):
    server = serve_resp()
    value = random.Random(1).randbytes(400_000)
    ending = len(b"\r\n$2\r\nex\r\n$4\r\n9999\r\n")
    whole = len(encode("set", "k0", value, "ex", 9999))
    start = whole - ending - len(value)
    cuts = [1, start - 1, start, start + 1, 200_000, *range(whole - ending - 1, whole, 3)]
    commands = [encode("set", b"k%c" % (65 + i), value, "ex", 9999) for i in range(len(cuts))]
    clients = [talk(server) for _ in cuts]
    for client, command, cut in zip(clients, commands, cuts, strict=True):
        client.send(command[:cut])
    wait_until(lambda: server.stat("upload_bytes") >= 10 * len(value), "the values are arriving")
    take_over(server)
    take_over(server)
    for i, (client, command, cut) in enumerate(zip(clients, commands, cuts, strict=True)):
        client.send(command[cut:])
        assert client.read() == "OK"
        assert client("get", b"k%c" % (65 + i)) == value


def test_replies_that_were_not_read_still_come(serve_resp, talk):
    server = serve_resp()
    client, value = talk(server), random.Random(2).randbytes(3_000_000)
    assert client("set", "long", value) == "OK"
    client.send((encode("get", "long") + encode("incr", "count")) * 10 + encode("quit"))
    client.socket.recv(1, socket.MSG_PEEK)
    take_over(server)
    assert [client.read() == each for n in range(1, 11) for each in (value, n)] == [True] * 20
    assert (client.read(), client.file.read()) == ("OK", b"")


@pytest.mark.parametrize("durability", ["none", "sync"])
def test_pipelines_run_each_command_once(serve_resp, talk, durability):
    server = serve_resp(durability=durability)
    idle = [talk(server) for _ in range(300)]  # more than one message carries
    counts, faults, ended = [0] * 3, [], threading.Event()

    def count(number, client):
        try:
            while not ended.is_set():
                replies = client.pipeline([("incr", number)] * 200)
                assert replies == list(range(counts[number] + 1, counts[number] + 201))
                counts[number] += 200
        except (AssertionError, OSError) as fault:
            faults.append(fault)

    threads = [threading.Thread(target=count, args=(n, talk(server))) for n in range(3)]
    for thread in threads:
        thread.start()
    try:
        for workers in (1, 3, 2):
            take_over(server, threads=workers)
            seen = max(counts)
            wait_until(lambda old=seen: faults or min(counts) > old, "every client goes on")
    finally:
        ended.set()
        for thread in threads:
            thread.join()
    assert not faults
    assert all(client("ping") == "PONG" for client in idle)


def test_listings_that_are_under_way_are_finished(serve_resp, talk):
    server = serve_resp(memory="128M")
    client = talk(server)
    for first in range(0, 300_000, 10_000):
        words = (word for key in range(first, first + 10_000) for word in (key, 1))
        assert client("mset", *words) == "OK"
    client.send(encode("keys", "299999") * 100)
    assert client.read() == [b"299999"]
    take_over(server)
    assert [client.read() for _ in range(99)] == [[b"299999"]] * 99


def test_a_reader_that_has_stopped_holds_up_no_one(serve_resp, authority):
    server = serve_resp(
        **authority.issue("server").options, memory="256M", stall_timeout_ms=600_000
    )
    with Talk(server.resp_port, tls=authority.context()) as stuck:
        assert stuck("set", "long", bytes(30_000_000)) == "OK"
        stuck.send(encode("get", "long"))
        stuck.file.peek(1)
        assert "left replies unread" in take_over(server)


def test_a_server_that_goes_on_keeps_its_live_settings(serve_resp, talk):
    server = serve_resp()
    client = talk(server)
    assert client("config", "set", "slowlog-max-len", 77) == "OK"
    fail_to_take_over(server)
    assert client("config", "get", "slowlog-max-len") == [b"slowlog-max-len", b"77"]


def test_tls_connections_end_cleanly(serve_resp, talk, authority):
    server = serve_resp()
    clear = talk(server)
    assert clear("set", "k", "v") == "OK"
    take_over(server, **authority.issue("server").options)
    assert clear.rest() == b"-ERR this port of kvserver now needs TLS\r\n"
    for change in (take_over, fail_to_take_over):
        with Talk(server.resp_port, tls=authority.context()) as secured:
            assert secured("get", "k") == b"v"
            change(server)
            assert secured.rest() == b""  # an end with no close_notify would raise
    with Talk(server.resp_port, tls=authority.context()) as secured:
        assert secured("get", "k") == b"v"


def test_a_take_over_raises_a_limit_that_keeps_the_administrator_out(serve_resp, talk):
    server = serve_resp(max_connections=1)
    client = talk(server)
    assert client("set", "k", 1) == "OK"
    assert b"max number of clients" in talk(server).rest()
    take_over(server, max_connections=2)
    assert client("get", "k") == talk(server)("get", "k") == b"1"
