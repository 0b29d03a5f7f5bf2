"""The Redis port under redis-benchmark, beside Valkey; and what idle connections cost."""

import csv
import resource
import socket
from contextlib import ExitStack
from functools import partial

from model import MIB, VALUE_BYTES, BenchError, Row, Samples, Setting, Target, alternate
from programs import (
    DEADLINE_S,
    REDIS_READY,
    daemon,
    flags,
    free_port,
    kvserver,
    run,
    status_bytes,
    valkey_program,
)

KEYS = 1_000_000


def requests_per_s(port: int, command: str, pipeline: int, requests: int) -> float:
    options = ["-t", command, "-c", 50, "-P", pipeline, "-n", requests, "-r", KEYS]
    output = run("redis-benchmark", "-p", port, "-d", VALUE_BYTES, "--csv", *options)
    return float(next(csv.DictReader(output.splitlines()))["rps"])


def against_valkey(command: str, pipeline: int, setting: Setting) -> Samples:
    ours, theirs = free_port(), free_port()
    options = {"dir": setting.folder, "save": "", "bind": "127.0.0.1", "port": theirs}
    requests = setting.size(50_000 if pipeline == 1 else 1_000_000, 5000)
    with kvserver(resp_port=ours), daemon(REDIS_READY, valkey_program(), *flags(options)):
        # Ten random writes for each key leave hardly any to miss.
        for port in (ours, theirs):
            requests_per_s(port, "set", 32, setting.size(10 * KEYS, 5000))
        return alternate(
            setting.runs(),
            partial(requests_per_s, ours, command, pipeline, requests),
            partial(requests_per_s, theirs, command, pipeline, requests),
        )


def resident_mib(pid: int) -> float:
    return status_bytes(pid, "VmRSS") / MIB


def idle_connections(setting: Setting) -> Samples:
    port, most = free_port(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with kvserver(resp_port=port) as server, ExitStack() as connections:
        before = resident_mib(server.pid)
        for _ in range(setting.size(10_000, 200)):
            connection = socket.create_connection(("127.0.0.1", port), DEADLINE_S)
            connections.enter_context(connection).sendall(b"PING\r\n")
            if (reply := connection.recv(100)) != b"+PONG\r\n":
                raise BenchError(f"a PING was answered with {reply!r}")
        grown = resident_mib(server.pid) - before
    return Samples([grown], note="the server's resident memory, without the kernel's sockets")


ROWS = [
    Row(
        f"resp-{command}{suffix}",
        f"redis-benchmark {command.upper()}, 50 clients{detail}",
        "ops/s",
        "Valkey",
        Target("ratio", "at least", 1 if pipeline == 1 else 1.3),
        partial(against_valkey, command, pipeline),
    )
    for pipeline, suffix, detail in ((1, "", ""), (32, "-pipelined", ", pipelines of 32"))
    for command in ("get", "set")
] + [
    Row(
        "resp-idle",
        "10,000 idle Redis connections",
        "MiB",
        "",
        Target("figure", "under", 100),
        idle_connections,
        counted=True,
    )
]
