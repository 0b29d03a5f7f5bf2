"""The share of a PUT's server CPU time that only one thread can spend.

It is the time under the most-held mutex, which baselines/lock_sampler.c samples, plus all the time
of the lone threads, which the kernel counts. Waiting is in neither sum."""

import itertools
import re
import struct
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode

from model import MIB, VALUE_BYTES, BenchError, Row, Samples, Setting, Target
from programs import BASELINES, BIN, Server, kvserver, run

WORKERS = 8
SAMPLE = struct.Struct("II8P")  # thread, waiting, and four pairs of a mutex and who locked it
CHECKPOINTER = ("rkv-checkpoint", "rkv-sort")  # the second sorts its records beforehand


@dataclass(frozen=True)
class Hold:
    """A sample that found a mutex held."""

    thread: int
    mutex: int
    caller: int  # the address after the call that locked it
    ns: int  # the CPU time that the sample stands for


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

    shared = (
        each + [hold for hold in checkpointer if hold.mutex == mutex]
        for mutex, each in by_mutex.items()
        if is_shared(each)
    )
    return max(shared, key=lambda each: sum(hold.ns for hold in each), default=[])


def share_during(server: Server, log: Path, **load: object) -> Share:
    before, start = thread_times(server), log.stat().st_size
    puts = server.bench(**load)["ops"]
    end, after = log.stat().st_size, thread_times(server)
    samples = list(SAMPLE.iter_unpack(log.read_bytes()[start:end]))
    used = {tid: ns - before.get(tid, ("", 0))[1] for tid, (_, ns) in after.items()}
    taken = Counter(sample[0] for sample in samples)
    if not any(after[tid][0] == "worker" for tid in taken):
        raise BenchError("no worker was sampled")

    busy, holds = Counter[str](), defaultdict[str, list[Hold]](list)
    for tid, (name, _) in after.items():
        busy[name] += used[tid]
    for tid, waiting, *locks in samples:
        name, ns = after[tid][0], used[tid] // taken[tid]
        if waiting and name == "worker":
            busy[name] -= ns
        elif not waiting:
            pairs = zip(locks[::2], locks[1::2], strict=True)
            holds[name] += [Hold(tid, mutex, caller, ns) for mutex, caller in pairs if mutex]
    aside = sum(busy.pop(name, 0) for name in CHECKPOINTER)
    whole = busy.total()

    # A pool that is as large as the workers grows with them. A smaller one divides its work by its
    # size, except that the log has one write at a time for io_uring's threads.
    sizes = Counter(name for name, _ in after.values())
    sizes["iou-wrk"] = 1
    threads = {n: 100 * ns / sizes[n] / whole for n, ns in busy.most_common() if sizes[n] < WORKERS}
    top = most_held(holds["worker"], [hold for name in CHECKPOINTER for hold in holds[name]])
    place = function_at(server, mode(hold.caller for hold in top)) if top else "none"
    mutex = 100 * sum(hold.ns for hold in top) / whole
    return Share(mutex, place, threads, whole / puts / 1000, aside / puts / 1000)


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
            shares = []
            for _ in range(1 + setting.runs(3)):
                work: dict[str, object] = {"workload": "put", "keys": keys}
                if durability == "none":
                    work = {"workload": "insert", "keys": next(fresh_keys)}
                shares.append(share_during(server, log, distribution="uniform", **work, **load))
            if durability == "none" and not int(server.stats()["evictions"]):
                raise BenchError("the server evicted nothing")

    del shares[0]  # It made the log's files and the arena's pages.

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
