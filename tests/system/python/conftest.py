"""The Python package's tests import it from the release build."""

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
