"""Real cables, several devices, IPv6, and links that stall or die."""

import json
import os

import pytest

from harness import RkvError, Status, lab, rdma_address, run, wait_until

pytestmark = pytest.mark.lab


def test_two_guests_exchange_values_around_the_mtu(serve, connect):
    server = serve()
    near, far = connect(server.url("rdma")), connect(server.url("rdma"), on_peer=True)
    # Headers and the key share the packet, so every size that might end one exactly is tried.
    sizes = [0, 1, *range(4096 - 128, 4096 + 2), 8191, 8192, 8193, 65535, 65536, 65537, 300_000]
    for writer, reader, name in ((near, far, "out"), (far, near, "back")):
        for size in sizes:
            writer.send("fill", f"{name}{size}:", 0, 1, size, 0, 1)
        assert [writer.receive().done for _ in sizes] == [1] * len(sizes)
        for size in sizes:
            reader.send("check", f"{name}{size}:", 0, 1, size, 0, 1)
        assert [size for size in sizes if reader.receive().done != 1] == []
        assert reader.stats().one_sided == len(sizes)


def test_ipv6_serves_rdma_and_tcp(serve, connect):
    server = serve(bind=os.environ["RKV_TEST_ADDR6"])
    connect(server.url("tcp"), on_peer=True).fill("tcp", 20, 5000)
    client = connect(server.url("rdma"), on_peer=True)
    client.fill("rdma", 20, 5000)
    server.freeze()
    assert client.hits("tcp", 20, 5000) == client.hits("rdma", 20, 5000) == 20


@pytest.fixture
def second_device(cleanup):
    """Its address, on a subnet of its own."""
    run("modprobe", "dummy", "numdummies=0")
    run("ip", "link", "add", "second", "up", "type", "dummy")
    cleanup.callback(run, "ip", "link", "delete", "second")
    run("ip", "address", "add", "203.0.113.1/24", "dev", "second")
    lab.add_device(lab.SECOND_DEVICE, "second")
    cleanup.callback(lab.delete_device, lab.SECOND_DEVICE)
    return "203.0.113.1"


@pytest.mark.parametrize("wildcard", [False, True])
def test_two_devices_serve_the_same_data(serve, connect, second_device, wildcard):
    addresses = [rdma_address(), second_device]
    server = serve(bind="0.0.0.0" if wildcard else ",".join(addresses), slice_size="8M")
    clients = [connect(server.url("rdma", address)) for address in addresses]
    for number, client in enumerate(clients):
        client.fill(f"from{number}:", 30, 3000)
    assert server.stat("rdma_devices") == 2
    server.freeze()
    for client in clients:
        assert client.hits("from0:", 30, 3000) == client.hits("from1:", 30, 3000) == 30


@pytest.mark.roce
def test_a_zero_copy_get_that_timed_out_never_touches_its_buffer(serve, connect, cleanup):
    def held_bytes():
        shown = run("tc", "-s", "-j", "qdisc", "show", "dev", "eth0", "root").stdout
        return json.loads(shown)[0]["backlog"]

    def shape(verb, rate):
        bucket = ("rate", rate, "burst", "300kb", "limit", "64mb")
        run("tc", "qdisc", verb, "dev", "eth0", "root", "tbf", *bucket)

    size = 2 << 20
    server = serve(heartbeat_ms=3_600_000)
    connect(server.url("local")).fill("long", 1, size)
    client = connect(server.url("rdma"), on_peer=True)
    client.ask("register", size)
    assert client.ask("get-into", b"long0", 0).whole
    assert client.stats().direct_bytes >= size * 0.9

    # The link lets the start of the value through, and then queues the rest behind a trickle.
    shape("add", "80kbit")
    cleanup.callback(run, "tc", "qdisc", "delete", "dev", "eth0", "root")
    client.set_timeout(3000)
    with pytest.raises(RkvError) as failure:
        client.ask("get-into", b"long0", 0)  # which paints the buffer as soon as the call returns
    assert failure.value.status == Status.TIMEOUT
    assert 0 < failure.value.answer.unpainted < size / 2, "the stall did not come in mid-transfer"
    assert held_bytes() > 100_000

    shape("change", "10gbit")
    client.set_timeout(60000)
    client.ping()  # its reply comes after all that was held
    wait_until(lambda: held_bytes() == 0, "the link has delivered what it held")
    assert client.ask("unpainted").unpainted == 0
    assert client.ask("get-into", b"long0", 0).whole


def test_a_writer_with_no_credits_notices_that_the_servers_host_died(serve, connect):
    def puts():
        try:
            client.put("k", "v")
        except RkvError:
            return False
        return True

    def drops():
        shown = run("tc", "-s", "-j", "qdisc", "show", "dev", "eth0", "root").stdout
        return json.loads(shown)[0]["drops"]

    server = serve()
    client = connect(server.url("rdma"), on_peer=True)
    server.freeze()
    client.set_timeout(50)
    assert not any(puts() for _ in range(20))
    client.set_timeout(60000)
    assert client.get("k") is None  # behind those, so the adapter has acknowledged them all

    # A host that dies says no goodbye. Only netem loses it: soft-RoCE sends what a full queue
    # refuses again without end, and the kernel meanwhile keeps the dead server's port.
    run("tc", "qdisc", "add", "dev", "eth0", "root", "netem", "loss", "100%")
    try:
        server.kill()
        wait_until(drops, "the kernel's goodbye is lost")
        server.start()
    finally:
        run("tc", "qdisc", "delete", "dev", "eth0", "root")
    client.set_timeout(2000)
    wait_until(puts, "a write reaches the successor")
    assert client.stats().reconnects == 1


@pytest.mark.last
def test_heartbeats_drop_a_client_whose_guest_died(serve, connect):
    server = serve(heartbeat_ms=500)
    near, far = connect(server.url("rdma")), connect(server.url("rdma"), on_peer=True)
    far.put("left", "behind")
    # Clients that are idle but alive outlast any number of them.
    wait_until(lambda: server.stat("rdma_heartbeats") >= 8, "heartbeats are sent")
    assert server.queue_pairs() == 2

    lab.on_peer(["/bin/busybox", "poweroff", "-f", "-n"])
    wait_until(lambda: server.queue_pairs() == 1, "the dead client's queue pair is gone")
    far.kill()
    assert server.stat("connections") == 2
    assert near.get("left") == b"behind"
    assert near.stats().reconnects == 0
