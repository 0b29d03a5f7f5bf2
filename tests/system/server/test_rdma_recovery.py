"""RDMA comes back with no restart, after its device or its address has gone."""

import os
import urllib.error
import urllib.request

import pytest

from harness import RkvError, eventually, free_port, lab, program, run, wait_until

pytestmark = pytest.mark.lab


def readiness(server, host):
    try:
        with urllib.request.urlopen(f"http://{host}:{server.options['metrics_port']}/readyz"):
            return "ready"
    except urllib.error.HTTPError as refusal:
        return refusal.read().decode()


def comes_to_use(client, transport):
    def does():
        assert eventually(client.get, "key") == b"kept"
        return client.stats().transport == transport

    wait_until(does, f"the client uses {transport}")


def test_the_servers_device_is_removed_and_added_again(serve, connect, second_rail):
    server = serve(bind=second_rail, metrics_port=free_port(), memory="8M")
    best, strict = (connect(server.url(scheme), on_peer=True) for scheme in ("rkv", "rdma"))
    best.put("key", "kept")
    assert best.stats().transport == "rdma"

    lab.delete_device(lab.SECOND_DEVICE)
    wait_until(
        lambda: "its device was removed" in readiness(server, second_rail), "it is not ready"
    )
    comes_to_use(best, "tcp")
    doctor = run(program("kvctl"), "doctor", server.url("rkv"), check=False).stdout
    assert "RDMA is down: no longer serving" in doctor

    lab.add_device(lab.SECOND_DEVICE, "eth2")
    wait_until(lambda: readiness(server, second_rail) == "ready", "it is ready again")
    comes_to_use(best, "rdma")
    comes_to_use(strict, "rdma")
    server.freeze()
    assert best.get("key") == b"kept"


def test_the_clients_device_is_removed_and_added_again(serve, connect, second_rail):
    server = serve(bind=second_rail, memory="8M")
    client = connect(server.url("rkv"), on_peer=True)
    client.ask("register", 1 << 20)
    client.put("key", "kept")
    # A software device goes only once nobody has it open, and a client lets go in its next call.
    removal = lab.on_peer(["rdma", "link", "delete", lab.SECOND_DEVICE])
    comes_to_use(client, "tcp")
    assert removal.finish() == ""

    lab.add_device(lab.SECOND_DEVICE, "eth2", on_peer=True)
    comes_to_use(client, "rdma")
    client.ask("put-from", b"long", 0)
    assert client.ask("get-into", b"long", 0).whole
    assert client.stats().direct_bytes > 0


def test_the_servers_address_goes_and_comes_back(serve, connect, second_rail, cleanup):
    server = serve(bind=f"127.0.0.1,{second_rail}", metrics_port=free_port(), memory="8M")
    address = [f"{second_rail}/24", "dev", "eth2"]
    run("ip", "address", "delete", *address)
    cleanup.callback(run, "ip", "address", "replace", *address)
    cause = "no RDMA device has that address"
    wait_until(lambda: cause in readiness(server, "127.0.0.1"), "it is not ready")
    run("ip", "address", "add", *address)
    wait_until(lambda: readiness(server, "127.0.0.1") == "ready", "it is ready again")
    connect(server.url("rdma", second_rail), on_peer=True).put("key", "value")


def test_a_device_and_an_address_that_come_later_are_served(serve, connect, cleanup):
    first, second = os.environ["RKV_TEST_ADDR2"], "198.18.0.77"
    server = serve(bind="0.0.0.0", memory="8M")
    connect(server.url("local")).put("key", "kept")
    lab.add_device(lab.SECOND_DEVICE, "eth2")
    cleanup.callback(lab.delete_device, lab.SECOND_DEVICE)
    cleanup.callback(server.stop)

    def serves(address):
        try:
            client = connect(server.url("rdma", address), timeout_ms=5000)
        except RkvError:
            return False
        assert client.get("key") == b"kept"
        client.close()
        return True

    wait_until(lambda: serves(first), "the new device is served")
    run("ip", "address", "delete", f"{first}/24", "dev", "eth2")
    cleanup.callback(run, "ip", "address", "add", f"{first}/24", "dev", "eth2")
    run("ip", "address", "add", f"{second}/24", "dev", "eth2")
    cleanup.callback(run, "ip", "address", "delete", f"{second}/24", "dev", "eth2")
    wait_until(lambda: serves(second), "the new address is served")
    assert f"no longer serving rdma://{first}" in server.log
