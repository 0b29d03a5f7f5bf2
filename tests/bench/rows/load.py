"""Work that must not slow down as clients or keys multiply."""

import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from model import MIB, VALUE_BYTES, BenchError, Row, Samples, Setting, Target, alternate
from programs import DEADLINE_S, Figures, Server, cpu_seconds, free_port, kvserver, run, valkey

KEY_COST_BYTES = 140  # of the arena, for a 64 B value, its key and its share of the index


def keys_held(server: Server) -> int:
    return int(server.stats()["keys"])


def many_clients(workload: str, setting: Setting) -> Samples:
    keys = setting.size(100_000, 2000)
    with kvserver() as server:
        server.load(keys)

        def rate(clients: int) -> float:
            ms = setting.size(1000 if clients > 4 else 400, 50)
            options = {"workload": workload, "keys": keys, "value_size": VALUE_BYTES}
            options |= {"clients": clients, "duration": f"{ms}ms", "warmup": keys // 4}
            return server.bench(no_load=True, **options)["ops_per_s"]

        few = {str(clients): partial(rate, clients) for clients in (2, 3, 4)}
        samples = alternate(setting.runs(3), partial(rate, 64), partial(rate, 1), **few)
    series = {"1": samples.baseline} | samples.others
    best = max(series, key=lambda clients: median(series[clients]))
    return Samples(samples.ours, series[best], observed=f"the best was with {best}")


def full_cache_tail(setting: Setting) -> Samples:
    many, few = setting.size((2_000_000, 100_000), (60_000, 30_000))
    fresh_keys = itertools.count(10**8, 10**8)

    def p9999_us(server: Server) -> float:
        before = server.stats()["evictions"]
        options = {"keys": next(fresh_keys), "distribution": "uniform", "warmup": 1000}
        duration = setting.size("1s", "100ms")
        result = server.bench(workload="insert", no_load=True, duration=duration, **options)
        if server.stats()["evictions"] == before:
            raise BenchError("the server evicted nothing during a run")
        return result["p9999_us"]

    with (
        kvserver(memory=many * KEY_COST_BYTES + 5 * MIB) as large,
        kvserver(memory=few * KEY_COST_BYTES + 5 * MIB) as small,
    ):
        large.load(many * 3 // 2 + 50_000)
        small.load(few * 3 // 2 + 50_000)
        samples = alternate(setting.runs(), partial(p9999_us, large), partial(p9999_us, small))
        samples.note = "each key is new"
        samples.observed = f"they held {keys_held(large):,} and {keys_held(small):,} keys"
    return samples


def expiry(setting: Setting) -> Samples:
    count, first_ms, last_ms = setting.size((1_000_000, 4000, 14_000), (5000, 2000, 2500))
    keys = [f"bench:{number:010}" for number in range(count)]
    value, chance = "v" * VALUE_BYTES, random.Random(1)
    ttls = [chance.randrange(first_ms, last_ms) for _ in keys]

    def cpu_us(later_ms: int, remove: Callable[[Server], object]) -> float:
        """For each key. The workers do not poll, since that would count the client's time."""
        lines = (
            f"SET {k} {value} PX {ms + later_ms}\r\n" for k, ms in zip(keys, ttls, strict=True)
        )
        port = free_port()
        with kvserver(resp_port=port, poll_us=0) as server:
            run("redis-cli", "-p", port, "--pipe", given="".join(lines))
            before = cpu_seconds(server.pid)
            if keys_held(server) != count:
                raise BenchError("keys were gone before the timing began")
            remove(server)
            deadline = time.monotonic() + DEADLINE_S
            while keys_held(server):
                if time.monotonic() > deadline:
                    raise BenchError("the keys did not go")
                time.sleep(0.25)
            return 1e6 * (cpu_seconds(server.pid) - before) / count

    def delete(server: Server) -> None:
        batches = (" ".join(keys[at : at + 1000]) for at in range(0, count, 1000))
        server.ctl(given="".join(f"mdel {batch}\n" for batch in batches))

    samples = alternate(
        1,
        lambda: cpu_us(0, lambda _: time.sleep(last_ms / 1000)),
        lambda: cpu_us(1000 * DEADLINE_S, delete),
    )
    samples.note = (
        f"TTLs of {first_ms / 1000:g} to {last_ms / 1000:g} s in random order; deletes go in the "
        "order of loading, in local batches of 1,000"
    )
    return samples


def flush_wait(setting: Setting) -> Samples:
    keys, seconds = setting.size((2_000_000, 1.5), (20_000, 0.5))

    def longest_us(write: Callable[[], Figures], flush: Callable[[], object]) -> float:
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(write)
            time.sleep(0.1)
            flush()
            if writing.done() and not setting.quick:
                raise BenchError("the flush outlasted the other client")
            return writing.result()["max_us"]

    def ours() -> float:
        with kvserver(memory=64 * MIB + 2 * keys * KEY_COST_BYTES) as server:
            server.load(keys)
            options = {"keys": 1000, "warmup": 1000, "duration": f"{round(1000 * seconds)}ms"}
            write = partial(server.bench, workload="put", no_load=True, **options)
            return longest_us(write, partial(server.ctl, "flush"))

    def theirs() -> float:
        with valkey(setting) as peer:
            peer.bench("load", keys)
            write = partial(peer.bench, "set", 1000, seconds)
            return longest_us(write, partial(peer.cli, "FLUSHALL", "ASYNC"))

    samples = alternate(setting.runs(3), ours, theirs)
    samples.note = f"it writes one key at a time for {seconds:g} s, while the memory is freed too"
    return samples


def dump(setting: Setting) -> Samples:
    keys = setting.size(50_000, 1000)

    def us_per_key(server: Server, count: int) -> float:
        start = time.monotonic()
        lines = server.ctl("dump")
        seconds = time.monotonic() - start
        if lines.count("bench:") != count:
            raise BenchError("the dump does not have each key once")
        return 1e6 * seconds / count

    with kvserver() as large, kvserver() as small:
        large.load(10 * keys)
        small.load(keys)
        return alternate(
            setting.runs(3), partial(us_per_key, large, 10 * keys), partial(us_per_key, small, keys)
        )


ROWS = [
    *(
        Row(
            f"load-clients-{name}",
            f"Local {title}, 64 clients",
            "a second",
            "the best of 1 to 4 clients",
            Target("ratio", "at least", 0.7),
            partial(many_clients, workload),
        )
        for name, workload, title in (("put", "put", "PUT"), ("ycsb", "a", "YCSB A"))
    ),
    Row(
        "load-full-tail",
        "PUT in a full cache of about 2 M keys, 99.99th percentile",
        "µs",
        "about 100,000 keys",
        Target("ratio", "within", 1.5),
        full_cache_tail,
    ),
    Row(
        "load-expiry",
        "Expiry of 1 M keys with mixed TTLs, the server's CPU time",
        "µs a key",
        "deleting them",
        Target("ratio", "at most", 3),
        expiry,
    ),
    Row(
        "load-flush",
        "Longest wait of another client during a flush of 2 M keys",
        "µs",
        "Valkey's `FLUSHALL ASYNC`",
        Target("ratio", "at most", 1),
        flush_wait,
    ),
    Row(
        "load-dump",
        "`kvctl dump` of a cache of 500,000 keys",
        "µs a key",
        "a tenth of the keys",
        Target("ratio", "at most", 1.2),
        dump,
    ),
]
