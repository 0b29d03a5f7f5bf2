"""Fixtures that start servers and clients, each of which must exit cleanly when its test ends."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import (  # noqa: E402
    Authority,
    Client,
    Cluster,
    Etcd,
    Guests,
    Namespaces,
    Network,
    Server,
    lab,
    ports,
    rdma_address,
)

RDMA = pytest.param("rdma", marks=pytest.mark.rdma)


def turn(item):
    """The Python client runs in pytest's own process, where librdmacm keeps each device open for
    good. Deleting one then blocks, so tests that do so come first."""
    opens_devices = item.path.parent.name == "python" and item.get_closest_marker("rdma")
    return bool(item.get_closest_marker("last")), bool(opens_devices)


def pytest_collection_modifyitems(config, items):
    left_out = {
        "campaign": "RKV_CAMPAIGN" not in os.environ,
        "helm": not shutil.which("helm"),
        "kubernetes": "RKV_KUBERNETES" not in os.environ,
        "roce": lab.DRIVER == "siw",
    }
    for mark in (mark for mark in left_out if left_out[mark]):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(mark)])
        items[:] = [item for item in items if not item.get_closest_marker(mark)]
    items.sort(key=turn)


def pytest_runtest_setup(item):
    if item.get_closest_marker("lab"):
        lab.require()


def pytest_runtest_logfinish():
    ports.release_ports()


def uses_rdma(request):
    return any(request.node.get_closest_marker(mark) for mark in ("rdma", "lab"))


@pytest.fixture(params=["local", "tcp", RDMA])
def transport(request):
    return request.param


@pytest.fixture(params=["local", RDMA])
def one_sided(request):
    """Each transport whose reads need nothing from the server."""
    return request.param


@pytest.fixture
def folder():
    """Like tmp_path, but short enough for a Unix socket, and on a real disk in the lab."""
    with tempfile.TemporaryDirectory(dir="/scratch" if "RKV_LAB" in os.environ else None) as name:
        yield Path(name)


@pytest.fixture
def cleanup(folder):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(request, folder, cleanup):
    """serve(memory="4M", ...) gives a running Server; with start=False, one that is yet to start.

    In a test marked rdma or lab, it listens on the RDMA device's address."""
    numbers = itertools.count()

    def finish(server):
        if server.log_path.exists():
            print(f"--- {' '.join(server.command())}\n{server.log[-4000:]}")
        server.stop()

    def serve(start=True, **options):
        if uses_rdma(request):
            options = {"bind": rdma_address(), "insecure": True, **options}
        server = Server(folder / str(next(numbers)), **options)
        cleanup.callback(finish, server)
        return server.start() if start else server

    return serve


@pytest.fixture
def connect(cleanup):
    """connect(server.url(transport), ...) gives a Client, or raises RkvError."""

    def connect(url, **options):
        client = Client(url, **options)
        cleanup.callback(client.close)
        return client

    return connect


@pytest.fixture
def attach(cleanup):
    """attach(cluster, transport, ...) gives a Client, as cluster.connect() does."""

    def attach(cluster, *arguments, **options):
        client = cluster.connect(*arguments, **options)
        cleanup.callback(client.close)
        return client

    return attach


@pytest.fixture
def authority(folder):
    """serve(**authority.issue("server").options) gives a server with TLS."""
    return Authority(folder / "authority")


@pytest.fixture
def second_rail(cleanup):
    """A device on the second cable of each guest. Gives this one's address there."""
    for on_peer in (False, True):
        lab.add_device(lab.SECOND_DEVICE, "eth2", on_peer)
        cleanup.callback(lab.delete_device, lab.SECOND_DEVICE, on_peer)
    return os.environ["RKV_TEST_ADDR2"]


@pytest.fixture
def namespaces(cleanup):
    """A network whose hosts can be parted: make_cluster(network=namespaces)."""
    network = Namespaces()
    cleanup.callback(network.close)
    return network


@pytest.fixture
def guests(cleanup):
    """The same of the lab's two guests: cluster.add_member(on=guests.peer)."""
    network = Guests()
    cleanup.callback(network.close)
    return network


@pytest.fixture
def make_etcd(request, folder, cleanup):
    """make_etcd(3, tls=True, auth=True) gives a running Etcd; by default one member, on loopback.

    In a test marked rdma or lab, it is on the RDMA device's address."""
    numbers = itertools.count()

    def make_etcd(members=1, **options):
        if uses_rdma(request) and not options.get("network"):
            options["network"] = Network(rdma_address())
        if "RKV_LAB" in os.environ and members > 1:
            options.setdefault("election_ms", 2000)
        etcd = Etcd(folder / f"etcd{next(numbers)}", members, **options)
        cleanup.callback(etcd.kill)
        return etcd.start()

    return make_etcd


@pytest.fixture
def make_cluster(request, folder, cleanup, make_etcd):
    """make_cluster(shards=2, replicas=1, memory="8M") gives a Cluster that has settled.

    With create=False its servers are still spares. With no `etcd` it gets one of its own.
    A lease of None is the product's default."""
    numbers = itertools.count()
    short_ms = 3000 if "RKV_LAB" in os.environ else 1000
    failed_before = request.session.testsfailed

    def finish(cluster):
        if request.session.testsfailed > failed_before:
            print(cluster.logs())
        cluster.stop()

    def make_cluster(
        shards=1, replicas=0, *, create=True, lease_ms=short_ms, etcd=None, network=None, **options
    ):
        etcd = etcd or make_etcd(network=network)
        cluster = Cluster(folder / f"cluster{next(numbers)}", etcd, **options)
        cleanup.callback(finish, cluster)
        for _ in range(shards * (1 + replicas)):
            cluster.add_member()
        return cluster.create(replicas, lease_ms) if create else cluster

    return make_cluster
