"""The Python package's tests import it from the release build, and share the e2e fixtures."""

import runpy
import sys
from pathlib import Path

import pytest

shared = runpy.run_path(str(Path(__file__).parents[1] / "e2e/conftest.py"))
folder, cleanup, serve, transport = (
    shared[name] for name in ("folder", "cleanup", "serve", "transport")
)
one_sided, make_etcd, make_cluster = (
    shared[name] for name in ("one_sided", "make_etcd", "make_cluster")
)

from harness import PATIENCE_S  # noqa: E402
from harness.process import BUILD  # noqa: E402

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
