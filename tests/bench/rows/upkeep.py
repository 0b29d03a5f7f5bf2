"""A store that is changed for long: spilling, appends, churn and deletions."""

import socket
import time
from functools import partial
from statistics import mean, median

import device
from model import MIB, BenchError, Row, Samples, Setting, Target, alternate, shared
from programs import BIN, DEADLINE_S, Figures, Server, dialogue, free_port, valkey, watch

from rows.disk import settle
from rows.storage import KIB, PAGE, Scale, cut_short, insert, open_store, scale_of, scratch

APPEND_BYTES, PIPELINE = 100, 50
CHURN_MEDIAN_BYTES = 4 * KIB
# Of kvbench's `cache` mix: its mean size over its median, and the share of plain puts.
CHURN_MEAN = mean((share / (1024 - share)) ** 0.75 for share in (i + 0.5 for i in range(1024)))
CHURN_STORES = 0.2


def spill(setting: Setting) -> Samples:
    scale = scale_of(setting)
    budget = f"{scale.data_bytes // 2 // MIB}M"
    runs: list[Figures] = []

    def rate(durability: str) -> float:
        options = {"durability": durability, "disk_budget": budget, "when_disk_full": "evict"}
        with scratch(setting) as folder, open_store(folder, scale, **options) as server:
            runs.append(insert(server, scale, PAGE))
        return runs[-1]["bytes_per_s"] / 1e6

    samples = alternate(setting.runs(3), lambda: rate("async"), lambda: rate("sync"))
    samples.note = f"`--disk-budget {budget} --when-disk-full evict`, {PAGE.puts:,} in flight"
    samples.note += cut_short(scale, PAGE, runs)
    return samples


def append_rate(link: socket.socket, count: int, seconds: float) -> float:
    """To a new key. It stops early once the time is up."""
    key = b"%020d" % time.monotonic_ns()
    words = (b"APPEND", key, b"x" * APPEND_BYTES)
    command = b"*3\r\n" + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
    done, start = 0, time.monotonic()
    while done < count and time.monotonic() < start + seconds:
        link.sendall(command * PIPELINE)
        replies = b""
        while replies.count(b"\n") < PIPELINE and (more := link.recv(1 << 16)):
            replies += more
        done += PIPELINE
        if not replies.endswith(b":%d\r\n" % (done * APPEND_BYTES)):
            raise BenchError(f"APPEND answered {replies[-200:]!r}")
    return done / (time.monotonic() - start)


def measure_appends(setting: Setting) -> Samples:
    scale, count, port = scale_of(setting), setting.size(20_000, 1000), free_port()
    with (
        open_store(setting.folder / "data", scale, resp_port=port),
        valkey(setting, appendonly="yes", appendfsync="always") as peer,
        socket.create_connection(("127.0.0.1", port), DEADLINE_S) as ours,
        socket.socket(socket.AF_UNIX) as theirs,
    ):
        theirs.settimeout(DEADLINE_S)
        theirs.connect(peer.endpoint)
        return alternate(
            setting.runs(3),
            lambda: append_rate(ours, count, scale.peer_seconds),
            lambda: append_rate(theirs, count, scale.peer_seconds),
            fewer=lambda: append_rate(ours, count // 10, scale.peer_seconds),
        )


def appends(setting: Setting, *, beside_fewer: bool) -> Samples:
    both = shared("appends", lambda: measure_appends(setting))
    seconds = scale_of(setting).peer_seconds
    note = f"one connection, with pipelines of {PIPELINE}; a run stops after {seconds:g} s"
    return Samples(both.ours, both.others["fewer"] if beside_fewer else both.baseline, note)


def churn_once(setting: Setting, capacity: int) -> list[tuple[float, float]]:
    """For each tenth, the directory's peak in MiB, and the 99th percentile in µs."""
    fitting = round(capacity / (CHURN_MEDIAN_BYTES * CHURN_MEAN))
    mix = {"workload": "cache", "distribution": "uniform", "value_size": CHURN_MEDIAN_BYTES}
    mix |= {"keys": 2 * fitting, "ttl": "1h", "timeout": "120s"}
    scale = Scale(max(capacity // 2 // MIB, 16), capacity, 0, 0)
    runs: list[Figures] = []
    with (
        scratch(setting) as folder,
        open_store(folder, scale, disk_budget=capacity, when_disk_full="evict") as server,
    ):

        def tenth() -> None:
            ops = round(fitting / CHURN_STORES)
            runs.append(server.bench(no_load=True, ops=ops, in_flight=16, seed=len(runs), **mix))

        server.bench(ops=0, **mix)
        peaks = [max(watch(tenth, lambda: device.allocated_bytes(folder))) for _ in range(10)]
    return [(peak / MIB, run["p99_us"]) for peak, run in zip(peaks, runs, strict=True)]


def churn(figure: int, setting: Setting) -> Samples:
    capacity = setting.size(64, 8) * MIB
    runs = shared("churn", lambda: [churn_once(setting, capacity) for _ in range(setting.runs(3))])
    note = (
        f"`--disk-budget {capacity // MIB}M --when-disk-full evict`; kvbench's `cache` mix, 16 in "
        "flight, over twice the keys that fit, with values of 14 B to 1.2 MiB"
    )
    return Samples([run[-1][figure] for run in runs], [run[1][figure] for run in runs], note)


def scan_ms(server: Server) -> float:
    times = []
    with dialogue("kvctl", BIN / "kvctl", "-s", server.url) as ask:
        for _ in range(11):
            start = time.monotonic()
            # A scan that finds nothing answers with one line.
            if not (answer := ask("scan --prefix p")).startswith(("ok", "miss")):
                raise BenchError(f"the scan answered {answer}")
            times.append(1000 * (time.monotonic() - start))
    return median(times)


def scan_after_deletes(setting: Setting) -> Samples:
    keys, batch = setting.size(1_000_000, 20_000), 1000

    def lines(command: str, ending: str) -> str:
        return "".join(
            command + "".join(f" q{n:07}{ending}" for n in range(first, first + batch)) + "\n"
            for first in range(0, keys, batch)
        )

    puts, deletes = lines("mput", " v"), lines("mdel", "")
    samples = Samples([], note="no key has the prefix; the scans follow the last deletion at once")
    for _ in range(setting.runs(3)):
        options = {"memory": "256M", "log_size": "256M"}
        with scratch(setting) as folder, open_store(folder, scale_of(setting), **options) as server:
            server.ctl(given=puts)
            settle(server)
            samples.baseline.append(scan_ms(server))
            server.ctl(given=deletes)
            samples.ours.append(scan_ms(server))
            if server.ctl("scan", "--limit", 1):
                raise BenchError("not every key was deleted")
    return samples


def collector_share(setting: Setting) -> Samples:
    """Deleting every fifth key leaves garbage in each segment, but less than makes writers wait."""
    scale = scale_of(setting)
    keys = scale.keys(PAGE)
    with open_store(setting.folder / "data", scale) as server:
        server.load(keys, value_size=PAGE.bytes)
        names = [f"bench:{number:010x}" for number in range(0, keys, 5)]
        batches = (names[at : at + 1000] for at in range(0, len(names), 1000))
        server.ctl(given="".join(f"mdel {' '.join(batch)}\n" for batch in batches))
        seen = [(time.monotonic(), 0)]
        while time.monotonic() - seen[-1][0] < 3:
            if (worked_us := int(server.stats()["collector_us"])) > seen[-1][1]:
                seen.append((time.monotonic(), worked_us))
            time.sleep(0.005)
    if len(seen) < 4:
        raise BenchError("the collector had too little to do")
    share = (seen[-1][1] - seen[1][1]) / 1e6 / (seen[-1][0] - seen[1][0])
    return Samples([100 * share], note="from the end of its first segment to that of its last")


ROWS = [
    Row(
        "upkeep-spill",
        "Inserts of 4 KiB into a cache that spills, with `async`",
        "MB/s",
        "with `sync`",
        None,
        spill,
    ),
    Row(
        "upkeep-append",
        "20,000 synced `APPEND`s of 100 B to one key",
        "a second",
        "2,000 of them",
        Target("ratio", "at least", 0.7),
        partial(appends, beside_fewer=True),
    ),
    Row(
        "upkeep-append-valkey",
        "20,000 synced `APPEND`s of 100 B to one key",
        "a second",
        "Valkey, `appendfsync always`",
        None,
        partial(appends, beside_fewer=False),
    ),
    Row(
        "upkeep-churn-size",
        "Peak size in the last tenth of a churn of ten times the capacity",
        "MiB",
        "the second tenth",
        Target("ratio", "at most", 1.1),
        partial(churn, 0),
    ),
    Row(
        "upkeep-churn-tail",
        "99th percentile in the last tenth of that churn",
        "µs",
        "the second tenth",
        Target("ratio", "at most", 1.5),
        partial(churn, 1),
    ),
    Row(
        "upkeep-collector",
        "Share of the time that the collector works, after a fifth of the keys were deleted",
        "%",
        "",
        Target("figure", "at most", 55),
        collector_share,
    ),
    Row(
        "upkeep-scan",
        "Scan of prefix `p` after 1 M keys `q…` were deleted, median",
        "ms",
        "before",
        Target("ratio", "at most", 2),
        scan_after_deletes,
    ),
]
