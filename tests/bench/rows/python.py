"""The Python package, beside redis-py and the C library."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from model import MIB, BenchError, Host, Row, Samples, Setting, Target, alternate
from programs import (
    ROOT,
    dialogue,
    figures,
    free_port,
    kvserver,
    redis,
    redis_over_tcp,
    valkey_program,
)


def time_us(work: str, side: str, address: str, keys: int, calls: int) -> float:
    python = os.environ.get("RKV_BENCH_PYTHON", sys.executable)  # one that has redis-py
    driver = ROOT / "tests/bench/baselines/python_load.py"
    package = f"PYTHONPATH={ROOT / 'build/python'}"
    return figures("env", package, python, driver, work, side, address, keys, calls)["us"]


def beside_redis(setting: Setting, work: str, keys: int, ours: int, theirs: int) -> Samples:
    with kvserver(memory="256M") as server, redis(setting) as peer:
        return alternate(
            setting.runs(),
            lambda: time_us(work, "rdmakv", server.url, keys, ours),
            lambda: time_us(work, "redis", peer.endpoint, keys, theirs),
        )


def short_get(setting: Setting) -> Samples:
    return beside_redis(
        setting, "get", *setting.size((100_000, 2_000_000, 30_000), (1000, 10_000, 500))
    )


def embeddings(setting: Setting) -> Samples:
    return beside_redis(setting, "rows", *setting.size((20_000, 500, 100), (2000, 10, 3)))


def long_get(setting: Setting) -> Samples:
    size, keys, calls = 32 * MIB, 4, setting.size(60, 4)
    work = {"keys": keys, "value_size": size}
    with kvserver(memory="384M") as server:
        server.bench(**work, ops=0)
        return alternate(
            setting.runs(),
            lambda: size / time_us("long", "rdmakv", server.url, keys, calls),
            lambda: size / server.gets(**work, ops=calls, warmup=16, register=True)["p50_us"],
        )


def feast_driver(
    setting: Setting, side: str, address: str
) -> AbstractContextManager[Callable[[str], str]]:
    python = os.environ.get("RKV_FEAST_PYTHON")
    if not python:
        raise BenchError("it needs $RKV_FEAST_PYTHON, which ./dev bench sets")
    folder = setting.folder / side
    folder.mkdir()
    driver = ROOT / "tests/bench/baselines/feast_load.py"
    command = ["env", f"PYTHONPATH={ROOT / 'build/python'}", python, driver, side, address, folder]
    return dialogue(f"Feast on {side}", *command, setting.size(5000, 500), mark="ms ")


def feast(setting: Setting) -> Samples:
    """Feast's Redis store takes a host and a port, so both sides use TCP."""
    port, calls = free_port(), setting.size("9", "1")
    with (
        kvserver(memory="256M", port=port),
        redis_over_tcp(Host(), valkey_program()) as peer,
        feast_driver(setting, "rdmakv", f"tcp://127.0.0.1:{port}") as ours,
        feast_driver(setting, "redis", peer.endpoint) as theirs,
    ):
        for warm_up in (ours, theirs):
            warm_up("1")
        return alternate(setting.runs(), lambda: float(ours(calls)), lambda: float(theirs(calls)))


ROWS = [
    Row(
        "python-get",
        "Python, local get of 64 B, 100,000 keys, mean",
        "µs",
        "redis-py with hiredis, Unix socket",
        Target("speedup", "at least", 30),
        short_get,
    ),
    Row(
        "python-embeddings",
        "Python, 1,000 of 20,000 embeddings of 3 KiB into one array, median",
        "µs",
        "redis-py's `MGET` and one join",
        Target("speedup", "at least", 10),
        embeddings,
    ),
    Row(
        "python-get-long",
        "Python, local 32 MiB `get_into`, median",
        "MB/s",
        "the C library",
        Target("ratio", "at least", 0.9),
        long_get,
    ),
    Row(
        "python-feast",
        "Feast's `get_online_features`, 500 entities by 90 features, over TCP, median",
        "ms",
        "Feast's Redis store on Valkey, with hiredis",
        Target("speedup", "at least", 3),
        feast,
    ),
]
