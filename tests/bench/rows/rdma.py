"""GET and PUT over RDMA, beside plain verbs, perftest and Redis."""

from collections.abc import Iterator
from contextlib import contextmanager

import perftest
from model import MIB, BenchError, Row, Samples, Setting, Target, alternate
from programs import BASELINES, Server, daemon, figures, free_port, kvserver, redis

# The defaults of the library and of kvserver. Both sides of a row are given them.
CLIENT_SPIN_US = 200
SERVER_POLL_US = 200
BARE_BYTES = 128
# An emulated guest's speed can halve from one second to the next, so its runs are many and short.
SHORT_RUNS = 21


def key_count(setting: Setting) -> int:
    return setting.size(200 if setting.software_rdma else 10_000, 50)


def op_count(setting: Setting) -> int:
    return setting.size(1000 if setting.software_rdma else 200_000, 300)


@contextmanager
def loaded_server(setting: Setting) -> Iterator[Server]:
    with kvserver(setting.rdma_address, memory="32M", poll_us=SERVER_POLL_US) as server:
        server.load(key_count(setting))
        yield server


def bare_us(setting: Setting, loop: str) -> float:
    program, where = BASELINES / "bare_verbs", [setting.rdma_address, free_port()]
    with daemon("ready", program, "serve", *where, SERVER_POLL_US):
        return figures(program, loop, *where, CLIENT_SPIN_US, op_count(setting))["p50_us"]


def get_us(setting: Setting, server: Server, warm: bool) -> float:
    keys = key_count(setting)
    result = server.gets(
        keys=keys,
        ops=op_count(setting),
        spin_us=CLIENT_SPIN_US,
        warmup=8 * keys if warm else keys,
        token_cache=16 * keys if warm else 0,
    )
    if result["one_sided_ratio"] < 0.99 or abs(result["warm_ratio"] - warm) > 0.05:
        raise BenchError(
            f"the GETs took another path: {result['one_sided_ratio']:.0%} were one-sided, "
            f"and {result['warm_ratio']:.0%} warm"
        )
    return result["p50_us"]


def get_beside_read(setting: Setting, warm: bool) -> Samples:
    with loaded_server(setting) as server:
        samples = alternate(
            setting.runs(SHORT_RUNS),
            lambda: get_us(setting, server, warm),
            lambda: bare_us(setting, "read"),
        )
    check = perftest.latency_us("ib_read_lat", setting.rdma_address, BARE_BYTES, op_count(setting))
    samples.note = f"{key_count(setting):,} keys; `ib_read_lat`: {check:.4g} µs"
    return samples


def put(setting: Setting) -> Samples:
    with loaded_server(setting) as server:
        samples = alternate(
            setting.runs(SHORT_RUNS),
            lambda: server.bench(
                workload="put",
                no_load=True,
                keys=key_count(setting),
                ops=op_count(setting),
                warmup=200,
                spin_us=CLIENT_SPIN_US,
            )["p50_us"],
            lambda: bare_us(setting, "echo"),
        )
    check = perftest.latency_us("ib_send_lat", setting.rdma_address, BARE_BYTES, op_count(setting))
    samples.note = f"twice `ib_send_lat`, which never sleeps: {2 * check:.4g} µs"
    return samples


def get_beside_redis(setting: Setting) -> Samples:
    keys = key_count(setting)
    with loaded_server(setting) as server, redis(setting, tcp=True) as peer:
        peer.bench("load", keys)
        return alternate(
            setting.runs(),
            lambda: get_us(setting, server, warm=True),
            lambda: peer.bench("get", keys, setting.size(1, 0.3))["p50_us"],
        )


def long_get(setting: Setting) -> Samples:
    size = setting.size(32 * MIB, 8 * MIB)
    ops = setting.size(3 if setting.software_rdma else 200, 1)
    with kvserver(setting.rdma_address, memory="128M") as server:
        work = {"keys": 1, "value_size": size, "timeout": "120s"}
        server.bench(**work, ops=0)

        def ours() -> float:
            result = server.gets(**work, ops=ops, register=True)
            return size / result["mean_us"]

        samples = alternate(
            setting.runs(3),
            ours,
            lambda: perftest.read_bytes_per_s(setting.rdma_address, MIB, ops * size // MIB) / 1e6,
        )
    samples.note = "into registered memory; `ib_read_bw` reads as much, 1 MiB at a time"
    return samples


def round_trips(setting: Setting) -> Samples:
    keys = setting.size(50_000 if setting.software_rdma else 1_000_000, 2000)
    with kvserver(setting.rdma_address, memory=16 * MIB + 1536 * keys) as server:
        server.load(keys, workload="c")
        result = server.gets(
            workload="c", keys=keys, token_cache=keys // 10, warmup=keys, ops=keys // 2
        )
    return Samples([result["round_trips_per_op"]], note=f"{keys:,} keys")


ROWS = [
    Row(
        "rdma-get-warm",
        "Warm GET, median",
        "µs",
        "bare READ",
        Target("ratio", "at most", 1.2),
        lambda setting: get_beside_read(setting, warm=True),
        needs="rdma",
    ),
    Row(
        "rdma-get-cold",
        "Cold GET, median",
        "µs",
        "bare READ",
        Target("ratio", "at most", 2.4),
        lambda setting: get_beside_read(setting, warm=False),
        needs="rdma",
    ),
    Row(
        "rdma-put",
        "PUT, median",
        "µs",
        "bare echo",
        Target("ratio", "at most", 1.4),
        put,
        needs="rdma",
    ),
    Row(
        "rdma-get-redis",
        "Warm GET, median",
        "µs",
        "Redis over TCP",
        Target("speedup", "at least", 3),
        get_beside_redis,
        needs="rdma",
    ),
    Row(
        "rdma-get-long",
        "32 MiB GET",
        "MB/s",
        "`ib_read_bw`",
        Target("ratio", "at least", 0.85),
        long_get,
        needs="rdma",
    ),
    Row(
        "rdma-round-trips",
        "YCSB C, tokens for a tenth of the keys",
        "round trips a GET",
        "",
        Target("figure", "at most", 1.35),
        round_trips,
        needs="rdma",
    ),
]
