"""rkv:// takes the best transport that works; the other schemes take theirs or fail."""

import pytest

from harness import RkvError, kvctl, wait_until


def assert_chose(client, transport, warnings):
    client.put("key", transport)
    assert client.get("key") == transport.encode()
    stats = client.stats()
    assert (stats.transport, stats.warnings) == (transport, warnings), client.output
    assert stats.reason


def connect_in_time(connect, url, **options):
    """rkv:// gives RDMA a few seconds, and rightly falls back if a starved guest misses them."""

    def attempt():
        client = connect(url, **options)
        return None if "in time" in client.stats().reason else client

    return wait_until(attempt, "a client connects with no try timing out")


def test_a_client_on_the_same_host_goes_local(serve, connect):
    assert_chose(connect(serve().url("rkv")), "local", warnings=0)


@pytest.mark.rdma
def test_local_comes_before_rdma_and_rdma_before_tcp(serve, connect):
    server = serve()
    assert_chose(connect_in_time(connect, server.url("rkv")), "local", warnings=0)
    server.socket_path.unlink()
    assert_chose(connect_in_time(connect, server.url("rkv")), "rdma", warnings=0)


@pytest.mark.lab
def test_a_client_on_another_host_goes_by_rdma(serve, connect):
    assert_chose(connect_in_time(connect, serve().url("rkv"), on_peer=True), "rdma", warnings=0)


def test_another_servers_socket_at_the_same_path_is_not_taken(serve, connect):
    server = serve()
    server.socket_path.unlink()
    other = serve(socket=server.socket_path)
    assert_chose(connect(server.url("rkv")), "tcp", warnings=1)
    assert connect(other.url("tcp")).get("key") is None


def test_falling_back_to_tcp_warns_once_with_the_reason(serve, connect):
    server = serve()
    server.socket_path.unlink()
    client = connect(server.url("rkv"))
    assert_chose(client, "tcp", warnings=1)
    assert "RDMA" in client.stats().reason

    server.kill()
    server.start()
    server.socket_path.unlink()
    assert client.get("key") is None
    assert_chose(client, "tcp", warnings=1)


def test_the_warning_goes_to_standard_error_by_default(serve):
    server = serve()
    server.socket_path.unlink()
    done = kvctl(server.url("rkv"), stdin=b"put a 1\nget a\nget a\n")
    assert (done.returncode, done.stdout) == (0, b"ok\nok 1\nok 1\n")
    assert len(done.stderr.splitlines()) == 1 and b"TCP" in done.stderr


def test_rdma_never_falls_back(serve, connect):
    server = serve()  # on loopback, which has no RDMA device
    with pytest.raises(RkvError, match="RDMA"):
        connect(server.url("rdma"), timeout_ms=5000)
    assert server.stat("connections_total") == 1
