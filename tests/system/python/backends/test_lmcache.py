"""The plug-ins, found by LMCache's own loaders and called by its own classes."""

import argparse
import asyncio
import ctypes
import json
import threading

import pytest
import rdmakv
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend import CreateStorageBackends
from lmcache.inprocess.v1.storage_backend.connector import CreateConnector
from lmcache.utils import CacheEngineKey
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import config as l2_config
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.memory_management import MemoryFormat

from harness import PATIENCE_S, wait_until

ways = pytest.mark.parametrize("way", ["local", "tcp"])


@pytest.fixture
def loop(cleanup):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    cleanup.callback(thread.join)
    cleanup.callback(loop.call_soon_threadsafe, loop.stop)
    return loop


class Engine:
    """The storage back ends of one LMCache worker."""

    def __init__(self, loop, cleanup, url=None, timeout=PATIENCE_S, **settings):
        plugin = {
            "module_path": "rdmakv.lmcache_remote",
            "class_name": "Adapter",
            "url": url,
            "timeout": timeout,
            **settings,
        }
        self.config = LMCacheEngineConfig.from_defaults(
            chunk_size=64,
            local_cpu=False,
            max_local_cpu_size=0.02,
            blocking_timeout_secs=int(PATIENCE_S),
            remote_storage_plugins=["rdmakv"] if url else None,
            extra_config={f"remote_storage_plugin.rdmakv.{k}": v for k, v in plugin.items()},
        )
        self.metadata = LMCacheMetadata(
            "org/model", 1, 1, 0, 0, torch.bfloat16, (4, 2, 64, 4, 64), chunk_size=64
        )
        backends = CreateStorageBackends(self.config, self.metadata, loop, dst_device="cpu")
        for backend in backends.values():
            cleanup.callback(backend.close)
        self.memory = backends["LocalCPUBackend"]
        self.remote = backends.get("RemoteBackend-rdmakv")
        self.loop = loop

    def chunk(self, tokens=64):
        shape = torch.Size([2, 4, tokens, 256])
        chunk = self.memory.allocate(shape, torch.bfloat16, MemoryFormat.KV_2LTD)
        chunk.tensor.normal_()
        return chunk

    def store(self, keys, chunks):
        ended = []
        self.remote.batched_submit_put_task(keys, chunks, on_complete_callback=ended.append)
        wait_until(lambda: len(ended) == len(keys), "the puts have ended")

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(PATIENCE_S)

    def chunks_in_use(self):
        return self.memory.memory_allocator.pin_allocator.num_active_allocations


KEYS = [CacheEngineKey("org/model", 1, 0, number, torch.bfloat16) for number in range(4)]


@ways
def test_two_workers_share_chunks_through_the_remote_connector(server, loop, cleanup, way):
    writer, reader = (Engine(loop, cleanup, server.url(way)) for _ in range(2))
    chunks = [writer.chunk(), writer.chunk(tokens=10), writer.chunk()]
    writer.store([KEYS[0], KEYS[1], KEYS[3]], chunks)
    assert [chunk.get_ref_count() for chunk in chunks] == [1, 1, 1]

    remote = reader.remote
    assert remote.batched_contains(KEYS) == 2
    assert reader.wait(remote.batched_async_contains("id", KEYS)) == 2
    assert [remote.contains(key) for key in KEYS] == [True, True, False, True]
    got = remote.batched_get_blocking(KEYS)
    assert got.pop(2) is None
    got += reader.wait(remote.batched_get_non_blocking("id", KEYS))
    got.append(remote.get_blocking(KEYS[3]))
    for theirs, ours in zip(got, chunks * 2, strict=True):
        assert torch.equal(theirs.tensor, ours.tensor)
        theirs.ref_count_down()
    assert reader.chunks_in_use() == 0

    connector = remote.connection.getWrappedConnector()
    reader.wait(connector._client.unregister(reader.memory.memory_allocator.pin_allocator.buffer))
    assert remote.remove(KEYS[3])
    assert sorted(reader.wait(connector.list())) == sorted(key.to_string() for key in KEYS[:2])


def test_the_adapter_owns_the_rkv_scheme(server, loop, cleanup):
    engine = Engine(loop, cleanup, server.url("tcp"))
    engine.store(KEYS[:1], [engine.chunk()])
    other = CreateConnector(server.url("rkv"), loop, engine.memory, engine.config, engine.metadata)
    assert other.batched_contains(KEYS) == 1
    engine.wait(other.close())


def test_a_damaged_chunk_is_a_miss(server, client, loop, cleanup):
    engine = Engine(loop, cleanup, server.url("local"))
    chunks = [engine.chunk() for _ in range(3)]
    engine.store(KEYS[:3], chunks)
    for (name, value), size in zip(list(client.scan()), (5, 1000, 10**6), strict=True):
        client.put(name, value[:size].ljust(size))
    assert engine.remote.batched_get_blocking(KEYS) == [None] * 4
    assert engine.chunks_in_use() == 3


@pytest.mark.parametrize("trouble", ["absent", "killed", "frozen"])
def test_the_remote_connector_misses_while_its_server_is_down(serve, loop, cleanup, trouble):
    server = serve(start=trouble != "absent")
    engine = Engine(loop, cleanup, server.url("tcp"), 2 if trouble == "frozen" else 10 * PATIENCE_S)
    chunk = engine.chunk()
    # Past RemoteBackend, which would hide an exception.
    connector = engine.remote.connection.getWrappedConnector()

    def works():
        engine.store(KEYS[:1], [chunk])
        return connector.batched_contains(KEYS) == 1

    if trouble != "absent":
        wait_until(works, "a chunk is stored")
        server.kill() if trouble == "killed" else server.freeze()
    assert connector.batched_contains(KEYS) == 0
    assert engine.wait(connector.batched_get(KEYS)) == [None] * 4
    assert engine.wait(connector.batched_get_non_blocking("id", KEYS)) == []
    engine.wait(connector.put(KEYS[1], chunk))
    server.thaw() if trouble == "frozen" else server.start()
    wait_until(works, "the cache is back")
    assert engine.chunks_in_use() == 1


class Level2:
    """An L2 adapter of either type, made from the command line's flag."""

    def __init__(self, cleanup, kind, engine=None, **parameters):
        module, name = {
            "native_plugin": ("rdmakv.lmcache_native", "Connector"),
            "plugin": ("rdmakv.lmcache_plugin", "Adapter"),
        }[kind]
        flag = {"type": kind, "module_path": module, "class_name": name}
        flag["adapter_params"] = parameters
        pool = engine and engine.memory.memory_allocator.pin_allocator.buffer
        self.pool = engine and L1MemoryDesc(pool.data_ptr(), pool.nbytes, 4096)
        parser = l2_config.add_l2_adapters_args(argparse.ArgumentParser())
        arguments = parser.parse_args(["--l2-adapter", json.dumps(flag)])
        (config,) = l2_config.parse_args_to_l2_adapters_config(arguments).adapters
        self.adapter = create_l2_adapter(config, self.pool)
        cleanup.callback(self.adapter.close)

    def store(self, keys, chunks):
        task = self.adapter.submit_store_task(keys, chunks)
        ended = wait_until(self.adapter.pop_completed_store_tasks, "the store has ended")
        return ended[task].is_successful()

    def _bits(self, query, task, count):
        (bitmap,) = wait_until(lambda: [b for b in [query(task)] if b is not None], "it has ended")
        return [bitmap.test(i) for i in range(count)]

    def look_up(self, keys):
        task = self.adapter.submit_lookup_and_lock_task(keys, {})
        return self._bits(self.adapter.query_lookup_and_lock_result, task, len(keys))

    def load(self, keys, chunks):
        task = self.adapter.submit_load_task(keys, chunks)
        return self._bits(self.adapter.query_load_result, task, len(keys))


OBJECTS = [
    ObjectKey(chunk_hash=bytes([number]) * 32, kv_rank=0, model_name="org/model")
    for number in range(3)
]


@ways
@pytest.mark.parametrize("kinds", [("plugin", "native_plugin"), ("native_plugin", "plugin")])
def test_two_servers_share_chunks_through_either_adapter(server, loop, cleanup, way, kinds):
    engine = Engine(loop, cleanup)
    writer, reader = (
        Level2(cleanup, kind, engine, url=server.url(way), timeout=PATIENCE_S) for kind in kinds
    )
    chunks, targets = ([engine.chunk() for _ in range(3)] for _ in range(2))
    assert writer.store(OBJECTS[::2], chunks[::2])
    assert reader.store(OBJECTS[:1], chunks[:1])
    assert reader.look_up(OBJECTS) == reader.load(OBJECTS, targets) == [True, False, True]
    same = [torch.equal(a.tensor, b.tensor) for a, b in zip(chunks, targets, strict=True)]
    assert same == [True, False, True]
    assert reader.load(OBJECTS[::2], [engine.chunk(32), engine.chunk(128)]) == [False, False]
    writer.adapter.delete(OBJECTS[:1])
    assert reader.look_up(OBJECTS) == [False, False, True]


def test_the_plugin_registers_the_pool_if_it_is_handed_one(server, loop, cleanup):
    engine = Engine(loop, cleanup)
    handed, bare = (Level2(cleanup, "plugin", e, url=server.url("local")) for e in (engine, None))
    pool = (ctypes.c_ubyte * handed.pool.size).from_address(handed.pool.ptr)
    handed.adapter._client._connect().unregister(pool)
    with pytest.raises(rdmakv.InvalidError):
        bare.adapter._client._connect().unregister(pool)
    assert bare.store(OBJECTS[:1], [engine.chunk()])


@pytest.mark.parametrize("kind", ["plugin", "native_plugin"])
@pytest.mark.parametrize("trouble", ["absent", "killed", "frozen"])
def test_an_adapter_misses_while_its_server_is_down(serve, loop, cleanup, kind, trouble):
    server = serve(start=trouble != "absent")
    engine = Engine(loop, cleanup)
    chunks, timeout = [engine.chunk()], 2 if trouble == "frozen" else 10 * PATIENCE_S
    level2 = Level2(cleanup, kind, engine, url=server.url("tcp"), timeout=timeout)
    if trouble != "absent":
        wait_until(lambda: level2.store(OBJECTS[:1], chunks), "a chunk is stored")
        server.kill() if trouble == "killed" else server.freeze()
    assert level2.look_up(OBJECTS[:1]) == level2.load(OBJECTS[:1], chunks) == [False]
    assert not level2.store(OBJECTS[:1], chunks)
    server.thaw() if trouble == "frozen" else server.start()
    wait_until(lambda: level2.store(OBJECTS[:1], chunks), "the cache is back")
    assert level2.adapter.report_status()["is_healthy"]


def test_chunks_are_renewed_by_lookups_and_touches(server, client, loop, cleanup):
    def renewed():
        return sum(client.info(name).ttl > 2000 for name in list(client.scan_keys()))

    engine = Engine(loop, cleanup, server.url("local"), ttl=1000)
    engine.store(KEYS[:2], [engine.chunk(), engine.chunk()])
    assert renewed() == 0
    assert engine.remote.batched_contains(KEYS) == 2
    wait_until(lambda: renewed() == 2, "the remote connector has renewed its chunks")

    level2 = Level2(cleanup, "plugin", engine, url=server.url("local"), ttl=1000)
    assert level2.store(OBJECTS, [engine.chunk() for _ in OBJECTS])
    level2.adapter.submit_touch(OBJECTS[:1])
    wait_until(lambda: renewed() == 3, "the touch has renewed its chunk")
    assert all(level2.look_up(OBJECTS))
    wait_until(lambda: renewed() == 5, "the lookup has renewed the rest")
