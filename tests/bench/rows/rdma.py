"""GET and PUT over RDMA, beside plain verbs, perftest and Redis."""

import os
from functools import partial

import perftest
from model import MIB, BenchError, Row, Samples, Setting, Target, alternate
from programs import BASELINES, daemon, free_port, kvserver, redis_over_tcp, run

# The default of both the library and kvserver. The bare loops are given it too.
SPIN_US = 200
BARE_BYTES = 128


def key_count(setting: Setting) -> int:
    return setting.size(2000 if setting.software_rdma else 1_000_000, 50)


def op_count(setting: Setting) -> int:
    return setting.size(1024 if setting.software_rdma else 200_000, 256)


def arena_bytes(setting: Setting) -> int:
    return max(setting.size(256, 32) * MIB, 512 * key_count(setting))


def pinning(setting: Setting) -> tuple[list[object], list[object]]:
    """For the client and the servers: a software echo's time depends on where they run."""
    cores = sorted(os.sched_getaffinity(0))
    if setting.server_host.shell or not setting.software_rdma:
        return [], []
    return ["taskset", "-c", cores[0]], ["taskset", "-c", cores[-1]]


def beside_verbs(work: str, setting: Setting) -> Samples:
    host, keys, ops, port = setting.server_host, key_count(setting), op_count(setting), free_port()
    client_core, server_core = pinning(setting)
    bare = [host.address, port, SPIN_US]
    with (
        kvserver(host, server_core, memory=arena_bytes(setting), poll_us=SPIN_US) as server,
        daemon("ready", *server_core, BASELINES / "bare_server", *bare, host=host),
    ):
        server.load(keys)
        program = [*client_core, BASELINES / "beside_verbs"]
        output = run(*program, work, server.url, keys, *bare, setting.runs(15), ops)
    medians = [float(word) for word in output.split()]
    samples = Samples(medians[0::2], medians[1::2], f"{keys:,} keys")
    if work == "warm":
        check = perftest.latency_us("ib_read_lat", host, BARE_BYTES, ops)
        samples.note += f"; `ib_read_lat` gives {check:.3g} µs"
    elif work == "put":
        check = perftest.latency_us("ib_send_lat", host, BARE_BYTES, ops)
        samples.note += f"; twice `ib_send_lat`, which never sleeps, is {2 * check:.3g} µs"
    return samples


def get_beside_redis(setting: Setting) -> Samples:
    keys, host = (
        min(key_count(setting), 200 if setting.software_rdma else 10_000),
        setting.server_host,
    )
    with kvserver(host, memory="32M") as server, redis_over_tcp(host) as peer:
        server.load(keys)
        peer.bench("load", keys)

        def ours() -> float:
            result = server.gets(keys=keys, ops=4 * op_count(setting), warmup=8 * keys)
            if result["warm_ratio"] < 0.95:
                raise BenchError(f"only {result['warm_ratio']:.0%} of the GETs were warm")
            return result["p50_us"]

        samples = alternate(
            setting.runs(), ours, lambda: peer.bench("get", keys, setting.size(0.7, 0.3))["p50_us"]
        )
    samples.note = f"{keys:,} keys"
    return samples


def long_values(work: str, program: str, setting: Setting) -> Samples:
    size, host = setting.size(32 * MIB, 8 * MIB), setting.server_host
    ops = setting.size(2 if setting.software_rdma else 200, 1)
    options = {"keys": 1, "value_size": size, "timeout": "120s", "ops": ops, "register": True}
    with kvserver(host, memory="128M") as server:
        server.load(1, value_size=size)

        def ours() -> float:
            if work == "get":
                return size / server.gets(**options)["mean_us"]
            return size / server.bench(**options, workload="put", no_load=True)["mean_us"]

        samples = alternate(
            setting.runs(15),
            ours,
            lambda: perftest.bytes_per_s(program, host, MIB, ops * size // MIB) / 1e6,
        )
    samples.note = "`perftest` moves as much, 1 MiB at a time, and checks nothing"
    return samples


def round_trips(setting: Setting) -> Samples:
    keys = setting.size(50_000 if setting.software_rdma else 1_000_000, 2000)
    with kvserver(setting.server_host, memory=16 * MIB + 1536 * keys) as server:
        server.load(keys, workload="c")
        result = server.gets(
            workload="c", keys=keys, token_cache=keys // 10, warmup=keys, ops=keys // 2
        )
    return Samples([result["round_trips_per_op"]], note=f"{keys:,} keys")


rdma_row = partial(Row, needs="rdma", two_hosts=True)
ROWS = [
    *(
        rdma_row(name, f"{title}, median", "µs", baseline, target, partial(beside_verbs, work))
        for name, work, title, baseline, target in (
            ("rdma-get-warm", "warm", "Warm GET", "bare READ", Target("ratio", "at most", 1.1)),
            ("rdma-get-cold", "cold", "Cold GET", "bare READ", Target("ratio", "at most", 2.2)),
            ("rdma-put", "put", "PUT", "bare echo", Target("ratio", "at most", 1.2)),
            (
                "rdma-get-batch",
                "batch",
                "Batch of 32 warm GETs",
                "32 chained READs",
                Target("speedup", "at least", 0.9),
            ),
        )
    ),
    rdma_row(
        "rdma-get-redis",
        "Warm GET, median",
        "µs",
        "Redis over TCP",
        Target("speedup", "at least", 3),
        get_beside_redis,
    ),
    *(
        rdma_row(
            f"rdma-{work}-long",
            f"32 MiB {work.upper()}",
            "MB/s",
            f"`{program}`",
            Target("ratio", "at least", 0.9),
            partial(long_values, work, program),
        )
        for work, program in (("get", "ib_read_bw"), ("put", "ib_send_bw"))
    ),
    rdma_row(
        "rdma-round-trips",
        "YCSB C, tokens for a tenth of the keys",
        "round trips a GET",
        "",
        Target("figure", "at most", 1.35),
        round_trips,
        counted=True,
    ),
]
