"""Whether an operation costs more with ten times the keys, or fifty times the connections."""

from collections.abc import Callable
from functools import partial

from counting import Work, client_instructions, server_instructions
from model import BenchError, Row, Samples, Setting, Target
from programs import BASELINES, figures, kvserver, status_bytes, watch

FEW, MANY = 10, 500


def more_keys(kind: str, count: Callable[[Work, Setting], float], setting: Setting) -> Samples:
    keys = setting.size(2000 if setting.rdma_address and setting.software_rdma else 100_000, 200)
    return Samples(
        [count(Work(kind, 10 * keys), setting)],
        [count(Work(kind, keys), setting)],
        f"{10 * keys:,} keys and {keys:,}",
    )


def more_connections(setting: Setting) -> Samples:
    many, few = (Work("put", 200, count) for count in (setting.size(MANY, 2 * FEW), FEW))
    return Samples(
        [server_instructions(many, setting)],
        [server_instructions(few, setting)],
        "one PUT at a time, on each connection in turn",
    )


def connection_memory(setting: Setting) -> Samples:
    work = Work("put", 200, setting.size(MANY, 2 * FEW))
    with kvserver(setting.rdma_address, memory=work.memory()) as server:
        server.load(work.keys)
        before = status_bytes(server.pid, "VmRSS")
        arguments = work.arguments(server.url, setting)
        sizes = watch(
            lambda: figures(BASELINES / "count_work", "plain", *arguments),
            lambda: status_bytes(server.pid, "VmRSS"),
        )
    if max(sizes) <= before:
        raise BenchError("the connections came and went unseen")
    note = "the growth of its resident size, with the queues that the device maps into it"
    return Samples([(max(sizes) - before) / work.connections / 1024], note=note)


scale_row = partial(Row, unit="instructions", target=Target("ratio", "at most", 1.2), counted=True)
keys_row = partial(scale_row, baseline="a tenth of the keys")
ROWS = [
    keys_row(
        "scale-get-local",
        "Local GET, client",
        measure=partial(more_keys, "cold", client_instructions),
    ),
    keys_row(
        "scale-put-local",
        "Local PUT, server",
        measure=partial(more_keys, "put", server_instructions),
    ),
    keys_row(
        "scale-get-rdma",
        "Cold GET over RDMA, client",
        measure=partial(more_keys, "cold", client_instructions),
        needs="rdma",
    ),
    keys_row(
        "scale-put-rdma",
        "PUT over RDMA, server",
        measure=partial(more_keys, "put", server_instructions),
        needs="rdma",
    ),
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
        None,
        connection_memory,
        needs="rdma",
        counted=True,
    ),
]
