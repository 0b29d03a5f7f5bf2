"""TLS on the native port: who is trusted, what is refused, and reloading."""

import contextlib
import os
import random
import re
import shutil
import signal
import socket
import ssl
import threading
import time
import urllib.request

import pytest

from harness import (
    PATIENCE_S,
    Authority,
    RkvError,
    Status,
    eventually,
    free_port,
    kvctl,
    program,
    run,
    wait_until,
)
from harness.process import ROOT


@pytest.fixture
def identity(authority):
    return authority.issue("server")


@pytest.fixture
def server(serve, identity):
    return serve(**identity.options)


def complaint(url, *flags):
    done = kvctl(url, *flags, "ping")
    assert done.returncode == 2, done
    return done.stderr.decode()


def answers(url, *flags):
    return kvctl(url, *flags, "ping").returncode == 0


class Tap:
    """Relays one connection, and keeps what passes. It may change one byte of the client's."""

    def __init__(self, port, flip_at=None):
        self.seen = bytearray()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(PATIENCE_S)
        self.url = f"tls://127.0.0.1:{self.listener.getsockname()[1]}"
        self.thread = threading.Thread(target=self.relay, args=(port, flip_at))
        self.thread.start()

    def copy(self, source, sink, flip_at=None):
        passed = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(65536)):
                if flip_at and passed <= flip_at < passed + len(data):
                    data[flip_at - passed] ^= 1
                passed += len(data)
                self.seen += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def relay(self, port, flip_at):
        with self.listener:
            client = self.listener.accept()[0]
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            back = threading.Thread(target=self.copy, args=(server, client))
            back.start()
            self.copy(client, server, flip_at)
            back.join()

    def finish(self):
        self.thread.join()
        return bytes(self.seen)


def test_tls_carries_values_of_every_size(server, authority, connect):
    client = connect(server.url("tls"), prefix=authority.prefix())
    for size in (0, 1, 16384, 131072, 131073, 9_000_000):
        value = random.Random(size).randbytes(size)
        assert (
            kvctl(
                server.url("tls"), *authority.flags(), "put", "k", "--file", "-", stdin=value
            ).returncode
            == 0
        )
        assert kvctl(server.url("tls"), *authority.flags(), "get", "k").stdout == value
    client.fill("key", 2000, 3000)
    assert client.hits("key", 2000, 3000) == 2000
    assert b"transport tls" in kvctl(server.url("tls"), *authority.flags(), "stats").stdout
    assert f"serving tls://127.0.0.1:{server.port}" in server.log


def test_tls_leaves_nothing_readable_on_the_wire(server, authority):
    tap = Tap(server.port)
    assert kvctl(tap.url, *authority.flags(), "put", "secret-key", "secret-value").returncode == 0
    seen = tap.finish()
    assert seen.startswith(b"\x16\x03") and b"secret-" not in seen
    assert kvctl(server.url("local"), "get", "secret-key").stdout == b"secret-value"


def test_tls_stores_nothing_of_a_damaged_record(server, authority):
    tap = Tap(server.port, flip_at=30_000)
    done = kvctl(tap.url, *authority.flags(), "put", "k", "--file", "-", stdin=bytes(60_000))
    tap.finish()
    assert done.returncode == 2
    assert kvctl(server.url("local"), "get", "k").returncode == 1
    wait_until(lambda: "TLS failed: decryption failed" in server.log, "the server says why")


def test_tls_client_never_falls_back(serve, authority):
    clear = serve()
    tap = Tap(clear.port)
    done = kvctl(tap.url, *authority.flags(), "put", "secret-key", "value")
    assert b"does not speak TLS" in done.stderr and b"secret-key" not in tap.finish()
    for transport in ("rkv", "tcp", "rdma", "local"):
        assert "would not be encrypted" in complaint(clear.url(transport), *authority.flags())
    assert clear.stat("keys") == 0


def test_tls_port_refuses_clear_clients_and_keeps_its_socket(server, authority, connect):
    for transport in ("tcp", "rkv"):
        assert "needs TLS; connect to tls://HOST:PORT" in complaint(server.url(transport))
    wait_until(lambda: server.stat("tls_failures") == 2, "both are counted")
    connect(server.url("local"), prefix=authority.prefix()).fill("key", 1, 1)


def test_tls_checks_the_name_and_the_authority(serve, authority, folder):
    server = serve(**authority.issue("named", "DNS:localhost,DNS:*.kv.test").options)
    by_address, by_name, trusting = (
        server.url("tls"),
        server.url("tls", "localhost"),
        authority.flags(),
    )
    assert answers(by_name, *trusting)
    assert "certificate is not for 127.0.0.1" in complaint(by_address, *trusting)
    assert answers(by_address, *trusting, "--tls-server-name", "a.kv.test")
    assert "is not for a.b.kv.test" in complaint(
        by_name, *trusting, "--tls-server-name", "a.b.kv.test"
    )
    for anything in (".", ".kv.test"):
        assert "no TLS certificate can be" in complaint(
            by_name, *trusting, "--tls-server-name", anything
        )
    assert "is not trusted" in complaint(by_name)
    assert "is not trusted" in complaint(by_name, *Authority(folder / "other").flags())
    run("env", f"SSL_CERT_FILE={authority.cert}", program("kvctl"), "-s", by_name, "ping")


def test_tls_certificate_that_has_expired_is_named_by_both_sides(serve, authority):
    server = serve(**authority.issue("old", days=-1).options)
    assert "old.pem expired at" in server.log
    assert "certificate has expired" in complaint(server.url("tls"), *authority.flags())


def test_tls_clients_need_a_certificate_of_the_authority(
    serve, identity, authority, folder, connect
):
    server = serve(**identity.options, tls_ca_file=authority.cert)
    url, stranger = server.url("tls"), Authority(folder / "other").issue("stranger")
    assert answers(url, *authority.flags(authority.issue("client")))
    assert "only clients with a TLS certificate" in complaint(url, *authority.flags())
    for refused in (stranger, authority.issue("old", days=-1)):
        assert "refuses this client's TLS certificate" in complaint(url, *authority.flags(refused))
    with pytest.raises(RkvError) as caught:
        connect(url, prefix=authority.prefix())
    assert caught.value.status == Status.DENIED
    wait_until(
        lambda: "its TLS certificate is refused: certificate has exp" in server.log, "logged"
    )

    lenient = serve(**identity.options, tls_ca_file=authority.cert, tls_auth_clients="no")
    assert answers(lenient.url("tls"), *authority.flags())


def test_tls_is_no_substitute_for_the_secret(serve, identity, authority, folder):
    (secret := folder / "secret").write_text("a secret that is long enough\n")
    server = serve(**identity.options, tls_ca_file=authority.cert, secret_file=secret)
    flags = authority.flags(identity)
    assert "secret" in complaint(server.url("tls"), *flags)
    assert answers(server.url("tls"), *flags, "--secret-file", secret)


def test_tls_files_are_read_again_on_sighup(serve, identity, authority, folder, connect):
    server = serve(**identity.options, tls_ca_file=authority.cert)
    url, old = server.url("tls"), Authority(folder / "old")
    old.cert.write_bytes(authority.cert.read_bytes())
    old_client = authority.issue("client")
    established = connect(url, prefix=old.prefix(old_client))
    expiry = server.stat("tls_expires_ms")
    assert abs(expiry / 1000 - time.time() - 2 * 86400) < 3600

    new = Authority(folder / "new")
    renewed, new_client = new.issue("server", days=9), new.issue("client")
    shutil.copy(renewed.cert, identity.cert)
    os.kill(server.pid, signal.SIGHUP)
    wait_until(lambda: server.stat("tls_failed_reloads") == 1, "half a change is refused")
    assert "keeping the old TLS files: the TLS key in" in server.log
    assert answers(url, *old.flags(old_client))

    shutil.copy(renewed.key, identity.key)
    shutil.copy(new.cert, authority.cert)
    os.kill(server.pid, signal.SIGHUP)
    wait_until(lambda: server.stat("tls_reloads") == 1, "the whole change is taken")
    assert server.stat("tls_expires_ms") > expiry
    assert answers(url, *new.flags(new_client))
    assert "refuses this client's" in complaint(url, *new.flags(old_client))
    established.fill("key", 10, 10)

    # A client reads its files for each connection.
    for path, content in zip(
        (old.cert, old_client.cert, old_client.key),
        (new.cert, new_client.cert, new_client.key),
        strict=True,
    ):
        shutil.copy(content, path)
    server.stop()
    server.start()
    eventually(established.fill, "key", 10, 10)


def test_tls_handshakes_that_stall_or_are_too_old_are_closed(serve, identity, authority):
    server = serve(**identity.options, stall_timeout_ms=300)
    for first in (b"", b"\x16\x03\x01\x02\x00\x01"):
        with socket.create_connection((server.host, server.port), PATIENCE_S) as raw:
            raw.sendall(first)
            assert raw.recv(100) == b""
    server.stop()
    server.options["stall_timeout_ms"] = None
    server.start()
    address = f"{server.host}:{server.port}"
    old = ("openssl", "s_client", "-connect", address, "-tls1_1", "-cipher", "ALL@SECLEVEL=0")
    assert "alert protocol version" in run(*old, check=False).stderr
    context = authority.context()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    raw = socket.create_connection((server.host, server.port), PATIENCE_S)
    with context.wrap_socket(raw, server_hostname=server.host) as secured:
        secured.sendall(b"PING\r\n")
        assert b"Redis clients need its --resp-port" in secured.recv(1000)


def test_tls_client_is_told_of_a_full_server_and_a_wrong_port(serve, identity, authority, connect):
    server = serve(**identity.options, resp_port=free_port())
    resp_url = f"tls://{server.host}:{server.options['resp_port']}"
    assert "this is kvserver's Redis port" in complaint(resp_url, *authority.flags())
    full = serve(**identity.options, max_connections=1)
    connect(full.url("local"))
    assert "raise --max-connections" in complaint(full.url("tls"), *authority.flags())


def test_tls_metrics_are_those_of_the_manual(serve, identity):
    server = serve(**identity.options, metrics_port=free_port())
    address = f"http://{server.host}:{server.options['metrics_port']}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
        text = reply.read().decode()
    documented = re.findall(
        r"`(rdmakv_tls_\w+)", (ROOT / "docs/reference/monitoring.md").read_text()
    )
    assert set(re.findall(r"# TYPE (rdmakv_tls_\w+)", text)) == set(documented)
    assert f"timestamp_seconds {server.stat('tls_expires_ms') // 1000}.000000" in text


def test_tls_works_from_the_other_tools(server, authority):
    flags = ["-s", server.url("tls"), *authority.flags()]
    run(program("kvbench"), *flags, "--keys", 500, "--ops", 2000, "--batch", 16, "--clients", 2)
    assert "answers over TLS" in run(program("kvctl"), *flags, "doctor", check=False).stdout


def test_tls_settings_that_lack_a_certificate_are_refused(serve, identity):
    for flag in ("tls_key_file", "tls_ca_file"):
        log = serve(start=False, **{flag: identity.key}).fail_to_start(2)
        assert "needs a --tls-cert-file" in log


@pytest.mark.rdma
def test_tls_is_kept_beside_rdma_which_is_no_way_round_a_certificate(serve, authority):
    identity = authority.issue("server", f"IP:{os.environ['RKV_TEST_ADDR']}")
    both = serve(**identity.options)
    assert "RDMA is not encrypted" in both.log and answers(both.url("rdma"))
    assert b"transport tls" in kvctl(both.url("tls"), *authority.flags(), "stats").stdout
    certified = serve(**identity.options, tls_ca_file=authority.cert, insecure=None)
    for server in (certified, serve(rdma="off")):
        assert server.stat("rdma_devices") == 0 and "not serving RDMA" in server.log
