"""Uses a library that relies on scripts, at its defaults: with_libraries.py NAME PORT."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

THREADS = 8


def in_threads(work: Callable[[], list[int]]) -> list[int]:
    with ThreadPoolExecutor(THREADS) as pool:
        running = [pool.submit(work) for _ in range(THREADS)]
        return sorted(number for one in running for number in one.result())


def django_redis(url: str) -> None:
    backend = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}
    import_module("django.conf").settings.configure(CACHES={"default": backend})
    cache = import_module("django.core.cache").cache
    cache.set("count", 0, timeout=3600)
    counts = in_threads(lambda: [cache.incr("count") for _ in range(125)])
    assert counts == list(range(1, 1001))
    assert cache.decr("count", 10) == 990 and 0 < cache.ttl("count") <= 3600
    try:
        cache.incr("absent")
    except ValueError:
        assert not cache.has_key("absent")
    else:
        raise AssertionError("it counted a key that does not exist")
    cache.set_many({"a": {"nested": [1, 2]}, "b": "text"})
    assert cache.get_many(["a", "b", "c"]) == {"a": {"nested": [1, 2]}, "b": "text"}
    with cache.lock("guard"):
        assert not cache.lock("guard").acquire(blocking=False)
    assert cache.lock("guard").acquire(blocking=False)


def lock(url: str) -> None:
    redis = import_module("redis")
    client = redis.Redis.from_url(url)
    inside = threading.Lock()

    def count() -> list[int]:
        seen = []
        for _ in range(3):
            with client.lock("turn"):
                assert inside.acquire(blocking=False), "two threads have the lock"
                seen.append(int(client.get("count") or 0) + 1)
                client.set("count", seen[-1])
                inside.release()
        return seen

    assert in_threads(count) == list(range(1, 3 * THREADS + 1))
    assert not client.exists("turn")

    mine = client.lock("lease", timeout=1000)
    assert mine.acquire() and mine.extend(5000) and 5_000_000 < client.pttl("lease") <= 6_000_000
    assert mine.reacquire() and client.pttl("lease") <= 1_000_000
    client.set("lease", "another's")
    try:
        mine.release()
    except redis.exceptions.LockNotOwnedError:
        assert client.get("lease") == b"another's"
    else:
        raise AssertionError("it released another's lock")


def flask_limiter(url: str) -> None:
    app = import_module("flask").Flask("limited")
    limiter = import_module("flask_limiter").Limiter(lambda: "visitor", app=app, storage_uri=url)
    app.add_url_rule("/", "page", limiter.limit("50 per hour")(lambda: "page"))
    statuses = in_threads(lambda: [app.test_client().get("/").status_code for _ in range(10)])
    assert statuses == [200] * 50 + [429] * 30
    client = import_module("redis").Redis.from_url(url)
    (key,) = client.keys()
    assert client.get(key) == b"80" and 0 < client.ttl(key) <= 3600


if __name__ == "__main__":
    uses = {"django-redis": django_redis, "lock": lock, "flask-limiter": flask_limiter}
    uses[sys.argv[1]](f"redis://127.0.0.1:{sys.argv[2]}")
