"""Servers with a Redis port, on top of the fixtures of the end-to-end tests."""

import os
import runpy
from pathlib import Path

import pytest

shared = runpy.run_path(str(Path(__file__).parents[1] / "e2e/conftest.py"))
folder, cleanup, connect = (shared[name] for name in ("folder", "cleanup", "connect"))
serve, one_sided = shared["serve"], shared["one_sided"]
make_etcd, make_cluster = shared["make_etcd"], shared["make_cluster"]

from talk import Talk  # noqa: E402

from harness import free_port, run  # noqa: E402


@pytest.fixture
def serve_resp(serve):
    """Like serve(), and the server has resp_port."""

    def serve_resp(**options):
        options.setdefault("resp_port", free_port())
        server = serve(**{"poll_us": 0, **options})
        server.resp_port = options["resp_port"]
        return server

    return serve_resp


@pytest.fixture
def talk(cleanup):
    return lambda server: cleanup.enter_context(Talk(server.resp_port, server.host))


@pytest.fixture
def client_command():
    """That of a script of clients/, with the libraries that ./dev test has installed."""
    assert "RKV_REDIS_CLIENTS" in os.environ, "this test needs Redis clients; use ./dev test"
    installed, scripts = Path(os.environ["RKV_REDIS_CLIENTS"]), Path(__file__).parent / "clients"
    commands = {
        "redis-py": [installed / "bin/python", scripts / "with_redis_py.py"],
        "ioredis": [
            "env",
            f"NODE_PATH={installed}/node_modules",
            "node",
            scripts / "with_ioredis.js",
        ],
    }
    return commands.get


@pytest.fixture
def run_client(client_command):
    return lambda library, *words: run(*client_command(library), *words)
