"""SGLang's HiCacheStorage. A value is one page of one of a rank's host pools."""

import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from . import _batches as batches
from . import _hosts
from . import _native as native
from ._cache import Cache, Lane, logger
from ._tensors import fixed_bytes
from .errors import Error, UnsupportedError

with _hosts.importing("sglang"):
    from sglang.srt.mem_cache.hicache_storage import (  # type: ignore[import]
        HiCacheStorage,
        PoolHitPolicy,
        PoolName,
        PoolTransferResult,
        l3_page_span,
    )
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost  # type: ignore[import]

_CLEAR_S_MAX = 600  # then the servers go on by themselves


@functools.lru_cache(maxsize=64)
def _array_type(size: int) -> Any:
    return ctypes.c_ubyte * size


def _check_indices(count: int, span: int, host_indices: Any) -> None:
    if len(host_indices) != count * span:
        raise ValueError(f"{len(host_indices)} host indices are not {count} pages")


def _pages_in_place(pool: Any, span: int, count: int, host_indices: Any) -> list[Any]:
    """Each page's pieces, where they lie in the pool."""
    _check_indices(count, span, host_indices)
    places = pool.get_page_buffer_meta(host_indices)
    if places is None:  # a KV pool with no bytes, which only numbers the other pools' pages
        return [bytearray() for _ in range(count)]
    pieces = [_array_type(size).from_address(at) for at, size in zip(*places, strict=True)]
    each, rest = divmod(len(pieces), count)
    if rest:
        raise ValueError(f"{len(pieces)} pieces are not {count} pages")
    return [pieces[start : start + each] for start in range(0, len(pieces), each)]


class _SidePool:
    """A pool beside the KV pool, such as Mamba's states, a sliding window or an indexer."""

    def __init__(self, pool: Any, name: str, owner: str) -> None:
        self.pool = pool
        self._span = l3_page_span(pool)
        first_page = importlib.import_module("torch").arange(self._span)
        try:
            _, sizes = pool.get_page_buffer_meta(first_page) or ((), ())
            self.in_place, form = True, str(sum(sizes))
        except (NotImplementedError, ValueError):  # it gives its pages only as copies
            self.in_place, form = False, f"flat{pool.get_dummy_flat_data_page().nbytes}"
        self.space = f"{owner}-{name}-{pool.layout}-{self._span}-{pool.dtype}-{form}/"

    def sources(self, count: int, host_indices: Any) -> list[Any]:
        if self.in_place:
            return _pages_in_place(self.pool, self._span, count, host_indices)
        _check_indices(count, self._span, host_indices)
        return [self.pool.get_data_page(i, flat=True) for i in host_indices[:: self._span].tolist()]

    def targets(self, count: int, host_indices: Any) -> list[Any]:
        if self.in_place:
            return _pages_in_place(self.pool, self._span, count, host_indices)
        _check_indices(count, self._span, host_indices)
        return [self.pool.get_dummy_flat_data_page() for _ in range(count)]

    def accept(self, host_indices: Any, targets: list[Any], found: list[bool]) -> None:
        """Puts in the pool those of the targets that were filled, if they are not there."""
        if not self.in_place:
            for number in itertools.compress(range(len(found)), found):
                first = int(host_indices[number * self._span])
                self.pool.set_from_flat_data_page(first, targets[number])


def _usable_lengths(transfer: Any, found: list[bool]) -> list[int]:
    """The lengths of prefix, in pages and rising, that one side pool can restore."""
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window = max(1, len(transfer.keys or ()))
        runs = itertools.accumulate(found, lambda run, hit: run + 1 if hit else 0, initial=0)
        return [length for length, run in enumerate(runs) if length and run >= min(length, window)]
    # A block is stored under the key of its last page.
    step = max(1, transfer.block_pages) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    blocks = batches.count_leading(found[step - 1 :: step])
    return [step * number for number in range(1, blocks + 1)]


def _by_pool(transfers: Any, move: Callable[[Any], list[bool]]) -> dict[str, list[bool]]:
    results: dict[str, list[bool]] = {}
    for transfer in transfers:
        results.setdefault(transfer.name, []).extend(move(transfer) if transfer.keys else ())
    return results


class Storage(HiCacheStorage):  # type: ignore[misc]
    """No call that SGLang's worker threads make raises or gives None for a batch."""

    rank_keyed_mha_drafts = True  # so every rank backs up its own heads of a draft model

    def __init__(self, storage_config: Any, _keywords: object = None) -> None:
        config = storage_config
        if config.unified_suffixes is not None or config.unified_pool_plans is not None:
            raise UnsupportedError("rdmakv does not take --hicache-storage-key-scheme unified")
        settings = config.extra_config or {}
        self._cache = Cache.from_settings(settings)
        # A connection for each of SGLang's threads, so that no lookup waits behind a transfer.
        self._asker, self._reader, self._writer = (Lane(self._cache) for _ in range(3))
        self._this_rank, all_ranks = (
            f"sglang/{config.model_name}/{settings.get('extra_backend_tag', '')}/tp{tp}"
            f"-pp{config.pp_rank}of{config.pp_size}-cp{config.attn_cp_rank}of{config.attn_cp_size}"
            f"-dcp{config.dcp_rank}of{config.dcp_size}"
            # The two interfaces order a page's bytes differently.
            f"/v{int(bool(settings.get('interface_v1')))}"
            for tp in (f"{config.tp_rank}of{config.tp_size}", "all")
        )
        self._owner = all_ranks if config.is_rank_replicated else self._this_rank
        self._space = self._owner + "/"
        self._side_pools: dict[str, _SidePool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        pool = mem_pool_host
        if hasattr(pool, "owned_storage_pages"):
            raise UnsupportedError("rdmakv does not take --enable-kv-cache-sharding")
        super().register_mem_pool_host(pool)
        self._space = f"{self._owner}-{pool.layout}-{pool.page_size}-{pool.dtype}/"
        self._register(pool)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)
        if name == PoolName.KV:
            return
        # These are divided among the ranks even where the KV pool is the same on all.
        is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
        divided = name == PoolName.MAMBA or (
            is_draft and isinstance(host_pool, MHATokenToKVPoolHost)
        )
        side = _SidePool(host_pool, name, self._this_rank if divided else self._owner)
        self._side_pools[name] = side
        if side.in_place:
            self._register(host_pool)

    def _register(self, pool: Any) -> None:
        whole = getattr(pool, "kv_buffer", ())
        if whole is None:
            return
        try:
            for tensor in [whole] if hasattr(whole, "data_ptr") else pool.get_hybrid_pool_buffer():
                # Pages are given by address, so the pool must stay where it is in any case.
                if tensor is not None and tensor.numel():
                    self._reader.client().register(fixed_bytes(tensor))
        except (Error, AttributeError, TypeError, ValueError) as error:
            logger.warning("rdmakv: pages will be copied, not read in place: %s", error)

    def _names(self, keys: Sequence[str]) -> list[bytes]:
        return self._cache.names(self._space, keys)

    def _pages(self, count: int, host_indices: Any) -> list[Any]:
        pool = self.mem_pool_host
        span = getattr(pool, "logical_page_size", pool.page_size)
        return _pages_in_place(pool, span, count, host_indices)

    def _touch(self, space: str, extra_info: object, keys: Sequence[str] = ()) -> None:
        """Renews the pages before a call's own, if SGLang names them, and `keys` after them."""
        if head := getattr(extra_info, "prefix_keys", None):
            self._cache.touch(space, [*head, *keys], leading=space == self._space)

    def batch_exists(self, keys: Sequence[str], extra_info: object = None) -> int:
        self._touch(self._space, extra_info, keys)
        return batches.count_leading(self._asker.each(native.OP_EXISTS, self._names(keys)))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        def make() -> native.Batch:
            return batches.get_into(self._names(keys), self._pages(len(keys), host_indices))

        return self._reader.run(len(keys), make) if keys else []

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        def make() -> native.Batch:
            return self._cache.put(self._names(keys), self._pages(len(keys), host_indices))

        self._touch(self._space, extra_info)
        return self._writer.run(len(keys), make) if keys else []

    # The pools beside the KV pool

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: object = None
    ) -> Any:
        """Asks about every pool in one batch."""
        transfers, count = pool_transfers or (), len(keys)

        def make() -> native.Batch:
            spaces = [self._space, *(self._side_pools[one.name].space for one in transfers)]
            names = [name for space in spaces for name in self._cache.names(space, keys)]
            return native.Batch(native.OP_EXISTS, names)

        self._touch(self._space, extra_info, keys)
        found = self._asker.run(count * (1 + len(transfers)), make)
        kv_pages = batches.count_leading(found[:count])
        hits = {PoolName.KV: kv_pages} if kv_pages else {}
        usable = set(range(1, kv_pages + 1))
        for number, transfer in enumerate(transfers, 1):
            lengths = _usable_lengths(transfer, found[number * count :][:kv_pages])
            if lengths:
                hits[transfer.name] = lengths[-1]
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:  # a second form, not a need
                usable.intersection_update(lengths)
        return PoolTransferResult(max(usable, default=0), hits, sorted(usable))

    def batch_get_v2(self, transfers: Any, extra_info: object = None) -> dict[str, list[bool]]:
        return _by_pool(transfers, self._get_side_pages)

    def batch_set_v2(self, transfers: Any, extra_info: object = None) -> dict[str, list[bool]]:
        for transfer in transfers:
            # Of a window or a state, only the last pages are of use.
            side = self._side_pools.get(transfer.name)
            if side and transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
                self._touch(side.space, extra_info)
        return _by_pool(transfers, self._set_side_pages)

    def _get_side_pages(self, transfer: Any) -> list[bool]:
        targets: list[Any] = []

        def make() -> native.Batch:
            side = self._side_pools[transfer.name]
            targets.extend(side.targets(len(transfer.keys), transfer.host_indices))
            return batches.get_into(self._cache.names(side.space, transfer.keys), targets)

        found = self._reader.run(len(transfer.keys), make)
        if any(found):
            self._side_pools[transfer.name].accept(transfer.host_indices, targets, found)
        return found

    def _set_side_pages(self, transfer: Any) -> list[bool]:
        def make() -> native.Batch:
            side = self._side_pools[transfer.name]
            sources = side.sources(len(transfer.keys), transfer.host_indices)
            return self._cache.put(self._cache.names(side.space, transfer.keys), sources)

        return self._writer.run(len(transfer.keys), make)

    # The older interface, which copies each page through a tensor of its own

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: object = None
    ) -> list[Any]:
        found = self._reader.run(
            len(keys), lambda: batches.get_into(self._names(keys), list(target_locations))
        )
        return [target_locations[i] if hit else None for i, hit in enumerate(found)]

    def batch_set(
        self,
        keys: Sequence[str],
        values: Any = None,
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        def make() -> native.Batch:
            return self._cache.put(self._names(keys), list(values))

        return all(self._writer.run(len(keys), make))

    def get(self, key: str, target_location: Any = None, target_sizes: object = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(
        self,
        key: str,
        value: Any = None,
        target_location: object = None,
        target_sizes: object = None,
    ) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        """Deletes this model's pages of this rank, and no one else's keys."""
        spaces = (self._space, *(side.space for side in self._side_pools.values()))
        try:
            client = self._writer.client()
            for deletion in [client.delete_prefix(self._cache.names(at, [""])[0]) for at in spaces]:
                deletion.wait(_CLEAR_S_MAX)
        except Error as error:
            self._cache.note(error)

    def close(self) -> None:
        self._cache.close()
        for lane in (self._asker, self._reader, self._writer):
            lane.close()
