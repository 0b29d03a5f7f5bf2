"""From Python over soft-RoCE, beside Mooncake Store and InfiniStore.

Both listen on every address, so they run only in a lab guest, which has no network."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from model import MIB, BenchError, Row, Samples, Setting, Target, alternate, shared
from programs import ROOT, daemon, dialogue, free_port, kvserver

DRIVER = ROOT / "tests/bench/baselines/peer_store.py"
PEERS = {"mooncake": "Mooncake Store", "infinistore": "InfiniStore"}
ENVIRONMENT = [
    f"PYTHONPATH={ROOT / 'build/python'}",
    "MC_STORE_CLIENT_METRIC=0",
    "MC_WORKERS_PER_CTX=1",
]
REST_S = 0.3  # Mooncake's threads poll for a while after work, which would slow the next side.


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
    with dialogue(f"{store}'s client", *command("drive", store, address, port), mark="us ") as ask:

        def time_us(work: str) -> float:
            time.sleep(REST_S)
            return float(ask(work))

        yield time_us


def measure_all(peer: str, setting: Setting) -> dict[str, Samples]:
    address, long = setting.rdma_address, setting.size(32 * MIB, 4 * MIB)
    with (
        kvserver(address, memory="512M") as server,
        serving(peer, address) as port,
        driver("rdmakv", address, server.url.rpartition(":")[2]) as ours,
        driver(peer, address, port) as theirs,
    ):

        def times(work: str, runs: int) -> Samples:
            return alternate(setting.runs(runs), partial(ours, work), partial(theirs, work))

        def rates(work: str) -> Samples:
            took = times(f"{work} {long} 1 1", 9)
            return Samples([long / us for us in took.ours], [long / us for us in took.baseline])

        short = times(f"get 4096 {setting.size(50, 10)} {setting.size(100, 20)}", 5)
        return {"get": short, "get-long": rates("get"), "put-long": rates("put")}


def beside(peer: str, work: str, setting: Setting) -> Samples:
    """A peer takes long to start, so its first row measures the others too."""
    return shared(peer, lambda: measure_all(peer, setting))[work]


ROWS = [
    Row(f"{peer}-{work}", title, unit, name, target, partial(beside, peer, work), needs="lab")
    for peer, name in PEERS.items()
    for work, title, unit, target in (
        ("get", "4 KiB GET, median", "µs", Target("speedup", "at least", 2)),
        ("get-long", "32 MiB GET", "MB/s", Target("ratio", "at least", 0.95)),
        ("put-long", "32 MiB PUT", "MB/s", Target("ratio", "at least", 0.95)),
    )
]
