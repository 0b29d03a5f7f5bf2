"""The processor time of a server with nothing to do, and of a client that waits for an answer."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from model import BenchError, Row, Samples, Setting, Target
from programs import BIN, DEADLINE_S, Server, cpu_seconds, kvserver


def core_percent(pid: int, setting: Setting) -> list[float]:
    """Over windows that each span a heartbeat, which a median would otherwise drop."""
    time.sleep(0.2)
    shares = []
    for _ in range(setting.runs(2)):
        used, start = cpu_seconds(pid), time.monotonic()
        time.sleep(setting.size(5, 0.5))
        shares.append(100 * (cpu_seconds(pid) - used) / (time.monotonic() - start))
    return shares


@contextmanager
def connected_client(server: Server) -> Iterator[tuple[int, IO[bytes], IO[bytes]]]:
    command = [str(BIN / "kvctl"), "-s", server.url, "--timeout", f"{DEADLINE_S}s"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as ctl:
        assert ctl.stdin and ctl.stdout
        try:
            ctl.stdin.write(b"put key value\n")
            if (answer := ctl.stdout.readline()) != b"ok\n":
                raise BenchError(f"kvctl answered a put with {answer!r}")
            yield ctl.pid, ctl.stdin, ctl.stdout
        finally:
            ctl.kill()


def idle_server(setting: Setting) -> Samples:
    options = {"memory": "32M", "durability": "sync", "data_dir": setting.folder / "data"}
    with kvserver(setting.rdma_address, **options) as server, connected_client(server):
        return Samples(core_percent(server.pid, setting))


def blocked_client(setting: Setting) -> Samples:
    with (
        kvserver(setting.rdma_address, memory="32M") as server,
        connected_client(server) as (pid, commands, answers),
    ):
        os.kill(server.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        commands.write(b"put key value\n")
        shares = core_percent(pid, setting)
        if select.select([answers], [], [], 0)[0]:
            raise BenchError(f"the client did not stay blocked: {answers.readline()!r}")
        return Samples(shares)


UNIT, TARGET = "% of a core", Target("figure", "under", 1)
ROWS = [
    Row("idle-server", "Idle server with a local client", UNIT, "", TARGET, idle_server),
    Row("idle-client", "Local client, blocked in a PUT", UNIT, "", TARGET, blocked_client),
    Row("idle-server-rdma", "Idle server with a client", UNIT, "", TARGET, idle_server, "rdma"),
    Row("idle-client-rdma", "Client, blocked in a PUT", UNIT, "", TARGET, blocked_client, "rdma"),
]
