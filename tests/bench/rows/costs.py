"""What one operation over RDMA costs, whatever the device."""

from functools import partial

from counting import Work, counts_of, few_keys
from model import Row, Samples, Setting

SERVER, TRIPS, DOORBELLS, BYTES = "server's instructions", "round trips", "doorbells", "bytes"


def costs(kind: str, setting: Setting) -> Samples:
    counts = counts_of(Work(kind, few_keys(setting)), setting)
    others = {
        SERVER: [counts.server],
        TRIPS: [counts.round_trips],
        DOORBELLS: [counts.doorbells],
        BYTES: [counts.bytes],
    }
    return Samples([counts.client], others=others)


ROWS = [
    Row(f"cost-{name}", title, "instructions", "", None, partial(costs, kind), "rdma", counted=True)
    for name, kind, title in (
        ("get-warm", "warm", "Warm GET"),
        ("get-cold", "cold", "Cold GET"),
        ("get-batch", "batch", "Warm GET in a batch of 32"),
        ("put", "put", "PUT"),
    )
]
