"""The share of a PUT's server CPU time that only one thread can spend.

It is the time under the most-held mutex, which baselines/lock_sampler.c samples, plus all the time
of the lone threads, which the kernel counts. Waiting is in neither sum."""

import itertools
import os
import re
import signal
import struct
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode

from model import MIB, VALUE_BYTES, BenchError, Row, Samples, Setting, Target
from programs import BASELINES, BIN, Server, kvserver, run

WORKERS = 8
SAMPLE = struct.Struct("IIQ8P")  # thread, waiting, ns, and four pairs of a mutex and who locked it
CHECKPOINTER = ("rkv-checkpoint", "rkv-sort")  # the second sorts its records beforehand


@dataclass(frozen=True)
class Hold:
    """A sample that found a mutex held."""

    thread: int
    mutex: int
    caller: int  # the address after the call that locked it
    ns: float  # the CPU time that the sample stands for, over the number of PUTs
    half: int  # of the samples: 0 or 1


@dataclass(frozen=True)
class Share:
    """In percent."""

    mutex: float
    locked_in: str
    threads: dict[str, float]  # by name
    us_per_put: float
    checkpointer_us: float  # beside that


def thread_times(server: Server) -> dict[int, tuple[str, int]]:
    """Each thread's name without its number, and its CPU time in nanoseconds."""
    return {
        int(task.name): (
            re.sub(r"-?\d*\n", "", (task / "comm").read_text()),
            int((task / "schedstat").read_text().split()[0]),
        )
        for task in Path(f"/proc/{server.pid}/task").iterdir()
    }


def function_at(server: Server, return_address: int) -> str:
    base = int(Path(f"/proc/{server.pid}/maps").read_text().partition("-")[0], 16)
    return run("addr2line", "-fie", BIN / "kvserver", hex(return_address - base - 1)).split()[-2]


def most_held(holds: list[Hold], checkpointer: list[Hold]) -> list[Hold]:
    """The holds of the mutex that bounds the rate most.

    A mutex that each worker has one of bounds nothing, since more workers bring more. It is known
    by a place in the code that locks about as many as there are workers, and by a main holder."""
    by_mutex, family = defaultdict[int, list[Hold]](list), defaultdict[int, set[int]](set)
    for hold in holds:
        by_mutex[hold.mutex].append(hold)
        family[hold.caller].add(hold.mutex)

    def is_shared(each: list[Hold]) -> bool:
        holder, caller = mode(h.thread for h in each), mode(h.caller for h in each)
        by_holder = sum(hold.thread == holder for hold in each)
        return abs(len(family[caller]) - WORKERS) > 1 or by_holder < len(each) / 3

    shared = [
        each + [hold for hold in checkpointer if hold.mutex == mutex]
        for mutex, each in by_mutex.items()
        if is_shared(each)
    ]

    def half(each: list[Hold], which: int) -> list[Hold]:
        return [hold for hold in each if hold.half == which]

    # Of many that are held equally, one gets the most samples by luck. So each half of the samples
    # chooses the mutex that the other half measures.
    chosen: list[Hold] = []
    for which in (0, 1):
        weights = [sum(hold.ns for hold in half(each, which)) for each in shared]
        if weights:
            chosen += half(shared[weights.index(max(weights))], 1 - which)
    return chosen


def share_during(server: Server, log: Path, put: Callable[[], float]) -> Share:
    """`put` runs the load, and returns how many PUTs that was. Times here are for each PUT.

    Sampling makes a switch between threads dearer, which would dilute the share. So the whole comes
    from a run without it."""
    before, puts, after = thread_times(server), put(), thread_times(server)
    busy = defaultdict[str, float](float)
    for tid, (name, ns) in after.items():
        busy[name] += (ns - before.get(tid, ("", 0))[1]) / puts

    start = log.stat().st_size
    os.kill(server.pid, signal.SIGUSR1)
    puts = put()
    os.kill(server.pid, signal.SIGUSR2)
    end = log.stat().st_size
    samples = list(SAMPLE.iter_unpack(log.read_bytes()[start:end]))
    if not any(after[sample[0]][0] == "worker" for sample in samples):
        raise BenchError("no worker was sampled")
    holds = defaultdict[str, list[Hold]](list)
    for number, (tid, waiting, ns, *locks) in enumerate(samples):
        name, pairs = after[tid][0], zip(locks[::2], locks[1::2], strict=True)
        if not waiting:
            holds[name] += [Hold(tid, m, at, ns / puts, number % 2) for m, at in pairs if m]
        elif name == "worker":
            busy[name] -= ns / puts
    aside = sum(busy.pop(name, 0) for name in CHECKPOINTER)
    whole = sum(busy.values())
    if busy["worker"] <= 0:
        raise BenchError("the workers did nothing but wait")

    # A pool that is as large as the workers grows with them. A smaller one divides its work by its
    # size, except that the log has one write at a time for io_uring's threads.
    sizes = Counter(name for name, _ in after.values())
    sizes["iou-wrk"] = 1
    threads = {n: 100 * ns / sizes[n] / whole for n, ns in busy.items() if sizes[n] < WORKERS}
    top = most_held(holds["worker"], [hold for name in CHECKPOINTER for hold in holds[name]])
    place = function_at(server, mode(hold.caller for hold in top)) if top else "none"
    mutex = 100 * sum(hold.ns for hold in top) / whole
    return Share(mutex, place, threads, whole / 1000, aside / 1000)


def serial_share(durability: str, value_bytes: int, setting: Setting) -> Samples:
    short = value_bytes == VALUE_BYTES
    memory = setting.size(256, 16 if short else 64) * MIB
    load: dict[str, object] = {"value_size": value_bytes, "batch": 256 if short else 2}
    load |= {"clients": 2 * WORKERS}
    load |= {"no_load": True, "duration": setting.size("1500ms", "200ms"), "timeout": "120s"}
    fresh_keys = itertools.count(10**8, 10**8)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "samples"
        under = ["env", f"LD_PRELOAD={BASELINES}/lock_sampler.so", f"RKV_LOCK_SAMPLES={log}"]
        options = {"threads": WORKERS, "poll_us": 0, "memory": memory, "durability": durability}
        if durability == "sync":
            options |= {"data_dir": setting.folder / "data", "log_size": "32M"}
        with kvserver("", under, **options) as server:
            # With a disk it overwrites keys that fit in memory, and in a cache each key is new.
            keys = memory // (value_bytes + 64) // (4 if durability == "sync" else 1) + 1
            server.load(keys, value_size=value_bytes, clients=WORKERS)

            def put() -> float:
                work: dict[str, object] = {"workload": "put", "keys": keys}
                if durability == "none":
                    work = {"workload": "insert", "keys": next(fresh_keys)}
                return server.bench(distribution="uniform", **work, **load)["ops"]

            put()  # makes the log's files and the arena's pages
            shares = [share_during(server, log, put) for _ in range(setting.runs(3))]
            if durability == "none" and not int(server.stats()["evictions"]):
                raise BenchError("the server evicted nothing")

    def total(share: Share) -> float:
        return share.mutex + sum(share.threads.values())

    middle = sorted(shares, key=total)[len(shares) // 2]
    parts = [f"{middle.mutex:.2f}% under a mutex that `{middle.locked_in}` takes"]
    parts += [f"{each:.2f}% in `{name}`" for name, each in middle.threads.items() if each >= 0.05]
    note = f"of {middle.us_per_put:,.2f} µs a PUT, {', '.join(parts)}"
    if durability == "sync":
        note += f"; the checkpointer takes {middle.checkpointer_us:,.2f} µs more"
    return Samples([total(share) for share in shares], note=note)


ROWS = [
    Row(
        f"serial-{name}{suffix}",
        f"Serial share of a {size} PUT, {where}",
        "%",
        "",
        Target("figure", "at most", bound),
        partial(serial_share, durability, value_bytes),
    )
    for name, durability, where, bound in (
        ("cache", "none", "in an evicting cache", 1),
        ("sync", "sync", "with `sync`", 3),
    )
    for suffix, size, value_bytes in (("", "64 B", VALUE_BYTES), ("-long", "1 MiB", MIB))
]
