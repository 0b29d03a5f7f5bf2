"""How well a server with no disk uses its arena, and chooses what to keep."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from model import LLM_BLOCK_BYTES, MIB, Row, Samples, Setting, Target
from programs import Server, kvserver, watch

BLOCK_BYTES = 4000


def size_shift(setting: Setting) -> Samples:
    arena, large = setting.size((1024 * MIB, LLM_BLOCK_BYTES), (64 * MIB, 2 * MIB + 28))
    with kvserver(memory=arena) as server:

        def fill(value_size: int, key_size: int) -> None:
            """Writes more than fits. Keys of different sizes are different keys."""
            count = arena * 5 // 4 // (value_size + 40)
            server.load(count, value_size=value_size, key_size=key_size)

        def used_percent() -> float:
            stats = server.stats()
            return 100 * int(stats["arena_used_bytes"]) / int(stats["arena_bytes"])

        fill(200, 16)
        phases = {
            "filled with small values": used_percent(),
            "lowest under large ones": min(watch(lambda: fill(large, 17), used_percent)),
            "lowest under small ones again": min(watch(lambda: fill(200, 18), used_percent)),
        }
    seen = ", ".join(f"{name} {percent:.1f}%" for name, percent in phases.items())
    return Samples([min(phases.values())], note=f"the arena has {arena // MIB} MiB", observed=seen)


def blocks_held(memory: int, offered: int) -> int:
    with kvserver(memory=memory) as server:
        server.load(offered, value_size=BLOCK_BYTES)
        return int(server.stats()["keys"])


def trace_hits(blocks: int, figure: str, setting: Setting) -> Samples:
    # A trial fill finds the arena that holds about this many, whatever the overheads are.
    memory = blocks * BLOCK_BYTES
    memory = round(memory * blocks / blocks_held(memory, 2 * blocks) / MIB) * MIB
    limit = {"ops": 2 * blocks} if setting.quick else {}
    samples, held = Samples([]), []
    for _ in range(setting.runs(2)):
        with kvserver(memory=memory) as server:
            result = server.bench(trace=setting.trace, value_size=BLOCK_BYTES, **limit)
        samples.ours.append(result[figure])
        samples.baseline.append(result[f"lru_{figure}"])
        held.append(int(result["lru_blocks"]))
    samples.note = "LRU has room for the most blocks that the server held"
    samples.observed = f"it held {max(held):,} blocks"
    return samples


def beside_a_flood(setting: Setting) -> Samples:
    quota = setting.size(64 * MIB, 16 * MIB)
    replay = {"trace": setting.trace, "value_size": BLOCK_BYTES}
    replay |= {"ops": 10_000} if setting.quick else {}
    flood = {"workload": "put", "no_load": True, "keys": 10**9, "value_size": 20_000, "batch": 16}
    samples, flooded = Samples([]), []
    for _ in range(setting.runs(3)):
        # An arena keeps 2 MiB for itself, of which each of two namespaces bears half.
        with kvserver(memory=quota + MIB) as server:
            samples.baseline.append(server.bench(**replay)["hit_ratio"])
        both = f"quiet={quota},flood={quota}"
        with kvserver(memory=2 * quota, namespaces=both) as server, ThreadPoolExecutor(1) as pool:
            quiet, flooder = (
                Server(server.pid, f"{server.url}?namespace={name}") for name in ("quiet", "flood")
            )
            flooder.bench(ops=quota // 5000, **flood)
            replaying, seed = pool.submit(partial(quiet.bench, **replay)), 1
            while not replaying.done():
                flooder.bench(duration="200ms", seed=(seed := seed + 1), **flood)
            samples.ours.append(replaying.result()["hit_ratio"])
            rows = map(json.loads, server.ctl("namespace", "list", "--json").splitlines())
            flooded += [
                row["evictions"] * 20_000 // quota for row in rows if row["name"] == "flood"
            ]
    samples.note = f"two quotas of {quota // MIB} MiB fill the arena"
    samples.observed = f"the flood replaced all of its keys at least {min(flooded)} times"
    return samples


ROWS = [
    Row(
        "cache-shift",
        "Arena in use through a shift from 200 B to 32 MiB values and back, lowest",
        "%",
        "",
        Target("figure", "at least", 85),
        size_shift,
        counted=True,
    ),
    *(
        Row(
            f"cache-trace-{blocks}",
            f"LLM trace, room for about {blocks:,} blocks",
            "hit ratio",
            "exact LRU",
            Target("ratio", "at least", 0.95),
            partial(trace_hits, blocks, "hit_ratio"),
            needs="trace",
            counted=True,
        )
        for blocks in (4000, 16000, 32000)
    ),
    *(
        Row(
            f"cache-leading-{blocks}",
            f"LLM trace, leading hits only, room for about {blocks:,} blocks",
            "hit ratio",
            "exact LRU",
            Target("ratio", "at least", target),
            partial(trace_hits, blocks, "leading_hit_ratio"),
            needs="trace",
            counted=True,
        )
        for blocks, target in ((4000, 1.4), (16000, 1.1), (32000, 1.0))
    ),
    Row(
        "cache-namespace",
        "LLM trace in a namespace, while another is flooded",
        "hit ratio",
        "a server of that size to itself",
        Target("ratio", "at least", 0.98),
        beside_a_flood,
        needs="trace",
        counted=True,
    ),
]
