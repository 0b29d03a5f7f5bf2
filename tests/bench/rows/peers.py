"""From Python over soft-RoCE, beside Mooncake Store and InfiniStore.

Both listen on every address, so they run only in a lab guest, which has no network."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from model import MIB, BenchError, Row, Samples, Setting, Target, alternate
from programs import ROOT, daemon, free_port, kvserver

DRIVER = ROOT / "tests/bench/baselines/peer_store.py"
PEERS = {"mooncake": "Mooncake Store", "infinistore": "InfiniStore"}
ENVIRONMENT = [
    f"PYTHONPATH={ROOT / 'build/python'}",
    "MC_STORE_CLIENT_METRIC=0",
    "MC_WORKERS_PER_CTX=1",
]
REST_S = 0.3  # Mooncake's threads poll for a while after work, which would slow the next side.

# A peer takes long to start, so its first row measures the others too.
measured: dict[str, dict[str, Samples] | BenchError] = {}


def python() -> Path:
    found = os.environ.get("RKV_PEERS_PYTHON")
    if not found:
        raise BenchError("the peers are not installed; ./dev bench said why as it started")
    return Path(found)


def command(*arguments: object) -> list[str]:
    return [str(word) for word in ("env", *ENVIRONMENT, python(), DRIVER, *arguments)]


@contextmanager
def serving(peer: str, address: str) -> Iterator[int]:
    port = free_port()
    with ExitStack() as stack:
        if peer == "mooncake":
            master = next(python().parents[1].glob("lib/*/site-packages/mooncake/mooncake_master"))
            options = [f"--rpc_address={address}", f"--rpc_port={port}", "--rpc_thread_num=1"]
            options += ["--metrics_host=127.0.0.1", "--enable_metric_reporting=false"]
            stack.enter_context(daemon("service started", master, *options))
        stack.enter_context(daemon("is serving", *command("serve", peer, address, port)))
        yield port


@contextmanager
def driver(store: str, address: str, port: object) -> Iterator[Callable[[str], float]]:
    """Yields a function from a line of work to a call's microseconds."""
    words, pipe = command("drive", store, address, port), subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=log, text=True) as process,
    ):

        def time_us(work: str) -> float:
            assert process.stdin and process.stdout
            time.sleep(REST_S)
            if process.poll() is None:
                print(work, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("us "):
                    return float(line.split()[1])
            log.seek(0)
            raise BenchError(f"{store}'s client exited with {process.wait()}: {log.read()[-500:]}")

        try:
            yield time_us
        finally:
            process.kill()


def measure_all(peer: str, setting: Setting) -> dict[str, Samples]:
    address, long = setting.rdma_address, setting.size(32 * MIB, 4 * MIB)
    with (
        kvserver(address, memory="384M") as server,
        serving(peer, address) as port,
        driver("rdmakv", address, server.url.rpartition(":")[2]) as ours,
        driver(peer, address, port) as theirs,
    ):

        def times(work: str, runs: int) -> Samples:
            return alternate(setting.runs(runs), partial(ours, work), partial(theirs, work))

        def rates(work: str) -> Samples:
            took = times(f"{work} {long} 1 1", 5)
            return Samples([long / us for us in took.ours], [long / us for us in took.baseline])

        short = times(f"get 4096 {setting.size(100, 10)} {setting.size(200, 20)}", 7)
        return {"get": short, "get-long": rates("get"), "put-long": rates("put")}


def beside(peer: str, work: str, setting: Setting) -> Samples:
    if peer not in measured:
        try:
            measured[peer] = measure_all(peer, setting)
        except BenchError as error:
            measured[peer] = error
    outcome = measured[peer]
    if isinstance(outcome, BenchError):
        raise outcome
    return outcome[work]


ROWS = [
    Row(f"{peer}-{work}", title, unit, name, target, partial(beside, peer, work), needs="lab")
    for peer, name in PEERS.items()
    for work, title, unit, target in (
        ("get", "4 KiB GET, median", "µs", Target("speedup", "at least", 2)),
        ("get-long", "32 MiB GET", "MB/s", Target("ratio", "at least", 1)),
        ("put-long", "32 MiB PUT", "MB/s", Target("ratio", "at least", 1)),
    )
]
