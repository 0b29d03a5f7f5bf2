"""How the server starts and stops."""

import contextlib
import signal
from pathlib import Path

import pytest

from harness import RkvError, program, rdma_address, run


def listening_addresses(port):
    listed = run("ss", "--no-header", "--listening", "--tcp", "--numeric", f"sport = {port}").stdout
    return {line.split()[3].rpartition(":")[0] for line in listed.splitlines()}


def test_by_default_it_serves_loopback_and_its_socket_and_says_so(serve):
    server = serve(bind=None)
    assert {"127.0.0.1"} <= listening_addresses(server.port) <= {"127.0.0.1", "[::1]"}
    assert server.url("local") in server.log
    assert server.url("tcp") in server.log
    assert "RDMA" in server.log, "it must say why it serves none"


@pytest.mark.rdma
def test_it_gives_the_exact_flags_that_would_serve_rdma(serve, connect):
    on_loopback = serve(bind=None, insecure=None)
    assert f"--bind {rdma_address()}" in on_loopback.log and "--insecure" in on_loopback.log

    server = serve()
    assert server.url("rdma") in server.log
    connect(server.url("rdma")).ping()


@pytest.mark.lab
def test_listening_beyond_loopback_needs_insecure(serve):
    log = serve(start=False, insecure=None).fail_to_start(status=2)
    assert "--insecure" in log and "--secret-file" in log


@pytest.mark.parametrize(
    ("flag", "value"),
    [("memory", "plenty"), ("memory", "1M"), ("threads", 0), ("durability", "maybe"), ("prot", 1)],
)
def test_a_bad_flag_is_named(serve, flag, value):
    assert flag in serve(start=False, **{flag: value}).fail_to_start(status=2)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_signal_ends_it_cleanly_under_load(serve, connect, transport, how):
    server = serve()
    idle, busy = (connect(server.url(transport)) for _ in range(2))
    idle.put("key", "value")
    busy.flood("load", 200, 1000)
    server.stop(how)
    busy.kill()
    assert not server.socket_path.exists()
    idle.set_timeout(300)
    with pytest.raises(RkvError):
        idle.get("key")
    # Nothing lingers that would keep a successor from the same port and socket.
    assert connect(server.start().url(transport)).get("key") is None


def io_uring_descriptors(server):
    targets = []
    for descriptor in Path(f"/proc/{server.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(descriptor.readlink()))
    return sum("io_uring" in target for target in targets)


@pytest.mark.lab
def test_workers_sleep_in_io_uring_where_it_is_allowed(serve):
    server = serve(threads=2)
    assert server.stats()["event_loop"] == "io_uring"
    assert io_uring_descriptors(server) >= 2


def test_it_falls_back_to_epoll_where_seccomp_denies_io_uring(serve, connect, transport):
    server = serve(prefix=[program("deny_io_uring")], durability="sync")
    assert server.stats()["event_loop"] == "epoll" and "epoll" in server.log
    assert io_uring_descriptors(server) == 0
    client = connect(server.url(transport), prefix=server.prefix)
    client.fill("short", 500, 100)
    client.fill("long", 2, 300_000)
    assert client.hits("short", 500, 100) == 500

    server.kill()
    server.start()
    assert client.hits("short", 500, 100) == 500
    assert client.hits("long", 2, 300_000) == 2
