"""Fixtures that start servers and clients, each of which must exit cleanly when its test ends."""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Client, Server, lab, rdma_address  # noqa: E402

RDMA = pytest.param("rdma", marks=pytest.mark.rdma)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("lab"):
        lab.require()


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
        if any(request.node.get_closest_marker(mark) for mark in ("rdma", "lab")):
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
