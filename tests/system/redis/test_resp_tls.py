"""The Redis port with TLS."""

import os
import random
import socket
import ssl
from pathlib import Path

import pytest
from talk import Error, Talk, encode

from harness import PATIENCE_S, run, wait_until


@pytest.fixture
def identity(authority):
    return authority.issue("server")


def test_tls_serves_real_clients_with_certificates(serve_resp, authority, identity):
    server = serve_resp(**identity.options, tls_ca_file=authority.cert)
    url, own = f"rediss://{server.host}:{server.resp_port}", authority.issue("client")
    flags = ("--cacert", authority.cert, "--cert", own.cert, "--key", own.key)
    assert run("redis-cli", "-u", url, *flags, "set", "k", "v").stdout == "OK\n"
    url += f"?ssl_ca_certs={authority.cert}&ssl_certfile={own.cert}&ssl_keyfile={own.key}"
    python = Path(os.environ["RKV_REDIS_CLIENTS"]) / "bin/python"
    script = "import redis, sys; print(redis.from_url(sys.argv[1]).get('k'))"
    assert run(python, "-c", script, url).stdout == "b'v'\n"

    stranger = Talk(server.resp_port, tls=authority.context())
    with stranger, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        stranger.read()
    wait_until(lambda: "it has no TLS certificate" in server.log, "the server says why")


def test_tls_port_tells_a_clear_client_what_to_use(serve_resp, identity, talk):
    server = serve_resp(**identity.options)
    reply = talk(server)("set", "k", "v")
    assert isinstance(reply, Error) and "needs TLS; connect to rediss://" in reply.text
    assert server.stat("keys") == 0


def test_tls_keeps_the_order_of_a_pipeline_that_is_read_late(serve_resp, authority, identity):
    server = serve_resp(**identity.options, memory="64M")
    values = [random.Random(size).randbytes(size) for size in (1, 16384, 70_000, 5_000_000)]
    with Talk(server.resp_port, tls=authority.context()) as talk:
        assert talk.pipeline([("set", i, value) for i, value in enumerate(values)]) == ["OK"] * 4
        wanted = [3, 3, 3, *(i % 3 for i in range(600)), 3]
        talk.send(b"".join(encode("get", i) for i in wanted) + encode("quit"))
        assert all(talk.read() == values[i] for i in wanted)
        assert talk.rest() == b"+OK\r\n"  # an end with no close_notify would raise


def test_tls_handshake_has_a_deadline_and_holds_up_no_stop(serve_resp, authority, identity):
    hasty = serve_resp(**identity.options, stall_timeout_ms=300)
    with socket.create_connection((hasty.host, hasty.resp_port), PATIENCE_S) as silent:
        assert silent.recv(100) == b""
    assert "did not finish the TLS handshake" in hasty.log

    server = serve_resp(**identity.options)
    with Talk(server.resp_port) as silent, Talk(server.resp_port, tls=authority.context()) as talk:
        assert talk("ping") == "PONG"
        server.stop()
        assert talk.rest() == silent.rest() == b""


def test_tls_reads_a_command_that_comes_while_a_pipeline_is_run(serve_resp, authority, identity):
    """The pipeline is a little longer than the input's room, so OpenSSL is left with its end."""
    server = serve_resp(**identity.options, memory="64M")
    command = encode("keys", "none")
    with Talk(server.resp_port, tls=authority.context()) as talk:
        for _ in range(3):  # the socket's buffer grows
            assert talk("set", "long", bytes(4_000_000)) == "OK"
        talk.pipeline([("set", number, 1) for number in range(300)])
        for size in range(131_500, 134_500, 500):
            pipeline = command * (size // len(command))
            server.freeze()
            for start in range(0, len(pipeline), 5000):
                talk.send(pipeline[start : start + 5000])
            server.thaw()
            assert talk.read() == []
            talk.send(encode("ping"))
            assert all(talk.read() == [] for _ in range(size // len(command) - 1))
            assert talk.read() == "PONG"
