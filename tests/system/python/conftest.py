"""The Python package's tests import it from the release build."""

import asyncio
import sys

import pytest

from harness import PATIENCE_S
from harness.process import BUILD

# A build with a sanitizer has no module for Python to load, so there is nothing here to run on it.
if "RKV_SANITIZE:STRING=\n" in (BUILD / "CMakeCache.txt").read_text():
    sys.path.insert(0, str(BUILD / "python"))
    # Only ./dev test backends has the hosts, and it names their folder.
    collect_ignore = [] if any("python/backends" in word for word in sys.argv) else ["backends"]
else:
    collect_ignore_glob = ["*"]


@pytest.fixture
def connect(cleanup):
    import rdmakv

    def connect(url, **options):
        return cleanup.enter_context(rdmakv.Client(url, **{"timeout": PATIENCE_S, **options}))

    return connect


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def client(server, connect):
    return connect(server.url("local"))


@pytest.fixture
def numpy():
    import numpy  # not at the top, where the lab would pay for it

    return numpy


class Awaited:
    """An AsyncClient whose calls block."""

    def __init__(self, url, cleanup):
        import rdmakv

        self.loop = asyncio.new_event_loop()
        self.client = rdmakv.AsyncClient(url, timeout=PATIENCE_S)
        cleanup.callback(self.loop.close)
        cleanup.callback(self.close)

    def __getattr__(self, name):
        call = getattr(self.client, name)
        return lambda *given, **named: self.loop.run_until_complete(call(*given, **named))


@pytest.fixture(params=["blocking", "asyncio"])
def either(request, server, client, cleanup):
    return client if request.param == "blocking" else Awaited(server.url("local"), cleanup)
