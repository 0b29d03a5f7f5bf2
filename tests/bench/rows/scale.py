"""Whether an operation costs more with ten times the keys, or fifty times the connections."""

from functools import partial

from counting import FEW, MANY, Work, caller, counts_of, few_keys, many_connections
from model import BenchError, Row, Samples, Setting, Target
from programs import BASELINES, kvserver, status_bytes, watch


def more_keys(kind: str, setting: Setting) -> Samples:
    keys = few_keys(setting)
    both = (counts_of(Work(kind, count), setting) for count in (10 * keys, keys))
    many, few = (counts.client + counts.server for counts in both)
    return Samples([many], [few], f"{10 * keys:,} keys and {keys:,}")


def more_connections(setting: Setting) -> Samples:
    works = (Work("put", few_keys(setting), count) for count in (many_connections(setting), FEW))
    many, few = (counts_of(work, setting).server for work in works)
    return Samples([many], [few], "one PUT at a time, on each connection in turn")


def connection_memory(setting: Setting) -> Samples:
    work = Work("put", 200, many_connections(setting))
    with (
        kvserver(setting.rdma_address, memory="16M") as server,
        caller(server, setting, BASELINES / "count_work", "plain") as call,
    ):
        server.load(work.keys)
        before = status_bytes(server.pid, "VmRSS")
        sizes = watch(lambda: call(work), lambda: status_bytes(server.pid, "VmRSS"))
    if max(sizes) <= before:
        raise BenchError("the connections came and went unseen")
    note = "the growth of its resident size, with the queues that the device maps into it"
    return Samples([(max(sizes) - before) / work.connections / 1024], note=note)


scale_row = partial(Row, unit="instructions", target=Target("ratio", "at most", 1.2), counted=True)
keys_row = partial(scale_row, baseline="a tenth of the keys")
rdma_row = partial(keys_row, needs="rdma")
ROWS = [
    keys_row("scale-get-local", "Local GET", measure=partial(more_keys, "cold")),
    keys_row("scale-put-local", "Local PUT, both sides", measure=partial(more_keys, "put")),
    rdma_row("scale-get-rdma", "Cold GET over RDMA", measure=partial(more_keys, "cold")),
    rdma_row("scale-put-rdma", "PUT over RDMA, both sides", measure=partial(more_keys, "put")),
    scale_row(
        "scale-connections",
        f"PUT with {MANY} RDMA connections, server",
        baseline=f"{FEW} connections",
        measure=more_connections,
        needs="rdma",
    ),
    Row(
        "scale-connection-memory",
        f"Server's memory for each of {MANY} RDMA connections",
        "KiB",
        "",
        Target("figure", "at most", 64),
        connection_memory,
        needs="rdma",
        counted=True,
    ),
]
