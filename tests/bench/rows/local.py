"""Clients on the server's host, with no disk, beside Valkey and memcpy."""

from functools import partial

from model import MIB, BenchError, Row, Samples, Setting, Target, alternate
from programs import BASELINES, figures, kvserver, status_bytes, valkey

BATCH = 32


def short_values(work: str, batch: int, setting: Setting) -> Samples:
    """One at a time it gives the median latency, and in batches the rate."""
    keys, seconds = setting.size((1_000_000, 0.5), (20_000, 0.2))
    figure = "p50_us" if batch == 1 else "ops_per_s"
    options = {"keys": keys, "batch": batch, "duration": f"{round(seconds * 1000)}ms"}
    command = "get" if work == "get" else "set"
    with kvserver(memory="256M") as server, valkey(setting) as peer:
        server.load(keys)
        peer.bench("load", keys)

        def ours() -> float:
            if work == "get":  # A new mapping faults once on each page.
                return server.gets(**options, warmup=keys)[figure]
            return server.bench(**options, workload="put", no_load=True, warmup=1000)[figure]

        return alternate(
            setting.runs(), ours, lambda: peer.bench(command, keys, seconds, pipeline=batch)[figure]
        )


def long_values(work: str, setting: Setting) -> Samples:
    size, keys, ops = 32 * MIB, 4, setting.size(60, 8)
    options = {"keys": keys, "value_size": size, "ops": ops, "warmup": 16}
    with kvserver(memory="256M") as server:
        server.load(keys, value_size=size)

        def ours() -> float:
            if work == "get":
                return size / server.gets(**options, register=True)["p50_us"]
            return size / server.bench(**options, workload="put", no_load=True)["p50_us"]

        return alternate(
            setting.runs(),
            ours,
            lambda: size / figures(BASELINES / "bare_copy", size, keys, ops)["p50_us"],
        )


def memory_per_key(setting: Setting) -> Samples:
    keys = setting.size(1_000_000, 20_000)

    def ours() -> float:
        with kvserver(memory="256M") as server:
            before = status_bytes(server.pid, "RssAnon")
            server.load(keys)
            if int(server.stats()["keys"]) != keys:
                raise BenchError("the server did not keep every key")
            return (status_bytes(server.pid, "RssAnon", "RssShmem") - before) / keys

    def baseline() -> float:
        with valkey(setting) as peer:
            before = status_bytes(peer.pid, "RssAnon")
            peer.bench("load", keys)
            return (status_bytes(peer.pid, "RssAnon") - before) / keys

    samples = alternate(1, ours, baseline)
    samples.note = "the arena's resident pages, index included, and what either heap grew by"
    return samples


ROWS = [
    *(
        Row(
            f"local-{work}",
            f"{work.upper()}, median",
            "µs",
            "Valkey",
            Target("speedup", "at least", bound),
            partial(short_values, work, 1),
        )
        for work, bound in (("get", 60), ("put", 8))
    ),
    *(
        Row(
            f"local-{work}-batch",
            f"{work.upper()}s in batches of {BATCH}",
            "a second",
            "Valkey, pipelined",
            Target("ratio", "at least", bound),
            partial(short_values, work, BATCH),
        )
        for work, bound in (("get", 8), ("put", 3))
    ),
    *(
        Row(
            f"local-{work}-long",
            f"32 MiB {work.upper()}, median",
            "MB/s",
            "`memcpy`",
            Target("ratio", "at least", bound),
            partial(long_values, work),
        )
        for work, bound in (("get", 0.75), ("put", 0.4))
    ),
    Row(
        "memory-per-key",
        "Memory for each key",
        "B",
        "Valkey",
        Target("ratio", "at most", 1.2),
        memory_per_key,
        counted=True,
    ),
]
