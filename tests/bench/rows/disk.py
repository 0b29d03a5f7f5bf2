"""Synced writes, restarts, and memory with more data than arena."""

import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path

from model import MIB, VALUE_BYTES, BenchError, Row, Samples, Setting, Target, alternate
from programs import (
    BASELINES,
    DEADLINE_S,
    Server,
    figures,
    kvserver,
    redis,
    status_bytes,
    valkey,
    watch,
)


def durable_server(folder: Path, **options: object) -> AbstractContextManager[Server]:
    return kvserver("", durability="sync", data_dir=folder / "data", **options)


def settle(server: Server) -> None:
    """Waits out a checkpoint, which would take the disk from the baseline."""
    deadline = time.monotonic() + DEADLINE_S
    while int(server.stats()["checkpoint_lag_bytes"]):
        if time.monotonic() > deadline:
            raise BenchError("the server's checkpoints did not catch up")
        time.sleep(0.1)


def synced_throughput(setting: Setting) -> Samples:
    keys, seconds = setting.size((1_000_000, 10.0), (20_000, 0.5))
    checkpoints = []
    # Rewriting its log would only slow Valkey down.
    logged = {"appendonly": "yes", "appendfsync": "always", "auto_aof_rewrite_percentage": 0}
    with durable_server(setting.folder) as server, valkey(setting, **logged) as peer:
        server.load(keys)
        peer.bench("load", keys)

        def ours() -> float:
            before = int(server.stats()["checkpoints"])
            result = server.bench(
                workload="put",
                no_load=True,
                keys=keys,
                in_flight=50,
                duration=f"{int(seconds * 1000)}ms",
            )
            checkpoints.append(int(server.stats()["checkpoints"]) - before)
            return result["ops_per_s"]

        def baseline() -> float:
            settle(server)
            return peer.bench("set", keys, seconds, clients=50)["ops_per_s"]

        settle(server)
        samples = alternate(setting.runs(), ours, baseline)
    samples.note = f"checkpoints that ended during each run of {seconds:g} s: {checkpoints}"
    return samples


def synced_latency(setting: Setting) -> Samples:
    keys, ops = setting.size((1_000_000, 4000), (20_000, 200))
    fastest = set()
    with durable_server(setting.folder) as server:
        server.load(keys)

        def baseline() -> float:
            settle(server)
            medians = {
                way: figures(BASELINES / "bare_sync", setting.folder / "log", way, ops)["p50_us"]
                for way in ("buffered", "direct")
            }
            fastest.add(min(medians, key=medians.__getitem__))
            return min(medians.values())

        settle(server)
        samples = alternate(
            setting.runs(),
            lambda: server.bench(workload="put", no_load=True, keys=keys, ops=ops)["p50_us"],
            baseline,
        )
    samples.note = f"the faster of buffered and direct writes: {' and '.join(sorted(fastest))}"
    return samples


def restart(setting: Setting) -> Samples:
    keys = setting.size(5_000_000, 50_000)
    key, memory = f"bench:{keys // 2:010x}", setting.size("1G", "64M")
    with durable_server(setting.folder, memory=memory) as server:
        server.load(keys)
    with redis(setting) as peer:
        peer.bench("load", keys)
        peer.cli("SAVE")

    def ours() -> float:
        start = time.monotonic()
        with durable_server(setting.folder, memory=memory) as server:
            server.ctl("get", key)
            return 1000 * (time.monotonic() - start)

    def baseline() -> float:
        start = time.monotonic()
        with redis(setting) as peer:
            if peer.cli("STRLEN", key).strip() != str(VALUE_BYTES):
                raise BenchError("Redis came back without its data")
            return 1000 * (time.monotonic() - start)

    samples = alternate(setting.runs(3), ours, baseline)
    samples.note = "from starting the process; both have their files in the page cache"
    return samples


def anonymous_mib(pid: int) -> float:
    """The arena is shared memory and LMDB's pages are a file's, so neither counts."""
    return status_bytes(pid, "RssAnon") / MIB


def memory_outside(setting: Setting) -> Samples:
    """The log is small enough for either load to fill it, so that only the data's size differs."""
    keys, memory = setting.size((1_000_000, "64M"), (50_000, "4M"))
    log = "8M"

    def peak(count: int) -> float:
        with (
            tempfile.TemporaryDirectory(dir=setting.folder) as folder,
            durable_server(Path(folder), memory=memory, log_size=log) as server,
        ):

            def work() -> None:
                server.load(count)
                server.gets(keys=count, ops=keys // 10, batch=64)
                settle(server)

            return max(watch(work, lambda: anonymous_mib(server.pid)))

    samples = alternate(1, lambda: peak(10 * keys), lambda: peak(keys))
    samples.note = f"peak while loading and reading, with an arena of {memory} and a log of {log}"
    return samples


ROWS = [
    Row(
        "disk-put-rate",
        "Synced PUTs, 50 in flight",
        "a second",
        "Valkey, `appendfsync always`, 50 clients",
        Target("ratio", "at least", 3),
        synced_throughput,
    ),
    Row(
        "disk-put",
        "One synced PUT, median",
        "µs",
        "bare write and `fdatasync`",
        Target("ratio", "at most", 1.4),
        synced_latency,
    ),
    Row(
        "disk-restart",
        "First GET after a clean restart, 5 M keys",
        "ms",
        "Redis loading its snapshot",
        Target("speedup", "at least", 10),
        restart,
    ),
    Row(
        "disk-memory",
        "Memory outside the arena, 10 M keys",
        "MiB",
        "a tenth of the keys",
        Target("ratio", "at most", 1.2),
        memory_outside,
        counted=True,
    ),
]
