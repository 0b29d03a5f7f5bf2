"""Serves or drives one RDMA store from Python, through registered memory. For lab guests only.

    peer_store.py serve mooncake|infinistore ADDRESS PORT
    peer_store.py drive mooncake|infinistore|rdmakv ADDRESS PORT

A driver reads lines of "get|put BYTES KEYS CALLS", and answers each with "us" and the median time
of a call. It checks every byte that it reads. Each put has a new key, since neither peer replaces
a value as an ordinary write.
"""

import asyncio
import ctypes
import importlib
import mmap
import os
import random
import signal
import sys
import time
from statistics import median
from typing import Any

DEVICE = "rxe0"
BUFFER_BYTES = 32 << 20
POOL_BYTES = 512 << 20


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"peer_store.py: {what}")


class Store:
    """Each call gives the seconds that it took, so that no side pays for the driver's layers."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
        self.pointer = address_of(self.memory)

    async def get(self, key: str, size: int) -> float:
        raise NotImplementedError

    async def put(self, key: str, size: int) -> float:
        raise NotImplementedError


class Rdmakv(Store):
    def __init__(self, address: str, port: int) -> None:
        super().__init__()
        module = importlib.import_module("rdmakv")
        self.client = module.Client(f"rdma://{address}:{port}", timeout=120)
        self.client.register(self.memory)

    async def get(self, key: str, size: int) -> float:
        into = memoryview(self.memory)[:size]
        began = time.perf_counter()
        got = self.client.get_into(key, into)
        took = time.perf_counter() - began
        require(got == size, f"get_into gave {got}")
        return took

    async def put(self, key: str, size: int) -> float:
        value = memoryview(self.memory)[:size]
        began = time.perf_counter()
        self.client.put(key, value)
        return time.perf_counter() - began


def join_mooncake(address: str, port: int, pool_bytes: int) -> Any:
    """The master, at `port`, only keeps the index. Values live in members that bring a pool."""
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    master = f"{address}:{port}"
    code = store.setup(address, "P2PHANDSHAKE", pool_bytes, 1 << 20, "rdma", DEVICE, master)
    require(code == 0, f"Mooncake's setup gave {code}")
    return store


class Mooncake(Store):
    def __init__(self, address: str, port: int) -> None:
        super().__init__()
        self.store = join_mooncake(address, port, 0)
        code = self.store.register_buffer(self.pointer, BUFFER_BYTES)
        require(code == 0, f"register_buffer gave {code}")

    async def get(self, key: str, size: int) -> float:
        began = time.perf_counter()
        got = self.store.get_into(key, self.pointer, size)
        took = time.perf_counter() - began
        require(got == size, f"get_into gave {got}")
        return took

    async def put(self, key: str, size: int) -> float:
        began = time.perf_counter()
        code = self.store.put_from(key, self.pointer, size)
        took = time.perf_counter() - began
        require(code == 0, f"put_from gave {code}")
        return took


class InfiniStore(Store):
    def __init__(self, address: str, port: int) -> None:
        super().__init__()
        module = importlib.import_module("infinistore")
        self.connection = module.InfinityConnection(
            module.ClientConfig(
                host_addr=address,
                service_port=port,
                dev_name=DEVICE,
                link_type=module.LINK_ETHERNET,
                connection_type=module.TYPE_RDMA,
            )
        )
        self.connection.connect()
        self.connection.register_mr(self.pointer, BUFFER_BYTES)

    async def get(self, key: str, size: int) -> float:
        began = time.perf_counter()
        await self.connection.rdma_read_cache_async([(key, 0)], size, self.pointer)
        return time.perf_counter() - began

    async def put(self, key: str, size: int) -> float:
        began = time.perf_counter()
        await self.connection.rdma_write_cache_async([(key, 0)], size, self.pointer)
        return time.perf_counter() - began


async def drive(name: str, address: str, port: int) -> None:
    kinds = {"rdmakv": Rdmakv, "mooncake": Mooncake, "infinistore": InfiniStore}
    store = kinds[name](address, port)
    values: dict[int, dict[str, bytes]] = {}
    written = 0

    async def put(size: int) -> tuple[str, bytes, float]:
        nonlocal written
        written += 1
        key, value = f"bench:{written:010x}", random.randbytes(4096) * (size // 4096)
        store.memory[:size] = value
        return key, value, await store.put(key, size)

    async def get(key: str, value: bytes) -> float:
        ctypes.memset(store.pointer, 0, len(value))
        took = await store.get(key, len(value))
        require(store.memory[: len(value)] == value, f"{key} came back with other bytes")
        return took

    for line in sys.stdin:
        work, (size, keys, calls) = line.split()[0], map(int, line.split()[1:])
        known = values.setdefault(size, {})
        while len(known) < keys:  # which also warms both paths up
            key, value, _ = await put(size)
            known[key] = value
            await get(key, value)
        if work == "get":
            times = [await get(*pair) for pair in random.choices(list(known.items()), k=calls)]
        else:
            times = [(await put(size))[2] for _ in range(calls)]
        print(f"\nus {1e6 * median(times)}", flush=True)


async def serve_infinistore(port: int) -> None:
    """Its own command would add a management port, and exempt it from the kernel's OOM killer."""
    module = importlib.import_module("infinistore")
    module.Logger.set_log_level("warning")
    config = module.ServerConfig(
        service_port=port,
        dev_name=DEVICE,
        link_type=module.LINK_ETHERNET,
        prealloc_size=1,  # GiB
        minimal_allocate_size=64,  # KiB
    )
    module.register_server(asyncio.get_running_loop(), config)
    print("is serving", flush=True)
    await asyncio.Event().wait()


def main(role: str, name: str, address: str, port: str) -> None:
    require("RKV_LAB" in os.environ, "the peers listen on every address, so run this in the lab")
    random.seed(1)
    run = importlib.import_module("uvloop").run
    if role == "drive":
        run(drive(name, address, int(port)))
    elif name == "infinistore":
        run(serve_infinistore(int(port)))
    else:
        _member = join_mooncake(address, int(port), POOL_BYTES)
        print("is serving", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
