"""Inserts and cold gets beside fio and Kvrocks, and what they cost in space and in writes."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import device
from model import MIB, BenchError, Row, Samples, Setting, Target, alternate, shared
from programs import DEADLINE_S, Figures, Server, kvserver, watch

from rows.disk import settle

KIB = 1 << 10
KEY_BYTES = 16
# Overwrites of keys that are drawn from so many are inserts, in a scattered order. Of a million,
# one in 4,000 repeats another. Unlike a new workload, this works with every release's kvbench.
KEY_SPACE = 1 << 31
FIO_BLOCK_BYTES_MIN = 128 * KIB
# A lone client would leave the device idle while it checks what it has read.
GET_CLIENTS = 4
KVROCKS = "Kvrocks"


@dataclass(frozen=True)
class Size:
    name: str
    title: str
    bytes: int
    puts: int  # in flight
    gets: int

    @property
    def is_short(self) -> bool:
        return self.bytes < FIO_BLOCK_BYTES_MIN


SMALL = Size("1k", "1,000 B", 1000, puts=1024, gets=64)
PAGE = Size("4k", "4 KiB", 4 * KIB, puts=1024, gets=64)
LONG = Size("128k", "128 KiB", 128 * KIB, puts=64, gets=64)
HUGE = Size("4m", "4 MiB", 4 * MIB, puts=8, gets=8)


@dataclass(frozen=True)
class Scale:
    room_mib: int  # of the arena, and of the log
    data_bytes: int
    our_seconds: float  # only a slow disk or an old release reaches this bound
    peer_seconds: float

    def keys(self, size: Size) -> int:
        return self.data_bytes // size.bytes


def scale_of(setting: Setting) -> Scale:
    return setting.size(Scale(128, 1024 * MIB, 20, 3), Scale(16, 48 * MIB, 2, 0.3))


def open_store(folder: Path, scale: Scale, **options: object) -> AbstractContextManager[Server]:
    room = f"{scale.room_mib}M"
    usual = {"durability": "sync", "data_dir": folder, "memory": room, "log_size": room}
    return kvserver("", **(usual | options))


@contextmanager
def scratch(setting: Setting) -> Iterator[Path]:
    """A new folder. Freeing its blocks is over before the next side begins."""
    with tempfile.TemporaryDirectory(dir=setting.folder) as folder:
        yield Path(folder)
    os.sync()


def bounded(seconds: float) -> dict[str, object]:
    return {"duration": f"{round(seconds * 1000)}ms", "timeout": "120s"}


def insert(server: Server, scale: Scale, size: Size) -> Figures:
    return server.bench(
        workload="put",
        no_load=True,
        keys=KEY_SPACE,
        ops=scale.keys(size),
        value_size=size.bytes,
        in_flight=size.puts,
        **bounded(scale.our_seconds),
    )


def cut_short(scale: Scale, size: Size, runs: list[Figures]) -> str:
    least = min(run["ops"] for run in runs)
    if least >= scale.keys(size):
        return ""
    return f"; a run was cut short at {least * size.bytes / MIB:,.0f} MiB"


def stored_bytes(server: Server, folder: Path) -> int:
    """Without the log's share."""
    return device.allocated_bytes(folder) - int(server.stats()["log_file_bytes"])


def measure_inserts(setting: Setting, size: Size) -> dict[str, Samples]:
    scale = scale_of(setting)
    # A store may join short values into long writes, so fio's are never short.
    block = max(size.bytes, FIO_BLOCK_BYTES_MIN)
    depth = -(-size.puts * size.bytes // block)
    runs: list[Figures] = []
    space, written = Samples([]), Samples([])

    def ours() -> float:
        with scratch(setting) as folder, open_store(folder, scale) as server:
            before = device.written_bytes(folder)
            runs.append(result := insert(server, scale, size))
            settle(server)
            data = result["ops"] * (KEY_BYTES + size.bytes)
            written.ours.append((device.written_bytes(folder) - before) / data)
            space.ours.append(stored_bytes(server, folder) / data)
        return result["bytes_per_s"] / 1e6

    def fio() -> float:
        with scratch(setting) as folder:
            limits = scale.data_bytes, scale.our_seconds
            return device.fio(folder / "fio", "write", block, depth, *limits) / 1e6

    def kvrocks_with(workers: int) -> float:
        with (
            scratch(setting) as folder,
            device.kvrocks(folder, scale.room_mib, workers, synced=True) as peer,
        ):
            result = peer.bench("set", KEY_SPACE, scale.peer_seconds, size.puts, 1, size.bytes)
        return result["ops_per_s"] * size.bytes / 1e6

    def kvrocks() -> float:
        return max(map(kvrocks_with, device.KVROCKS_WORKERS))

    peers = {KVROCKS: kvrocks} if size.is_short and "RKV_KVROCKS" in os.environ else {}
    both = alternate(setting.runs(3), ours, fio, **peers)
    short = cut_short(scale, size, runs)
    note = f"{size.puts:,} in flight; fio has blocks of {block // KIB:,} KiB at depth {depth}"
    outcome = {"fio": Samples(both.ours, both.baseline, note + short)}
    if peers:
        note = (
            f"{size.puts:,} in flight, for Kvrocks on as many connections; it runs for only "
            f"{scale.peer_seconds:g} s from empty, which spares it most compaction"
        )
        outcome[KVROCKS] = Samples(both.ours, both.others[KVROCKS], note + short)
    return outcome | {"space": space, "written": written}


def load_kvrocks(folder: Path, scale: Scale, size: Size) -> Callable[[], float]:
    """Returns a function that measures its cold gets, in MB/s."""
    with device.kvrocks(folder, scale.room_mib, 1) as peer:
        peer.bench("load", scale.keys(size), value_bytes=size.bytes)
        device.compact(peer)
    os.sync()

    def gets_with(workers: int) -> float:
        results: list[Figures] = []
        arguments = ("get", scale.keys(size), scale.peer_seconds, size.gets, 1, size.bytes)
        drop = partial(device.drop_cached, folder)
        with device.kvrocks(folder, scale.room_mib, workers) as peer:
            drop()
            watch(lambda: results.append(peer.bench(*arguments)), drop)
        return results[0]["ops_per_s"] * size.bytes / 1e6

    return lambda: max(map(gets_with, device.KVROCKS_WORKERS))


def await_warm(server: Server) -> None:
    deadline = time.monotonic() + DEADLINE_S
    while server.stats()["warm_state"] != "done":
        if time.monotonic() > deadline:
            raise BenchError("the server did not finish warming")
        time.sleep(0.05)


def measure_gets(setting: Setting, size: Size) -> dict[str, Samples]:
    scale, seeds = scale_of(setting), itertools.count(1)
    data, file, keys = setting.folder / "data", setting.folder / "fio", scale.keys(size)
    runs: list[Figures] = []
    with open_store(data, scale) as server:
        server.load(keys, value_size=size.bytes)
    device.fio(file, "write", 4 * MIB, 4, scale.data_bytes, 200)
    peers = {}
    if size.is_short and "RKV_KVROCKS" in os.environ:
        peers[KVROCKS] = load_kvrocks(setting.folder / "peer", scale, size)

    def ours() -> float:
        """Each has a new process, since pages stay cached while they are mapped."""
        device.drop_cached(data)
        with open_store(data, scale) as server:
            await_warm(server)
            before = int(server.stats()["disk_loads"])
            result = server.gets(
                keys=keys,
                ops=keys,
                value_size=size.bytes,
                clients=GET_CLIENTS,
                in_flight=size.gets // GET_CLIENTS,
                seed=next(seeds),
                **bounded(scale.our_seconds),
            )
            loads = int(server.stats()["disk_loads"]) - before
        if not loads:
            raise BenchError("no GET went to the disk")
        runs.append(result)
        return min(loads, result["ops"]) * size.bytes / result["seconds"] / 1e6

    def fio() -> float:
        limits = scale.data_bytes, scale.peer_seconds
        return device.fio(file, "randread", size.bytes, size.gets, *limits) / 1e6

    both = alternate(setting.runs(3), ours, fio, **peers)
    short = cut_short(scale, size, runs)
    note = (
        f"{size.gets} in flight from {GET_CLIENTS} clients, and as many for fio; gets that the "
        "arena answered do not count"
    )
    outcome = {"fio": Samples(both.ours, both.baseline, note + short)}
    if peers:
        note = (
            f"{size.gets} in flight; hits count on both sides, in an arena or a block cache of "
            f"{scale.room_mib} MiB; Kvrocks is compacted first, and its files are dropped from "
            "the page cache every 50 ms"
        )
        rates = [run["bytes_per_s"] / 1e6 for run in runs]
        outcome[KVROCKS] = Samples(rates, both.others[KVROCKS], note + short)
    return outcome


def part(
    measure: Callable[[Setting, Size], dict[str, Samples]], size: Size, name: str, setting: Setting
) -> Samples:
    if name == KVROCKS:
        device.kvrocks_program()
    return shared(f"{measure.__name__} {size.name}", lambda: measure(setting, size))[name]


def overwritten_space(size: Size, setting: Setting) -> Samples:
    scale, folder, rounds = scale_of(setting), setting.folder / "data", setting.size(3, 1)
    keys = scale.keys(size)
    with open_store(folder, scale) as server:
        server.load(keys, value_size=size.bytes)
        runs: list[Figures] = []

        def overwrite() -> None:
            sizes = {"keys": keys, "ops": rounds * keys, "value_size": size.bytes}
            load = bounded(rounds * scale.our_seconds) | sizes
            runs.append(server.bench(workload="put", no_load=True, in_flight=size.puts, **load))

        peak = max(watch(overwrite, lambda: stored_bytes(server, folder)))
    note = f"the peak, while random overwrites wrote {runs[0]['ops'] / keys:.2g} times the data"
    return Samples([peak / (keys * (KEY_BYTES + size.bytes))], note=note)


def first_answer(setting: Setting) -> Samples:
    scale = scale_of(setting)
    many = scale.keys(SMALL)
    for keys in (many, many // 10):
        with open_store(setting.folder / str(keys), scale) as server:
            server.load(keys, value_size=SMALL.bytes)

    def start(keys: int) -> float:
        device.drop_cached(setting.folder)
        began = time.monotonic()
        with open_store(setting.folder / str(keys), scale) as server:
            server.ctl("get", f"bench:{keys // 2:010x}")
            return 1000 * (time.monotonic() - began)

    samples = alternate(setting.runs(), lambda: start(many), lambda: start(many // 10))
    samples.note = f"{many:,} keys of 1,000 B; after a clean stop, with no file in the page cache"
    return samples


def rate_row(work: str, size: Size, peer: str, bound: float) -> Row:
    title, measure, baselines = {
        "insert": ("Synced inserts", measure_inserts, ("fio, synced", "Kvrocks, log synced")),
        "get": ("Cold GETs", measure_gets, ("fio, random reads", KVROCKS)),
    }[work]
    return Row(
        f"storage-{work}-{size.name}" + "-kvrocks" * (peer == KVROCKS),
        f"{title} of {size.title}",
        "MB/s",
        baselines[peer == KVROCKS],
        Target("ratio", "at least", bound),
        partial(part, measure, size, peer),
    )


def cost_row(name: str, title: str, bound: float, measure: Callable[[Setting], Samples]) -> Row:
    target = Target("figure", "at most", bound)
    return Row(f"storage-{name}", title, "times the data", "", target, measure)


ROWS = [
    *(rate_row("insert", size, "fio", 0.5) for size in (SMALL, PAGE)),
    *(rate_row("insert", size, "fio", 0.7) for size in (LONG, HUGE)),
    *(rate_row("insert", size, KVROCKS, 1.5) for size in (SMALL, PAGE)),
    rate_row("get", PAGE, "fio", 0.7),
    *(rate_row("get", size, "fio", 0.8) for size in (LONG, HUGE)),
    rate_row("get", PAGE, KVROCKS, 1.5),
    *(
        cost_row(
            f"space-{size.name}",
            f"Space after inserts of {size.title}",
            1.3,
            partial(part, measure_inserts, size, "space"),
        )
        for size in (SMALL, PAGE, LONG, HUGE)
    ),
    *(
        cost_row(
            f"overwrite-{size.name}",
            f"Space under overwrites of {size.title}",
            1.6,
            partial(overwritten_space, size),
        )
        for size in (SMALL, PAGE, LONG, HUGE)
    ),
    *(
        cost_row(
            f"written-{size.name}",
            f"Bytes written for inserts of {size.title}",
            1.3,
            partial(part, measure_inserts, size, "written"),
        )
        for size in (PAGE, LONG, HUGE)
    ),
    Row(
        "storage-start",
        "From the start to the first GET's answer",
        "ms",
        "a tenth of the keys",
        Target("ratio", "within", 2),
        first_answer,
    ),
]
