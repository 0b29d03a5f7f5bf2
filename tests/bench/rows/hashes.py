"""Hashes: on the Redis port and through the library, beside Valkey; and building a large one."""

import csv
import tempfile
import time
from functools import partial

from model import BenchError, Row, Samples, Setting, Target, alternate
from programs import (
    BASELINES,
    REDIS_READY,
    daemon,
    figures,
    flags,
    free_port,
    kvserver,
    run,
    valkey,
    valkey_program,
)

KEYS = 100_000
NAMES = [f"field{i}" for i in range(10)]
COMMANDS = {
    "hset": ["HSET", "key:__rand_int__", *(word for name in NAMES for word in (name, "v" * 16))],
    "hmget": ["HMGET", "key:__rand_int__", *NAMES],
}


def requests_per_s(port: int, command: str, requests: int) -> float:
    options = ["-c", 50, "-P", 32, "-n", requests, "-r", KEYS]
    output = run("redis-benchmark", "-p", port, "--csv", *options, *COMMANDS[command])
    return float(next(csv.DictReader(output.splitlines()))["rps"])


def pipelined(command: str, setting: Setting) -> Samples:
    ours, theirs = free_port(), free_port()
    options = {"dir": setting.folder, "save": "", "bind": "127.0.0.1", "port": theirs}
    requests = setting.size(300_000, 5000)
    with kvserver(resp_port=ours), daemon(REDIS_READY, valkey_program(), *flags(options)):
        # Ten random writes for each key leave hardly any to miss.
        for port in (ours, theirs):
            requests_per_s(port, "hset", setting.size(10 * KEYS, 5000))
        return alternate(
            setting.runs(),
            partial(requests_per_s, ours, command, requests),
            partial(requests_per_s, theirs, command, requests),
        )


def local_read(setting: Setting) -> Samples:
    keys = setting.size(KEYS, 2000)

    def median_us(endpoint: str, work: str = "get") -> float:
        return figures(BASELINES / "hash_load", endpoint, work, keys, 500)["p50_us"]

    with kvserver(memory="256M") as server, valkey(setting) as peer:
        for endpoint in (server.url, peer.endpoint):
            median_us(endpoint, "load")
        return alternate(
            setting.runs(), partial(median_us, server.url), partial(median_us, peer.endpoint)
        )


def building(setting: Setting) -> Samples:
    """One HSET for each field, in one pipeline."""
    fields = setting.size(100_000, 5000)

    def us_per_field(count: int) -> float:
        lines = "".join(f"HSET h field{i} {i:016}\r\n" for i in range(count))
        port = free_port()
        with (
            tempfile.TemporaryDirectory(dir=setting.folder) as data,
            kvserver(resp_port=port, durability="sync", data_dir=data),
        ):
            start = time.monotonic()
            run("redis-cli", "-p", port, "--pipe", given=lines)
            seconds = time.monotonic() - start
            if int(run("redis-cli", "-p", port, "HLEN", "h")) != count:
                raise BenchError("the hash lacks fields")
        return 1e6 * seconds / count

    return alternate(
        setting.runs(), partial(us_per_field, fields), partial(us_per_field, fields // 10)
    )


ROWS = [
    *(
        Row(
            f"hash-{command}",
            f"redis-benchmark {command.upper()} of 10 fields, 50 clients, pipelines of 32",
            "ops/s",
            "Valkey",
            Target("ratio", "at least", 1),
            partial(pipelined, command),
        )
        for command in COMMANDS
    ),
    Row(
        "hash-local-get",
        "Local read of a hash of 10 fields, median",
        "µs",
        "Valkey's HGETALL",
        Target("speedup", "at least", 30),
        local_read,
    ),
    Row(
        "hash-building",
        "A synced HSET, in building a hash of 100,000 fields",
        "µs",
        "of 10,000",
        Target("ratio", "at most", 1.2),
        building,
    ),
]
