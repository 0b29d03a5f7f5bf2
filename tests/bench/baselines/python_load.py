"""Times one Python client, checks what it read, and prints the microseconds a call as JSON.

python_load.py get|rows|long rdmakv|redis ADDRESS KEYS CALLS
"""

import importlib
import json
import mmap
import random
import sys
import time
from statistics import median
from typing import Any

numpy = importlib.import_module("numpy")
ROWS, ROW_FLOATS, LONG_BYTES = 1000, 768, 32 << 20
WARM_UP = 16  # long gets, as many as kvbench is given


def connect(side: str, address: str) -> Any:
    module = importlib.import_module(side)
    if side == "rdmakv":
        return module.Client(address, timeout=120)
    assert module.utils.HIREDIS_AVAILABLE, "redis-py is not using hiredis"
    return module.Redis(unix_socket_path=address, single_connection_client=True)


def load(side: str, client: Any, values: dict[str, bytes]) -> None:
    pairs = list(values.items())
    store = client.put_many if side == "rdmakv" else client.mset
    for start in range(0, len(pairs), 1000):
        store(dict(pairs[start : start + 1000]))


def short_gets(side: str, client: Any, keys: int, calls: int) -> float:
    values = {f"key:{i:012}": random.randbytes(64) for i in range(keys)}
    load(side, client, values)
    # Strings of their own, in the order of use, as a program has that has just made its keys.
    wanted = [f"key:{random.randrange(keys):012}" for _ in range(calls)]
    get = client.get
    assert all(get(key) == values[key] for key in wanted[: calls // 10])
    began = time.perf_counter()
    for key in wanted:
        get(key)
    return (time.perf_counter() - began) / calls


def rows(side: str, client: Any, keys: int, calls: int) -> float:
    table = numpy.random.default_rng(1).random((keys, ROW_FLOATS), numpy.float32)
    load(side, client, {f"embedding:{i}": table[i].tobytes() for i in range(keys)})
    array = numpy.zeros((ROWS, ROW_FLOATS), numpy.float32)
    times = []
    for _ in range(calls):
        numbers = random.sample(range(keys), ROWS)
        wanted = [f"embedding:{i}" for i in numbers]
        began = time.perf_counter()
        if side == "rdmakv":
            client.get_many_into(wanted, array)
        else:
            joined = b"".join(client.mget(wanted))
            array = numpy.frombuffer(joined, numpy.float32).reshape(ROWS, ROW_FLOATS)
        times.append(time.perf_counter() - began)
        assert (array[::50] == table[numbers[::50]]).all()
    return median(times)


def long_gets(side: str, client: Any, keys: int, calls: int) -> float:
    for i in range(keys):
        client.put(f"long:{i}", numpy.full(LONG_BYTES, i + 1, numpy.uint8))
    array = numpy.frombuffer(mmap.mmap(-1, LONG_BYTES, mmap.MAP_PRIVATE), numpy.uint8)
    client.register(array)
    times = []
    for call in range(WARM_UP + calls):
        began = time.perf_counter()
        size = client.get_into(f"long:{call % keys}", array)
        times.append(time.perf_counter() - began)
        assert size == LONG_BYTES and array[0] == array[-1] == call % keys + 1
    client.delete_many(f"long:{i}" for i in range(keys))
    return median(times[WARM_UP:])


def main(work: str, side: str, address: str, keys: str, calls: str) -> None:
    random.seed(1)
    measure = {"get": short_gets, "rows": rows, "long": long_gets}[work]
    print(json.dumps({"us": 1e6 * measure(side, connect(side, address), int(keys), int(calls))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
