"""A server with kvctl at hand."""

import pytest

from harness import kvctl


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
