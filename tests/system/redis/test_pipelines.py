"""Clients that write before they read, or never read, and the memory that they hold."""

import contextlib
import itertools
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from talk import Error, encode

from harness import wait_until

MIB = 1 << 20


def value_of(number, size):
    return (b"%08d" % number) * (size // 8)


def send_pairs(client, count, size):
    for i in range(count):
        client.send(encode("set", f"k{i % 8}", value_of(i, size)) + encode("get", f"k{i % 8}"))


def heap(client):
    return int(client.info("mem_clients_normal"))


def stop_reading(client):
    """So that the kernel takes few of its replies."""
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    return client


@pytest.mark.parametrize(
    ("count", "size", "durability"),
    [(40, MIB, "sync"), (6000, 10_000, "sync"), (400, MIB, "none"), (60_000, 10_000, "none")],
)
def test_a_whole_pipeline_may_be_sent_before_a_reply_is_read(
    serve_resp, talk, count, size, durability
):
    server = serve_resp(durability=durability)
    client, other = talk(server), talk(server)
    send_pairs(client, count, size)
    assert heap(other) < 1.2 * count * size
    for i in range(count):
        assert client.read() == "OK"
        assert client.read() == value_of(i, size)
    wait_until(lambda: heap(other) == 0, "its memory is freed")
    if durability == "none" and not server.is_sanitized():
        wait_until(lambda: server.memory_kib("RssAnon") < 64 << 10, "the kernel has it back")


def test_a_pipeline_with_short_replies_may_be_longer_than_the_limit(serve_resp, talk):
    client, value = talk(serve_resp(resp_memory="64M")), bytes(50_000)
    client("set", "k", value)
    client.send(encode("get", "k") * 200)
    for _ in range(2000):
        client.send(encode("set", "other", value))
    assert [client.read() for _ in range(2200)] == [value] * 200 + ["OK"] * 2000


def test_a_client_that_reads_as_it_writes_has_no_limit(serve_resp, talk):
    client = talk(serve_resp(resp_memory="16M"))
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send_pairs, client, 8000, 10_000)
        for i in range(8000):
            assert [client.read(), client.read()] == ["OK", value_of(i, 10_000)]
        sending.result()


def test_a_client_that_has_finished_sending_a_long_pipeline_gets_every_reply(serve_resp, talk):
    client = talk(serve_resp())
    send_pairs(client, 40, MIB)
    client.socket.shutdown(socket.SHUT_WR)
    assert client.rest().count(b"+OK\r\n$1048576\r\n") == 40


@pytest.mark.parametrize("size", [10_000, MIB])
def test_past_the_limit_each_command_that_was_not_run_gets_an_error(serve_resp, talk, size):
    server = serve_resp(resp_memory="16M")
    client, count = talk(server), 60 * MIB // size
    for _ in range(count):
        client.send(encode("set", "k", bytes(size)) + b"\r\n*0\r\nget k\r\n" + encode("incr", "n"))
    replies = [client.read() for _ in range(3 * count)]
    ran = list(itertools.takewhile(lambda reply: not isinstance(reply, Error), replies))
    (refusal,) = set(replies[len(ran) :])
    assert "not run" in refusal.text and "over 8 MiB" in refusal.text
    assert "--resp-memory" in refusal.text
    assert client.rest() == b""
    assert ran and int(talk(server)("get", "n") or 0) == len(ran) // 3


def test_the_error_for_a_request_that_is_too_long_reaches_a_client_that_is_sending(
    serve_resp, talk
):
    reply = talk(serve_resp())("mset", "k", bytes(80 * MIB))
    assert "over the 64 MiB" in reply.text and "raise --memory" in reply.text


HOARDS = {
    "gets": encode("get", "k") * 400,
    "mget": encode("mget", *["k"] * 150),
    "exec": encode("multi") + encode("get", "k") * 150 + encode("exec"),
    "open multi": encode("multi") + encode("set", "k", bytes(60_000)) * 30,
    "half a request": encode("mset", *["k", bytes(60_000)] * 60)[: 2 * MIB],
}


@pytest.mark.parametrize("hoard", HOARDS)
def test_those_who_hold_the_memory_are_cut_off_and_others_are_served(serve_resp, talk, hoard):
    server = serve_resp(resp_memory="16M" if hoard == "gets" else "128M", stall_timeout_ms=600_000)
    good, value = talk(server), bytes(60_000)
    good("set", "k", value)
    for _ in range(30 if hoard in ("mget", "exec") else 100):
        client = stop_reading(talk(server))
        with contextlib.suppress(ConnectionError):
            client.send(HOARDS[hoard])
    keys = [f"key{i}" for i in range(300)]

    def is_served_until_some_are_cut_off():
        assert good("mset", *[word for key in keys for word in (key, bytes(1000))]) == "OK"
        assert good("mget", *keys) == [bytes(1000)] * 300
        assert heap(good) < 128 * MIB + 100 * MIB // 2
        return "memory that other clients need" in server.log

    wait_until(is_served_until_some_are_cut_off, "some are cut off")
    assert good.transaction(*[("get", "k")] * 20) == [value] * 20


def test_of_pipelines_that_do_not_fit_together_not_all_are_refused(serve_resp, talk):
    server = serve_resp(resp_memory="128M")

    def run_pipeline(client):
        send_pairs(client, 55, MIB)
        return {reply.text for _ in range(110) if isinstance(reply := client.read(), Error)}

    clients = [stop_reading(talk(server)) for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        errors = list(pool.map(run_pipeline, clients))
    assert set() in errors
    assert all("not run" in text for texts in errors for text in texts)


def test_half_sent_long_values_do_not_take_turns_to_hold_up_another(serve_resp, talk):
    """Only one fits the room for uploads, and each in its turn would keep it for 2 s."""
    server = serve_resp(stall_timeout_ms=10_000)
    for _ in range(50):
        talk(server).send(b"*3\r\n$3\r\nset\r\n$1\r\nk\r\n$20000000\r\n" + bytes(100_000))
    assert talk(server)("set", "k", bytes(20_000_000)) == "OK"


def test_unread_replies_do_not_keep_the_arena_from_another(serve_resp, talk):
    server = serve_resp(stall_timeout_ms=600_000)
    good, value = talk(server), bytes(9 * MIB)
    for _ in range(3):
        assert good("set", "k", value) == "OK"
        deaf = stop_reading(talk(server))
        deaf.send(encode("get", "k"))
        assert deaf.file.readline() == b"$%d\r\n" % len(value)
    assert good("set", "k", value) == "OK"
    assert "stopped reading" in server.log


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_long_sets_that_go_to_the_disk_together_keep_their_order(serve_resp, talk, durability):
    server = serve_resp(durability=durability, memory="64M")
    chance, held, commands, expected = random.Random(1), {}, [], []
    for number in range(400):
        key = f"key{chance.randrange(4)}"
        value = value_of(number, chance.choice([8, 70_000, 70_000, 70_000, 900_000]))
        option = chance.choice([None] * 6 + ["nx", "get", "bad", "read"])
        old = held.get(key)
        if option == "read":
            commands.append(("getdel", key))
            expected.append(held.pop(key, None))
            continue
        commands.append(("set", key, value, *filter(None, [option])))
        done = option != "bad" and not (option == "nx" and old)
        expected.append(
            {"get": old, "bad": Error("ERR syntax error")}.get(option, "OK" if done else None)
        )
        held |= {key: value} if done else {}
    same = [reply or None for reply in talk(server).pipeline(commands)] == expected
    assert same


def test_pipelined_long_sets_share_their_syncs(serve_resp, talk, folder):
    trace = ["env", "ASAN_OPTIONS=detect_leaks=0", "strace", "--daemonize", "--follow-forks"]
    trace += ["--decode-fds=path", "-o", str(folder / "trace"), "--trace=fdatasync"]
    trace += ["--inject=fdatasync:delay_enter=100ms"]
    say = talk(serve_resp(prefix=trace, durability="sync", memory="64M"))
    assert say.pipeline([("set", n, bytes(70_000)) for n in range(60)]) == ["OK"] * 60
    assert 0 < (folder / "trace").read_text().count(".val>") < 30
