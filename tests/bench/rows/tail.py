"""The 99.9th percentile of local calls while the server grows its index, evicts or checkpoints.

One client writes one key at a time, which causes the upkeep. A PUT row gives that client's latency,
and a GET row that of a second client, which reads meanwhile. Each run has a new server."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from model import BenchError, Row, Samples, Setting, Target, alternate
from programs import Figures, kvserver, valkey

HEAD_START_S = 0.1  # of the writer, which also goes on for as long after the reader
HIT_RATIO_MIN = 0.8  # a miss is cheaper than a hit


@dataclass(frozen=True)
class Upkeep:
    name: str
    title: str
    keys: int  # loaded last, and read
    inserts: bool
    counter: str = ""  # of kvserver, which must grow during the run
    their_counter: str = ""  # the same of Valkey, which counts no rehashing
    filling: int = 0  # keys loaded first
    ours: dict[str, object] = field(default_factory=dict)
    theirs: dict[str, object] = field(default_factory=dict)

    def loads(self) -> list[int]:
        return [self.filling, self.keys] if self.filling else [self.keys]


UPKEEP = [
    Upkeep("growth", "the index grows", 20_000, True, "index_splits"),
    Upkeep(
        "eviction",
        "a full server evicts",
        20_000,
        True,
        "evictions",
        "evicted_keys",
        700_000,
        {"memory": "64M"},
        {"maxmemory": "64mb", "maxmemory_policy": "allkeys-lru"},
    ),
    # Neither waits for a sync, whose time would hide the rest.
    Upkeep(
        "checkpoint",
        "checkpoints run",
        100_000,
        False,
        "checkpoints",
        "aof_rewrites",
        0,
        {"durability": "async", "log_size": "16M"},
        {
            "appendonly": "yes",
            "auto_aof_rewrite_min_size": "6mb",
            "auto_aof_rewrite_percentage": 30,
        },
    ),
]


def p999_us(
    work: str,
    seconds: float,
    read: Callable[[float], Figures],
    write: Callable[[float], Figures] | None,
) -> float:
    if not write:
        return read(seconds)["p999_us"]
    if work == "put":
        return write(seconds)["p999_us"]
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write, seconds + 2 * HEAD_START_S)
        time.sleep(HEAD_START_S)
        result = read(seconds)
        writing.result()
    return result["p999_us"]


def ours(work: str, upkeep: Upkeep, setting: Setting, seconds: float) -> float:
    with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
        disk = {"data_dir": Path(folder) / "data"} if "durability" in upkeep.ours else {}
        with kvserver(**upkeep.ours, **disk) as server:
            for keys in upkeep.loads():
                server.load(keys)

            def client(workload: str, duration: float) -> Figures:
                reads = workload == "get"
                result = server.bench(
                    workload=workload,
                    no_load=True,
                    keys=upkeep.keys if reads else max(upkeep.loads()),
                    warmup=upkeep.keys if reads else 100,
                    duration=f"{round(1000 * duration)}ms",
                )
                if reads and not setting.quick and result["hit_ratio"] < HIT_RATIO_MIN:
                    raise BenchError(f"GETs missed: the hit ratio was {result['hit_ratio']}")
                return result

            write = partial(client, "insert" if upkeep.inserts else "put")
            alone = work == "get" and not upkeep.counter
            before = server.stats().get(upkeep.counter)
            result = p999_us(work, seconds, partial(client, "get"), None if alone else write)
            if upkeep.counter and not setting.quick and server.stats()[upkeep.counter] == before:
                raise BenchError(f"the server counted no {upkeep.counter} during a run")
            return result


def theirs(work: str, upkeep: Upkeep, setting: Setting, seconds: float) -> float:
    with (
        tempfile.TemporaryDirectory(dir=setting.folder) as folder,
        valkey(replace(setting, folder=Path(folder)), **upkeep.theirs) as peer,
    ):
        for keys in upkeep.loads():
            peer.bench("load", keys)
        write = partial(peer.bench, "insert" if upkeep.inserts else "set", max(upkeep.loads()))
        counter = "" if setting.quick else upkeep.their_counter
        before = counter and peer.info(counter)
        result = p999_us(work, seconds, partial(peer.bench, "peek", upkeep.keys), write)
        if counter and peer.info(counter) == before:
            raise BenchError(f"Valkey counted no {counter} during a run")
        return result


def tail(work: str, upkeep: Upkeep, setting: Setting) -> Samples:
    seconds = setting.size(2 if upkeep.name == "checkpoint" else 1, 0.2)
    quiet = Upkeep("quiet", "", upkeep.keys, inserts=False)
    return alternate(
        setting.runs(3),
        partial(ours, work, upkeep, setting, seconds),
        partial(ours, work, quiet, setting, seconds / 2),
        Valkey=partial(theirs, work, upkeep, setting, seconds),
    )


ROWS = [
    Row(
        f"tail-{work}-{upkeep.name}",
        f"{work.upper()} while {upkeep.title}",
        "µs",
        "quiet",
        Target("ratio", "at most", 3, or_under="Valkey"),
        partial(tail, work, upkeep),
    )
    for work in ("get", "put")
    for upkeep in UPKEEP
]
