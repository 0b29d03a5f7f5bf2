"""The back end, attached by SGLang's own cache controller to its own pools, all on the CPU."""

import threading

import pytest
import rdmakv
import torch
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_pool_entry
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

from harness import PATIENCE_S, wait_until

PAGE, LAYERS, TOKENS = 16, 4, list(range(64))


def make_pools(attention, layout):
    common = {"layer_num": LAYERS, "device": "cpu", "enable_memory_saver": False}
    extra = {"device_capacity_tokens": 128, "start_layer": 0, "end_layer": LAYERS}
    if attention == "mha":
        device = MHATokenToKVPool(128, PAGE, torch.bfloat16, 4, 128, **common)
        kind = MHATokenToKVPoolHost
    else:
        device = MLATokenToKVPool(128, PAGE, torch.bfloat16, 512, 64, **common)
        kind, extra["target_layer_num"] = MLATokenToKVPoolHost, LAYERS
    info = device.get_device_pool_infos()[0].buffer_info
    return device, kind(info, 2, 0, PAGE, layout, pin_memory=False, **extra)


class Worker:
    """One rank's cache controller, with the test in the place of the scheduler."""

    def __init__(self, url, attention="mha", layout="page_first", model="m", rank=0, **settings):
        device, self.pool = make_pools(attention, layout)
        self.pool.kv_buffer.normal_()
        ranks = {"tp_rank": rank, "attn_tp_rank": rank, "pp_rank": 0, "attn_dcp_rank": 0}
        entry = build_pool_entry(
            name=PoolName.KV,
            host_pool=self.pool,
            device_pool=device,
            layer_mapping={layer: layer for layer in range(LAYERS)},
            transfer_layer_id_max=LAYERS,
            is_anchor=True,
        )
        with get_parallel().override(**ranks):
            self.controller = HybridCacheController(
                TokenToKVPoolAllocator(128, torch.bfloat16, "cpu", device, False),
                HostPoolGroup([entry]),
                PAGE,
                tp_group=None,
                load_cache_event=threading.Event(),
                io_backend="direct",
                storage_backend="dynamic",
                prefetch_threshold=PAGE,
                model_name=model,
                storage_backend_extra_config={
                    "backend_name": "rdmakv",
                    "module_path": "rdmakv.sglang",
                    "class_name": "Storage",
                    "interface_v1": 1,
                    "url": url,
                    "timeout": PATIENCE_S,
                    **settings,
                },
            )
        self.storage = self.controller.storage_backend
        self.hashes = get_storage_hash_str(TOKENS, None, page_size=PAGE)

    def back_up(self, pages):
        """Through the backup thread. Gives the count of pages stored."""
        tokens = pages * PAGE
        self.controller.write_storage(torch.arange(tokens), TOKENS[:tokens], self.hashes[:pages])
        return self.controller.ack_backup_queue.get(timeout=PATIENCE_S).completed_tokens // PAGE

    def look_up(self):
        """Through the prefetch thread. Gives the count of leading pages."""
        self.operation = self.controller.prefetch(CacheRequestHandle("request", 0), TOKENS)
        assert self.controller.prefetch_hit_queue.get(timeout=PATIENCE_S) is self.operation
        return self.operation.storage_hit_count // PAGE

    def fetch(self, first_page):
        indices = torch.arange(len(TOKENS)) + first_page * PAGE
        return self.controller.page_get_func(self.operation, self.hashes, indices)

    def page(self, number):
        return self.pool.get_data_page(number * PAGE).clone()


@pytest.fixture
def worker(cleanup):
    cleanup.enter_context(get_context().override_server_args(device="cpu", tp_size=2))

    def worker(*arguments, **options):
        made = Worker(*arguments, **options)
        cleanup.callback(made.controller.detach_storage_backend)
        return made

    return worker


@pytest.mark.parametrize(
    ("way", "attention", "layout", "interface_v1"),
    [
        ("local", "mha", "page_first", 1),
        ("tcp", "mha", "layer_first", 1),
        ("local", "mha", "page_first_direct", 1),
        ("tcp", "mla", "page_first", 1),
        ("local", "mla", "layer_first", 1),
        ("tcp", "mha", "layer_first", 0),
    ],
)
def test_one_worker_gets_anothers_pages(server, worker, way, attention, layout, interface_v1):
    writer, reader = (
        worker(server.url(way), attention, layout, interface_v1=interface_v1) for _ in range(2)
    )
    before = [reader.page(number) for number in range(10)]
    assert writer.back_up(3) == writer.back_up(3) == 3
    assert reader.look_up() == reader.fetch(first_page=5) == 3
    expected = [*before[:5], *map(writer.page, range(3)), *before[8:]]
    assert all(torch.equal(reader.page(i), page) for i, page in enumerate(expected))
    reader.storage._reader.client().unregister(reader.pool.kv_buffer)  # so it was registered


def test_pages_are_shared_only_where_their_bytes_mean_the_same(server, client, worker):
    url = server.url("local")
    first = worker(url)
    assert first.back_up(2) == 2
    assert worker(url, "mla", model="latent").back_up(1) == 1
    assert worker(url, "mla", model="latent", rank=1).look_up() == 1
    for other in ({"model": "n"}, {"rank": 1}, {"layout": "layer_first"}, {"interface_v1": 0}):
        assert worker(url, **other).look_up() == 0, other
    client.put("bystander", b"")
    first.storage.clear()
    assert first.look_up() == 0
    assert len(list(client.scan_keys())) == 2


@pytest.mark.parametrize("trouble", ["absent", "killed", "frozen"])
def test_the_threads_survive_a_server_that_is_down(serve, worker, trouble):
    server = serve(start=trouble != "absent")
    rank = worker(server.url("tcp"), timeout=2 if trouble == "frozen" else 10 * PATIENCE_S)
    if trouble != "absent":
        wait_until(lambda: rank.back_up(2) == rank.look_up() == 2, "pages are stored")
        server.kill() if trouble == "killed" else server.freeze()
    assert rank.look_up() == rank.back_up(2) == rank.fetch(first_page=5) == 0
    server.thaw() if trouble == "frozen" else server.start()
    wait_until(lambda: rank.back_up(2) == rank.look_up() == 2, "the cache is back")
    assert not rank.controller._storage_worker_failures


def test_bad_indices_are_failures_and_a_second_pool_is_refused(server, worker):
    rank = worker(server.url("local"))
    for call in (rank.storage.batch_set_v1, rank.storage.batch_get_v1):
        assert call(rank.hashes[:1], torch.arange(2 * PAGE)) == [False]
        assert call(rank.hashes[:2], None) == [False, False]
        assert call([], torch.arange(0)) == []
    with pytest.raises(rdmakv.UnsupportedError, match="mamba"):
        rank.storage.register_mem_host_pool_v2(rank.pool, "mamba")
