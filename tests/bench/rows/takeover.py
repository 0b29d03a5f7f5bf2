"""A full cache that changes hands under load."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from model import MIB, BenchError, Row, Samples, Setting, Target
from programs import BIN, DEADLINE_S, Server, daemon, flags, free_port

VALUE_BYTES = 1000
BYTES_PER_KEY = 1085  # with its record and its share of the index
FULL = 0.975  # any fuller, and overwrites would evict
LOAD_S = 3


def count_on_redis_port(port: int) -> float:
    """On one connection, which must last. Returns its longest call, in µs."""
    longest, count = 0.0, 0
    with socket.create_connection(("127.0.0.1", port), DEADLINE_S) as link:
        link.sendall(b"DEL count\r\n")
        link.recv(100)
        until = time.monotonic() + LOAD_S
        while (began := time.monotonic()) < until:
            link.sendall(b"INCR count\r\n")
            count += 1
            if (reply := link.recv(100)) != b":%d\r\n" % count:
                raise BenchError(f"increment {count} was answered {reply!r}")
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.001)
    return 1e6 * longest


def pause(durability: str, setting: Setting) -> Samples:
    memory = setting.size(4096 if durability == "none" else 1024, 128) * MIB
    keys = int(memory * FULL / BYTES_PER_KEY)
    port, resp_port = free_port(), free_port()
    options: dict[str, object] = {"memory": memory, "durability": durability, "threads": 1}
    options |= {"port": port, "resp_port": resp_port, "socket": setting.folder / "kv.sock"}
    options |= {} if durability == "none" else {"data_dir": setting.folder / "data"}
    command = [BIN / "kvserver", "--take-over", *flags(options)]
    local, tcp = Server(0, f"local://{options['socket']}"), Server(0, f"tcp://127.0.0.1:{port}")
    data: dict[str, object] = {"keys": keys, "value_size": VALUE_BYTES}

    def load(server: Server) -> float:
        mix: dict[str, object] = {"workload": "a", "distribution": "uniform", "ops": 10**9}
        return server.gets(duration=f"{LOAD_S}s", **mix, **data)["max_us"]

    def pause_ms(take_over: bool) -> float:
        with ThreadPoolExecutor() as pool:
            loads = [pool.submit(load, server) for server in (local, tcp)]
            loads.append(pool.submit(count_on_redis_port, resp_port))
            time.sleep(LOAD_S / 2)
            if take_over:
                servers.enter_context(daemon("info: ready", *command))
            if any(each.done() for each in loads):
                raise BenchError(f"a load ended too soon: {[each.result() for each in loads]}")
            return max(each.result() for each in loads) / 1000

    samples = Samples([])
    with ExitStack() as servers:
        servers.enter_context(daemon("info: ready", *command))
        local.load(keys, value_size=VALUE_BYTES)
        for _ in range(setting.runs()):
            samples.baseline.append(pause_ms(False))
            samples.ours.append(pause_ms(True))
        stats = local.stats()
        if (stats["keys"], stats["disk_loads"], stats["warm_keys"]) != (str(keys + 1), "0", "0"):
            raise BenchError(f"of {keys + 1} keys, {stats['keys']} are in memory, or were reloaded")
        local.gets(ops=keys, batch=64, **data)
    samples.note = (
        f"values have {VALUE_BYTES:,} B; the clients are a local and a TCP one (half reads, half "
        "writes) and a Redis client; the row fails if a key is lost or a call fails"
    )
    samples.observed = f"{keys:,} keys filled {int(stats['arena_used_bytes']) / memory:.0%} of it"
    return samples


ROWS = [
    Row(
        "takeover-pause",
        "Longest pause in a take-over of a full 4 GiB cache under load",
        "ms",
        "with no take-over",
        Target("figure", "under", 200),
        partial(pause, "none"),
    ),
    Row(
        "takeover-pause-sync",
        "The same of 1 GiB, with `sync`",
        "ms",
        "with no take-over",
        None,
        partial(pause, "sync"),
    ),
]
