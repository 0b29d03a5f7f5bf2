"""kvctl import, from a running Valkey."""

import time
from functools import partial

from model import BenchError, Row, Samples, Setting, Target, alternate
from programs import HERE, Redis, kvserver, redis_over_tcp, valkey_program


def keys_per_s(source: Redis, keys: int) -> float:
    """The whole command, with its first pass over the keys' types."""
    with kvserver(memory="512M") as server:
        began = time.monotonic()
        counts = server.ctl("import", f"redis://{source.endpoint}")
        seconds = time.monotonic() - began
    if counts.split() != ["imported", str(keys)]:
        raise BenchError(f"of {keys} keys, it says: {counts}")
    return keys / seconds


def live_import(setting: Setting) -> Samples:
    keys, seconds = setting.size(1_000_000, 5000), setting.size(2, 0.2)
    with redis_over_tcp(HERE, valkey_program()) as source:
        source.bench("load", keys, pipeline=1000)
        return alternate(
            setting.runs(3),
            partial(keys_per_s, source, keys),
            lambda: source.bench("get", keys, seconds, pipeline=1000)["ops_per_s"],
        )


ROWS = [
    Row(
        "import-live",
        "kvctl import of 1 M keys of 64 B from a running server",
        "keys/s",
        "that Valkey's pipelined GETs",
        Target("figure", "at least", 100_000),
        live_import,
    )
]
