"""The tools' tests share the fixtures of the end-to-end tests."""

import runpy
from pathlib import Path

import pytest

shared = runpy.run_path(str(Path(__file__).parents[1] / "e2e/conftest.py"))
folder, cleanup, serve, transport = (
    shared[name] for name in ("folder", "cleanup", "serve", "transport")
)
make_etcd, make_cluster = shared["make_etcd"], shared["make_cluster"]

from harness import kvctl  # noqa: E402


class Ctl:
    """ctl("get", "key") gives standard output, and requires the exit status."""

    def __init__(self, server):
        self.server = server
        self.url = server.url("local")

    def __call__(self, *words, stdin=b"", status=0):
        done = kvctl(self.url, *words, stdin=stdin)
        assert done.returncode == status, done.stderr
        self.stderr = done.stderr.decode()
        return done.stdout

    def error(self, *words, stdin=b""):
        self(*words, stdin=stdin, status=2)
        return self.stderr


@pytest.fixture
def ctl_for(serve):
    return lambda **options: Ctl(serve(**options))


@pytest.fixture
def ctl(ctl_for):
    return ctl_for()
