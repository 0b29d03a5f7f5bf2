"""Lua scripts under redis-benchmark, beside Valkey."""

import csv
from functools import partial

from model import BenchError, Row, Samples, Setting, Target, alternate
from programs import REDIS_READY, daemon, flags, free_port, kvserver, run, valkey_program

KEYS = 100_000

# The fixed window of a rate limiter.
SCRIPT = """
local count = redis.call('incrby', KEYS[1], ARGV[2])
if count == tonumber(ARGV[2]) then redis.call('expire', KEYS[1], ARGV[1]) end
return count
"""


def requests_per_s(port: int, requests: int) -> float:
    name = run("redis-cli", "-p", port, "script", "load", SCRIPT).strip()
    words = ["evalsha", name, 1, "window:__rand_int__", 3600, 1]
    if not (reply := run("redis-cli", "-p", port, *words).strip()).isdigit():
        raise BenchError(f"the script answered {reply!r}")
    options = ["-c", 50, "-P", 32, "-n", requests, "-r", KEYS, "--csv"]
    output = run("redis-benchmark", "-p", port, *options, *words)
    return float(next(csv.DictReader(output.splitlines()))["rps"])


def against_valkey(setting: Setting) -> Samples:
    ours, theirs = free_port(), free_port()
    options = {"dir": setting.folder, "save": "", "bind": "127.0.0.1", "port": theirs}
    requests = setting.size(1_000_000, 5000)
    with kvserver(resp_port=ours), daemon(REDIS_READY, valkey_program(), *flags(options)):
        for port in (ours, theirs):
            requests_per_s(port, requests)
        return alternate(
            setting.runs(),
            partial(requests_per_s, ours, requests),
            partial(requests_per_s, theirs, requests),
        )


ROWS = [
    Row(
        "resp-evalsha-pipelined",
        "redis-benchmark EVALSHA of a rate limiter, 50 clients, pipelines of 32",
        "ops/s",
        "Valkey",
        Target("ratio", "at least", 1),
        against_valkey,
    )
]
