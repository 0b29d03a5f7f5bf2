"""SGLang's HiCacheStorage. A value is one page of one rank's host pool."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage  # type: ignore[import]

from . import _batches as batches
from . import _native as native
from ._cache import Cache, Lane, logger
from ._tensors import fixed_bytes
from .errors import Error, UnsupportedError

_DELETED_AT_ONCE = 1024


@functools.lru_cache(maxsize=64)
def _array_type(size: int) -> Any:
    return ctypes.c_ubyte * size


class Storage(HiCacheStorage):  # type: ignore[misc]
    """No call that SGLang's worker threads make raises or gives None for a batch."""

    def __init__(self, storage_config: Any, _keywords: object = None) -> None:
        config = storage_config
        if config.unified_suffixes is not None or config.unified_pool_plans is not None:
            raise UnsupportedError("rdmakv does not take --hicache-storage-key-scheme unified")
        settings = config.extra_config or {}
        self._cache = Cache.from_settings(settings)
        # A connection for each of SGLang's threads, so that no lookup waits behind a transfer.
        self._asker, self._reader, self._writer = (Lane(self._cache) for _ in range(3))
        tp = "all" if config.is_rank_replicated else f"{config.tp_rank}of{config.tp_size}"
        self._owner = (
            f"sglang/{config.model_name}/{settings.get('extra_backend_tag', '')}/tp{tp}"
            f"-pp{config.pp_rank}of{config.pp_size}-cp{config.attn_cp_rank}of{config.attn_cp_size}"
            f"-dcp{config.dcp_rank}of{config.dcp_size}"
            # The two interfaces order a page's bytes differently.
            f"/v{int(bool(settings.get('interface_v1')))}"
        )
        self._space = self._owner + "/"

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        pool = mem_pool_host
        if hasattr(pool, "owned_storage_pages"):
            raise UnsupportedError("rdmakv does not take --enable-kv-cache-sharding")
        super().register_mem_pool_host(pool)
        self._space = f"{self._owner}-{pool.layout}-{pool.page_size}-{pool.dtype}/"
        try:
            whole = getattr(pool, "kv_buffer", None)
            for tensor in [whole] if hasattr(whole, "data_ptr") else pool.get_hybrid_pool_buffer():
                # Pages are given by address, so the pool must stay where it is in any case.
                self._reader.client().register(fixed_bytes(tensor))
        except (Error, AttributeError, TypeError, ValueError) as error:
            logger.warning("rdmakv: pages will be copied, not read in place: %s", error)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != "kv":
            raise UnsupportedError(
                f"rdmakv stores the KV pool only, and this model also has '{host_pool_name}'"
            )
        super().register_mem_host_pool_v2(host_pool, host_pool_name)

    def _names(self, keys: Sequence[str]) -> list[bytes]:
        return self._cache.names(self._space, keys)

    def _pages(self, count: int, host_indices: Any) -> list[list[Any]]:
        """Each page's pieces, where they lie in the pool."""
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        span = getattr(self.mem_pool_host, "logical_page_size", self.mem_pool_host.page_size)
        if len(host_indices) != count * span or len(addresses) % count:
            raise ValueError(f"{len(host_indices)} host indices are not {count} pages")
        pieces = [_array_type(n).from_address(at) for at, n in zip(addresses, sizes, strict=True)]
        each = len(pieces) // count
        return [pieces[start : start + each] for start in range(0, len(pieces), each)]

    def batch_exists(self, keys: Sequence[str], extra_info: object = None) -> int:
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

        return self._writer.run(len(keys), make) if keys else []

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
        try:
            names = self._writer.client().scan_keys(self._names([""])[0])
            while some := list(itertools.islice(names, _DELETED_AT_ONCE)):
                self._writer.client().delete_many(some)
        except Error as error:
            self._cache.note(error)

    def close(self) -> None:
        self._cache.close()
        for lane in (self._asker, self._reader, self._writer):
            lane.close()
