"""with_redis_py.py single|cluster|follow|sentinel PORT[,PORT...]: redis-py at its defaults."""

import contextlib
import itertools
import select
import sys
from typing import Any

import redis  # type: ignore


def single(port: int) -> None:
    client = redis.Redis(host="127.0.0.1", port=port, client_name="tester")
    assert client.set("k", "v", ex=1000)
    assert client.set("k", "w", get=True, keepttl=True) == b"v"
    assert 0 < client.ttl("k") <= 1000
    assert client.mset({"a": 1, "b": 2})
    assert client.mget("a", "b", "c") == [b"1", b"2", None]
    assert client.incrbyfloat("a", 0.5) == 1.5
    assert client.pipeline().incr("b").get("b").delete("k").execute() == [3, b"3", 1]
    assert sorted(client.scan_iter()) == [b"a", b"b"]
    assert client.info()["db0"]["keys"] == client.dbsize() == 2
    assert client.config_get("save") == {"save": ""}
    assert client.client_getname() in ("tester", b"tester")
    assert [entry["name"] for entry in client.client_list()] == ["tester"]
    assert client.client_info()["lib-name"].startswith("redis-py")
    assert client.command()["mset"]["step_count"] == 2
    with client.pipeline() as pipeline:
        pipeline.watch("b")
        client.incr("b")
        pipeline.multi()
        with contextlib.suppress(redis.WatchError):
            pipeline.set("b", 0).execute()
    assert client.get("b") == b"4"
    pipeline, value = client.pipeline(transaction=False), bytes(1_000_000)
    for _ in range(40):
        pipeline.set("long", value).get("long")
    assert pipeline.execute() == [True, value] * 40


def cluster(port: int) -> None:
    client = redis.RedisCluster(host="127.0.0.1", port=port)
    values = {f"py{i}": b"%d" % i for i in range(50)}
    for key, value in values.items():
        client.set(key, value)
    assert client.mget_nonatomic(list(values)) == list(values.values())
    assert len(list(client.scan_iter("py*"))) == len(values)


def keep_writing(client: Any, prefix: str) -> None:
    """Writes new keys. For each line of input it checks them all, and prints the errors since."""
    written, errors = [], set()
    for number in itertools.count():
        try:
            client.set(f"{prefix}{number}", number)
            written.append(number)
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            errors.add(repr(error))
        if select.select([sys.stdin], [], [], 0.005)[0]:
            if not sys.stdin.readline():
                return
            assert written
            assert [int(client.get(f"{prefix}{n}")) for n in written] == written
            print("checked", *errors, flush=True)
            errors.clear()


def follow(port: int) -> None:
    keep_writing(redis.RedisCluster(host="127.0.0.1", port=port), "py")


def sentinel(*ports: int) -> None:
    sentinels = redis.Sentinel([("127.0.0.1", port) for port in ports])
    assert len(sentinels.discover_slaves("default")) == len(ports) - 1
    keep_writing(sentinels.master_for("default", db=1), "py")


modes: dict[str, Any] = {
    "single": single,
    "cluster": cluster,
    "follow": follow,
    "sentinel": sentinel,
}
modes[sys.argv[1]](*map(int, sys.argv[2].split(",")))
