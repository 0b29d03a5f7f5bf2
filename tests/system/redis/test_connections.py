"""Framing, and clients that are broken, slow or greedy."""

import socket
import time

import pytest
from talk import Error, Null, encode

from harness import wait_until


def test_inline_commands(serve_resp, talk):
    client = talk(serve_resp())
    client.send(b"""\r\n*0\r\n  set  "a\\x41\\n"  'it\\'s'\r\nGET aA\nget "aA\\n"\r\necho ""\n""")
    assert [client.read() for _ in range(4)] == ["OK", Null("$"), b"it's", b""]


def test_commands_may_arrive_a_byte_at_a_time(serve_resp, talk):
    server = serve_resp(threads=1)
    slow, other = talk(server), talk(server)
    for byte in encode("set", "k", "value") + b"get k\r\n":
        slow.send(bytes([byte]))
        assert other("ping") == "PONG"
    assert [slow.read(), slow.read()] == ["OK", b"value"]


def test_bad_framing_gets_an_error_and_ends_the_connection(serve_resp, talk):
    server = serve_resp()
    for data, why in [
        (b"*x\r\n", b"invalid multibulk length"),
        (b"*99999999999\r\n", b"invalid multibulk length"),
        (b"*1\r\n:1\r\n", b"expected '$', got ':'"),
        (b"*1\r\n$-1\r\n", b"invalid bulk length"),
        (b"*1\r\n$536870913\r\n", b"invalid bulk length"),
        (b"*1\r\n$1\r\nping\r\n", b"an argument is longer"),
        (b"*2\r\n$4\r\necho\r\n$536870912\r\n", b"the request is over the 64 MiB"),
        (b'get "k\r\n', b"unbalanced quotes in request"),
        (b"x" * 65537, b"too big inline request"),
    ]:
        client = talk(server)
        client.send(b"ping\r\n" + data)
        assert client.rest().startswith(b"+PONG\r\n-ERR Protocol error: " + why)


@pytest.mark.parametrize("start", [b"POST / HTTP/1.1\r\n", b"GET / HTTP/1.1\r\nHost: here\r\n"])
def test_an_http_request_is_dropped_before_its_body_runs(serve_resp, talk, start):
    server = serve_resp()
    browser = talk(server)
    browser.send(start + b"\r\nset planted 1\r\n")
    assert browser.rest().startswith(b"HTTP/1.1 400 ")
    assert "--metrics-port" in server.log
    slow = talk(server)
    assert slow("ping") == "PONG"
    slow.send(start + b"\r\nset planted 1\r\n")
    assert slow.rest() == b""
    assert talk(server)("exists", "planted") == 0
    assert "HTTP request" in server.log


def test_what_a_client_sent_stays_out_of_the_log(serve_resp, talk):
    server = serve_resp(log_level="debug")
    client = talk(server)
    client.send(encode("\x1b[2J", "\x1b") + encode("set", "\x1b" * 600, 1) + b"*1\r\n\x1b")
    client.rest()
    assert "closing redis://" in server.log
    assert "\x1b" not in server.log


def test_a_client_that_has_finished_sending_gets_its_replies(serve_resp, talk):
    client = talk(serve_resp(durability="sync", log_size="4M"))
    client.send(b"set k v\r\nget k\r\nget")
    client.socket.shutdown(socket.SHUT_WR)
    assert client.rest() == b"+OK\r\n$1\r\nv\r\n"


def test_quit_reset_and_kill(serve_resp, talk):
    server = serve_resp()
    client, victim = talk(server), talk(server)
    assert client("hello", 3, "setname", "me")[b"proto"] == 3
    assert client.pipeline([("multi",), ("reset",), ("client", "getname")])[1:] == [
        "RESET",
        Null("$"),
    ]
    assert client("client", "kill", "id", victim("client", "id")) == 1
    assert victim.rest() == b""
    client.send(b"quit\r\nping\r\n")
    assert client.rest() == b"+OK\r\n"


def test_claimed_lengths_cost_nothing_and_time_out(serve_resp, talk):
    server = serve_resp(stall_timeout_ms=500)
    before = server.memory_kib("RssAnon")
    claims = [b"*1048576\r\n", b"*2\r\n$4\r\necho\r\n$60000000\r\nx"]
    claims += [b"*3\r\n$3\r\nset\r\n$1\r\nk\r\n$10000000\r\nx"]
    clients = [talk(server) for _ in range(30)]
    for i, client in enumerate(clients):
        client.send(claims[i % 3] if i < 3 else claims[i % 2])
    assert talk(server)("set", "k", 1) == "OK"
    assert server.is_sanitized() or server.memory_kib("RssAnon") - before < 8 << 10
    for client in clients:
        assert b"did not arrive in time" in client.rest()
    assert server.stat("upload_bytes") == 0


@pytest.mark.parametrize("size", [60_000, 4_000_000])
def test_a_client_that_never_reads_is_bounded_and_then_dropped(serve_resp, talk, size):
    server = serve_resp(threads=1, stall_timeout_ms=500)
    deaf, other = talk(server), talk(server)
    assert other("setrange", "k", size - 1, "x") == size
    deaf.send(b"get k\r\n" * 5000)

    def is_dropped():
        assert int(other.info("mem_clients_normal")) < 20 << 20
        return other.info("connected_clients") == "1"

    wait_until(is_dropped, "it is dropped")
    assert "stopped reading" in server.log
    assert other.info("mem_clients_normal") == "0"


def test_replies_and_transactions_have_limits(serve_resp, talk):
    client = talk(serve_resp())
    client("set", "k", bytes(65536))
    assert "the reply is over" in client("mget", *["k"] * 1100).text
    assert "EXECABORT" in client.transaction(("del", "other"), ("mget", *["k"] * 1100)).text
    assert "EXECABORT" in client.transaction(*[("set", "k", bytes(1 << 20))] * 65).text
    assert client("strlen", "k") == 65536


def test_the_limit_on_a_reply_covers_lists_of_clients(serve_resp, talk):
    """Each list ends in a part with room to spare, so the reply itself never has to ask for one."""
    server = serve_resp()
    for client in [talk(server) for _ in range(40)]:
        labels = [("setname",), ("setinfo", "lib-name"), ("setinfo", "lib-ver")]
        client.pipeline([("client", *label, "x" * 256) for label in labels])
    reply = client.transaction(*[("client", "list")] * 2500)
    assert isinstance(reply, Error)
    assert "the reply is over" in reply.text


def test_both_protocols_share_the_limit_on_connections(serve_resp, talk, connect):
    server = serve_resp(max_connections=2)
    connect(server.url("local"))
    assert talk(server)("ping") == "PONG"
    assert talk(server).rest() == b"-ERR max number of clients reached\r\n"


def test_idle_connections_are_cheap(serve_resp, talk):
    server = serve_resp()
    before = server.memory_kib("RssAnon")
    for _ in range(400):
        assert talk(server)("echo", bytes(20_000)) == bytes(20_000)
    assert server.is_sanitized() or server.memory_kib("RssAnon") - before < 400 * 4


def test_a_port_in_use_is_named(serve_resp):
    second = serve_resp(start=False, resp_port=serve_resp().resp_port)
    assert "--resp-port" in second.find_address_taken()


def test_time_and_the_table_of_commands(serve_resp, talk):
    client = talk(serve_resp())
    before = time.time()
    seconds, micros = client("time")
    assert before - 1 <= int(seconds) + int(micros) / 1e6 <= time.time() + 1
    names = client("command", "list")
    assert len(names) == client("command", "count") and b"incrbyfloat" in names
    assert client("command", "getkeys", "mset", "a", "1", "b", "2") == [b"a", b"b"]
