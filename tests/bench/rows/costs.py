"""What one operation over RDMA costs, whatever the device."""

from functools import partial

from counting import Work, client_instructions, server_instructions, wire
from model import Row, Samples, Setting

KEYS = 2000
SERVER, TRIPS, DOORBELLS, BYTES = "server's instructions", "round trips", "doorbells", "bytes"


def costs(kind: str, setting: Setting) -> Samples:
    work = Work(kind, setting.size(KEYS, 50))
    posted = wire(work, setting)
    others = {
        SERVER: [server_instructions(work, setting)],
        TRIPS: [posted["round_trips"]],
        DOORBELLS: [posted["doorbells"]],
        BYTES: [posted["bytes"]],
    }
    return Samples([client_instructions(work, setting)], others=others)


ROWS = [
    Row(f"cost-{name}", title, "instructions", "", None, partial(costs, kind), "rdma", counted=True)
    for name, kind, title in (
        ("get-warm", "warm", "Warm GET"),
        ("get-cold", "cold", "Cold GET"),
        ("get-batch", "batch", "Warm GET in a batch of 32"),
        ("put", "put", "PUT"),
    )
]
