"""Servers with a Redis port, and clients that talk to it."""

import os
from pathlib import Path

import pytest
from talk import Talk

from harness import free_port, run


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
