"""Each common mistake gets an error that names its cause and its fix, and costs no data."""

import re

import pytest

from harness import RkvError, Status, kvctl, lab, rdma_address

MIB = 1 << 20


def test_a_full_arena_refuses_writes_until_there_is_room(serve, connect, transport):
    server = serve(memory="4M", when_full="refuse")
    client = connect(server.url(transport))
    with pytest.raises(RkvError) as failure:
        client.fill("key", 500, 20000, batch=1)
    assert failure.value.status == Status.FULL
    assert "--memory" in failure.value.message
    stored = failure.value.answer.done
    assert stored > 50
    assert client.hits("key", stored + 1, 20000) == stored

    assert client.erase("key", 20) == 20
    client.fill("new", 10, 20000)
    assert client.hits("key", stored - 20, 20000, first=20) == stored - 20


def test_a_bad_key_is_refused_with_the_limits(serve, connect, transport):
    client = connect(serve().url(transport))
    longest = bytes(range(256)) * 16
    client.put(longest, "kept")
    for key in (b"", longest + b"!"):
        for call in (client.get, client.delete, lambda key: client.put(key, "value")):
            with pytest.raises(RkvError, match="4096") as failure:
                call(key)
            assert failure.value.status == Status.INVALID
    assert client.get(longest) == b"kept"
    assert client.stats().reconnects == 0


@pytest.mark.parametrize("kind", ["local", "tcp"])
def test_an_absent_server_is_named(serve, kind):
    server = serve(start=False)
    done = kvctl(server.url(kind), "--timeout", "1s", "ping")
    assert done.returncode == 2
    assert server.url(kind).split("://")[1] in done.stderr.decode()


def test_a_port_in_use_names_the_flag(serve, connect, transport):
    first = serve()
    connect(first.url(transport)).put("key", "kept")
    log = serve(start=False, port=first.port).find_address_taken()
    assert str(first.port) in log and "in use" in log and "--port" in log
    assert connect(first.url(transport)).get("key") == b"kept"


def test_a_socket_in_use_is_left_to_its_server(serve, connect):
    first = serve()
    connect(first.url("local")).put("key", "kept")
    log = serve(start=False, socket=first.socket_path).fail_to_start()  # with its whole wait
    assert str(first.socket_path) in log and "--socket" in log
    assert connect(first.url("local")).get("key") == b"kept"


@pytest.fixture
def no_device(cleanup):
    lab.delete_device(lab.DEVICE)
    cleanup.callback(lab.add_device, lab.DEVICE, "eth0")


@pytest.mark.lab
def test_with_no_device_both_sides_say_how_to_get_one(serve, connect, no_device):
    server = serve()
    assert "no RDMA device" in server.log and "rdma link add" in server.log
    connect(server.url("local")).put("key", "kept")
    with pytest.raises(RkvError, match="no RDMA device") as failure:
        connect(server.url("rdma"))
    assert re.search("rdma link add|tcp://", failure.value.message)
    assert connect(server.url("tcp")).get("key") == b"kept"


@pytest.mark.lab
def test_a_default_client_fits_the_default_memlock_limit(serve, connect):
    client = connect(serve().url("rdma"), prefix=lab.as_nobody(8 * MIB))
    client.fill("short", 1000, 100, batch=1000)
    client.fill("long", 1, 3 * MIB)
    assert client.hits("short", 1000, 100, batch=1000) == 1000
    assert client.hits("long", 1, 3 * MIB) == 1

    with pytest.raises(RkvError, match="ulimit -l") as failure:
        client.ask("register", 16 * MIB)
    assert failure.value.status == Status.NO_RESOURCES
    assert client.hits("short", 10, 100) == 10


@pytest.mark.lab
def test_a_client_with_too_low_a_memlock_limit_is_told_the_fix(serve, connect):
    server = serve()
    other = connect(server.url("rdma"))
    other.put("key", "kept")
    with pytest.raises(RkvError, match="ulimit -l") as failure:
        connect(server.url("rdma"), prefix=lab.as_nobody(64 << 10))
    assert failure.value.status == Status.NO_RESOURCES
    assert other.get("key") == b"kept"


@pytest.mark.lab
def test_a_server_with_too_low_a_memlock_limit_tells_the_fix(serve, connect):
    server = serve(start=False, prefix=lab.as_nobody(8 * MIB), bind=rdma_address())
    log = server.fail_to_start()
    assert "memlock" in log and "ulimit -l" in log

    server.prefix = lab.as_nobody(64 * MIB)
    client = connect(server.start().url("rdma"))
    client.put("key", "served")
    assert client.get("key") == b"served"
