"""LMCache's `plugin` L2 adapter: the native plug-in, with LMCache's L1 pool registered."""

import ctypes
from typing import Any

from . import _hosts
from .lmcache_native import Connector

with _hosts.importing("lmcache"):
    from lmcache.v1.distributed import api  # type: ignore[import]
    from lmcache.v1.distributed.key_codec import encode_storage_key  # type: ignore[import]
    from lmcache.v1.distributed.l2_adapters.native_connector_l2_adapter import (  # type: ignore[import]
        NativeConnectorL2Adapter,
    )


class Adapter(NativeConnectorL2Adapter):  # type: ignore[misc]
    """`settings` is `adapter_params`. LMCache's own class turns its tasks into batches."""

    def __init__(self, settings: dict[str, Any], l1_memory_desc: Any = None) -> None:
        connector = Connector(**settings)
        if l1_memory_desc is not None:
            pool_type = ctypes.c_ubyte * l1_memory_desc.size
            connector.register(pool_type.from_address(l1_memory_desc.ptr))
        tags = api.MemoryTags(api.MemorySegment.STORAGE, api.MemoryResidency.REMOTE)
        super().__init__(connector, tags, type_name="rdmakv")
        self._connector = connector

    def submit_touch(self, keys: list[Any]) -> None:
        super().submit_touch(keys)
        self._connector.touch(map(encode_storage_key, keys))
