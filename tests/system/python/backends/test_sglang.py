"""The back end, attached by SGLang's own cache controller to its own pools, all on the CPU."""

import threading
from unittest import mock

import pytest
import torch
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.device_pool_info import IndexKeyBufferInfo, IndexKeyLayout
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_pool_entry
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost, MambaStateBufferInfo
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

from harness import PATIENCE_S, wait_until

PAGE, LAYERS, TOKENS = 16, 4, list(range(64))
TRAILING = PoolHitPolicy.TRAILING_PAGES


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


def make_indexer(kind, layout):
    page_bytes = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES.page_bytes(PAGE)
    layers = [torch.zeros(8, page_bytes, dtype=torch.uint8) for _ in range(LAYERS)]
    if kind == "v4":
        return DeepSeekV4PagedHostPool("v4", layers, page_bytes, 16, PAGE, layout, pin_memory=False)
    info = IndexKeyBufferInfo(
        page_size=PAGE,
        buffers=tuple(layers),
        compress_ratio=1,
        key_layout=IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES,
    )
    return DSAIndexerPoolHost(
        info,
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=16,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
    )


def make_side_pool(kind, layout):
    if kind in ("mha", "mla"):
        pool = make_pools(kind, layout)[1]
    elif kind in ("dsa", "v4"):
        pool = make_indexer(kind, layout)
    else:
        info = MambaStateBufferInfo(
            temporal=torch.zeros(LAYERS, 8, 4, 32),
            conv=(torch.zeros(LAYERS, 8, 64, 3, dtype=torch.bfloat16),),
            # With these, SGLang gives no addresses of a page.
            extra_checkpoint_buffers=(torch.zeros(8, 5),) if kind == "mamba with extras" else (),
        )
        pool = MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")
    for tensor in pool.get_hybrid_pool_buffer():
        tensor.normal_() if tensor.is_floating_point() else tensor.random_()
    return pool


class Worker:
    """One rank's cache controller, with the test in the place of the scheduler."""

    def __init__(
        self, url, attention="mha", layout="page_first", model="m", rank=0, sides=None, **settings
    ):
        device, self.pool = make_pools(attention.replace("logical", "mla"), layout)
        self.pool.kv_buffer.normal_()
        if attention == "logical":
            self.pool = LogicalHostPool(256, PAGE, layout)
        self.sides = {name: make_side_pool(kind, layout) for name, kind in (sides or {}).items()}
        ranks = {"tp_rank": rank, "attn_tp_rank": rank, "pp_rank": 0, "attn_dcp_rank": 0}
        entries = [
            build_pool_entry(
                name=name,
                host_pool=pool,
                device_pool=device,
                layer_mapping={layer: layer for layer in range(LAYERS)},
                transfer_layer_id_max=LAYERS,
                is_anchor=name == PoolName.KV,
            )
            for name, pool in {PoolName.KV: self.pool, **self.sides}.items()
        ]
        with get_parallel().override(**ranks):
            self.controller = HybridCacheController(
                TokenToKVPoolAllocator(128, torch.bfloat16, "cpu", device, False),
                HostPoolGroup(entries),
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

    def back_up(self, pages, *transfers):
        """Through the backup thread. Gives the count of pages stored."""
        tokens = pages * PAGE
        self.controller.write_storage(
            torch.arange(tokens),
            TOKENS[:tokens],
            self.hashes[:pages],
            None,
            list(transfers) or None,
        )
        return self.controller.ack_backup_queue.get(timeout=PATIENCE_S).completed_tokens // PAGE

    def look_up(self, *transfers):
        """Through the prefetch thread. Gives the count of leading pages."""
        self.operation = self.controller.prefetch(
            CacheRequestHandle("request", 0), TOKENS, extra_pools=list(transfers) or None
        )
        assert self.controller.prefetch_hit_queue.get(timeout=PATIENCE_S) is self.operation
        return self.operation.storage_hit_count // PAGE

    def fetch(self, first_page):
        indices = torch.arange(len(TOKENS)) + first_page * PAGE
        return self.controller.page_get_func(self.operation, self.hashes, indices)

    def transfer(self, name, pages, policy=PoolHitPolicy.ALL_PAGES, slot=0, **more):
        """Of those pages of the prompt, which lie in the side pool from `slot` on."""
        span = self.sides[name].page_size
        indices = torch.arange(len(pages) * span) + slot * span
        keys = [self.hashes[page] for page in pages]
        return PoolTransfer(name, indices, keys=keys, hit_policy=policy, **more)

    def fetch_sides(self, pages):
        """As the reader thread does after that many KV pages. Gives each pool's count of pages."""
        self.operation.hash_value = self.hashes[:pages]
        acks = []
        with mock.patch.object(self.controller.prefetch_sync_queue, "put", acks.append):
            self.controller._page_transfer_sidecar(self.operation, pages)
        return acks[0].pool_hits

    def side_page(self, name, slot):
        pool = self.sides[name]
        return pool.get_data_page(slot * pool.page_size).clone()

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


def test_bad_indices_are_failures(server, worker):
    rank = worker(server.url("local"))
    for call in (rank.storage.batch_set_v1, rank.storage.batch_get_v1):
        assert call(rank.hashes[:1], torch.arange(2 * PAGE)) == [False]
        assert call(rank.hashes[:2], None) == [False, False]
        assert call([], torch.arange(0)) == []


@pytest.mark.parametrize(
    ("way", "attention", "mamba"),
    [("local", "mha", "mamba"), ("tcp", "mla", "mamba with extras"), ("tcp", "logical", "mamba")],
)
def test_a_hybrid_model_gets_anothers_pools(server, worker, way, attention, mamba):
    sides = {"mamba": mamba, "swa": "mha"}
    writer, reader = (worker(server.url(way), attention, sides=sides) for _ in range(2))
    before = {name: [reader.side_page(name, slot) for slot in range(6)] for name in sides}
    state, window = (
        writer.transfer("mamba", [2], TRAILING),
        writer.transfer("swa", [1, 2], TRAILING),
    )
    assert writer.back_up(4, state, window) == 4

    state = reader.transfer("mamba", [3], TRAILING, slot=3)
    assert reader.look_up(state, reader.transfer("swa", [2, 3], TRAILING, slot=3)) == 3
    assert reader.fetch(first_page=5) == 4
    assert reader.fetch_sides(3) == {"mamba": 1, "swa": 2}
    for name, count in (("mamba", 1), ("swa", 2)):
        expected = before[name]
        expected[3 : 3 + count] = (writer.side_page(name, slot) for slot in range(count))
        assert all(torch.equal(reader.side_page(name, i), page) for i, page in enumerate(expected))
    assert torch.equal(reader.page(8), writer.page(3))
    reader.storage._reader.client().unregister(
        reader.sides["swa"].kv_buffer
    )  # so it was registered


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
@pytest.mark.parametrize(("attention", "kind"), [("mla", "dsa"), ("logical", "v4")])
def test_an_indexers_pages_go_with_the_kv_pages(server, worker, attention, kind, layout):
    writer, reader = (
        worker(server.url("local"), attention, layout, sides={"indexer": kind}) for _ in range(2)
    )
    expected = [reader.side_page("indexer", slot) for slot in range(10)]
    expected[5:8] = (writer.side_page("indexer", slot) for slot in range(3))
    indexer = PoolTransfer("indexer", indices_from_pool=PoolName.KV)
    assert writer.back_up(3, indexer) == 3
    assert reader.look_up(PoolTransfer("indexer", indices_from_pool=PoolName.KV)) == 3
    found = reader.storage.batch_get_v2([reader.transfer("indexer", range(4), slot=5)])
    assert found == {"indexer": [True, True, True, False]}
    assert all(torch.equal(reader.side_page("indexer", i), page) for i, page in enumerate(expected))


def test_a_hit_ends_where_every_pool_can_restore(server, client, worker):
    rank = worker(server.url("local"), sides={"mamba": "mamba", "swa": "mha", "indexer": "mla"})
    stored = {"mamba": [0, 1, 3], "swa": [0, 2, 3], "indexer": [0, 1, 3]}
    assert rank.back_up(4, *(rank.transfer(name, pages) for name, pages in stored.items())) == 4
    state, window = rank.transfer("mamba", [3], TRAILING), rank.transfer("swa", [2, 3], TRAILING)
    every = rank.transfer("indexer", range(4))
    blocks = rank.transfer("swa", [1, 3], PoolHitPolicy.BLOCK_GROUPS, block_pages=2)
    whole_blocks = rank.transfer("indexer", [1, 3], PoolHitPolicy.BLOCK_GROUPS, block_pages=2)
    for transfers, lengths, hits in (
        ([state], [1, 2, 4], {"mamba": 4}),
        ([window], [1, 4], {"swa": 4}),
        ([every], [1, 2], {"indexer": 2}),
        ([state, window, every], [1], {"mamba": 4, "swa": 4, "indexer": 2}),
        ([blocks, whole_blocks], [1, 2, 3, 4], {"indexer": 4}),
    ):
        result = rank.storage.batch_exists_v2(rank.hashes, transfers)
        assert result.restorable_prefix_pages == lengths
        assert result.extra_pool_hit_pages == {"kv": 4, **hits}
        assert rank.look_up(*transfers) == lengths[-1]
    rank.storage.clear()
    assert not list(client.scan_keys())


def test_ranks_of_an_mla_model_share_only_the_pools_that_are_the_same(server, worker):
    sides = {"mamba": "mamba", "draft": "mha", "indexer": "mla"}
    ranks = [worker(server.url("local"), "mla", rank=rank, sides=sides) for rank in range(2)]
    transfers = [ranks[0].transfer(name, [0]) for name in sides]
    assert ranks[0].back_up(1, *transfers) == 1
    assert [ranks[1].look_up(transfer) for transfer in transfers] == [0, 0, 1]
    assert ranks[1].back_up(1, *transfers) == 1
    assert [ranks[1].look_up(transfer) for transfer in transfers] == [1, 1, 1]


@pytest.mark.parametrize("kind", ["mamba", "mamba with extras"])
def test_a_bad_transfer_is_a_failure(server, worker, kind):
    rank = worker(server.url("local"), sides={"mamba": kind})
    short = PoolTransfer("mamba", torch.arange(1), keys=rank.hashes[:2])
    unknown = PoolTransfer("swa", torch.arange(PAGE), keys=rank.hashes[:1])
    for call in (rank.storage.batch_set_v2, rank.storage.batch_get_v2):
        assert call([short, unknown]) == {"mamba": [False, False], "swa": [False]}
        assert call([PoolTransfer("mamba")]) == {"mamba": []}
    assert rank.back_up(1) == 1
    assert rank.look_up(unknown) == 0


@pytest.mark.parametrize("trouble", ["absent", "killed", "frozen"])
def test_a_hybrid_model_survives_a_server_that_is_down(serve, worker, trouble):
    server = serve(start=trouble != "absent")
    timeout = 2 if trouble == "frozen" else 10 * PATIENCE_S
    rank = worker(server.url("tcp"), sides={"mamba": "mamba"}, timeout=timeout)
    state = rank.transfer("mamba", [1], TRAILING)

    def works():
        return rank.back_up(2, state) == rank.look_up(state) == 2

    if trouble != "absent":
        wait_until(works, "pages are stored")
        server.kill() if trouble == "killed" else server.freeze()
    assert rank.back_up(2, state) == rank.look_up(state) == 0
    assert rank.fetch_sides(2) == {"mamba": 0}
    server.thaw() if trouble == "frozen" else server.start()
    wait_until(works, "the cache is back")
    assert not rank.controller._storage_worker_failures


def test_pages_are_renewed_by_lookups_and_by_backups_of_their_successors(server, client, worker):
    rank = worker(server.url("local"), ttl=1000, hicache_storage_pass_prefix_keys=True)
    names = rank.storage._names(rank.hashes)

    def renewed(count):
        return [client.info(name).ttl > 2000 for name in names[:count]]

    assert rank.back_up(2) == 2
    rank.controller.write_storage(
        torch.arange(PAGE), TOKENS[2 * PAGE : 3 * PAGE], rank.hashes[2:3], rank.hashes[:2]
    )
    rank.controller.ack_backup_queue.get(timeout=PATIENCE_S)
    wait_until(lambda: renewed(3) == [True, True, False], "the head is renewed")
    assert rank.look_up() == 3
    wait_until(lambda: all(renewed(3)), "the lookup has renewed the tail")
