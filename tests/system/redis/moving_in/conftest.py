"""A real Redis to take keys from, and a server to bring them to."""

import itertools
import os

import pytest
from sources import Redis, Target

SOURCE_SERVER = os.environ.get("RKV_SOURCE_SERVER", "redis-server")


@pytest.fixture(autouse=True)
def no_password_from_outside(monkeypatch):
    monkeypatch.delenv("REDISCLI_AUTH", raising=False)


@pytest.fixture
def real_redis(folder, cleanup):
    numbers = itertools.count()

    def real_redis(**settings):
        redis = Redis(folder / f"redis{next(numbers)}", SOURCE_SERVER, **settings)
        cleanup.callback(redis.kill)
        return redis

    return real_redis


@pytest.fixture
def target_for(serve_resp, cleanup):
    def target_for(**options):
        server = serve_resp(**options)
        target = Target(server, server.resp_port)
        cleanup.callback(target.close)
        return target

    return target_for


@pytest.fixture
def target(target_for):
    return target_for()
