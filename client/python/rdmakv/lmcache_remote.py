"""LMCache's remote connector. A value is LMCache's own header, then the chunk's bytes."""

import asyncio
import builtins
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _batches as batches
from . import _hosts
from . import _native as native
from ._async_client import AsyncClient
from ._cache import Cache, Lane, logger
from ._native import Batch
from ._tensors import fixed_bytes
from .errors import Error

with _hosts.importing("lmcache"):
    from lmcache.inprocess.v1.protocol import RemoteMetadata  # type: ignore[import]
    from lmcache.inprocess.v1.storage_backend import connector as host  # type: ignore[import]

_SPACE = "lmcache/"
_SCHEMES = ("rkv://", "tls://")


class Adapter(host.ConnectorAdapter):  # type: ignore[misc]
    """Owns rkv:// and tls:// addresses, and the plug-ins named rdmakv or rdmakv.ANYTHING."""

    def __init__(self) -> None:
        super().__init__("rkv://")

    def can_parse(self, url: str) -> bool:
        return url.startswith(_SCHEMES) or url.partition(".")[0] == "plugin://rdmakv"

    def create_connector(self, context: Any) -> "Connector":
        start = f"remote_storage_plugin.{context.plugin_name or 'rdmakv'}."
        settings = dict(context.config.extra_config or {})
        if context.url.startswith(_SCHEMES):
            settings[start + "url"] = context.url
        return Connector(Cache.from_settings(settings, start), context)


class Connector(host.RemoteConnector):  # type: ignore[misc]
    """Its coroutines run on LMCache's loop, and are safe to cancel."""

    def __init__(self, cache: Cache, context: Any) -> None:
        super().__init__(context.config, context.metadata)
        self._cache = cache
        self._memory = context.local_cpu_backend
        self._client = AsyncClient(cache.url, lazy=True, fail_fast=True, **cache.options)
        self._blocking = Lane(cache)
        self._registered = False

    def _names(self, keys: Sequence[Any]) -> builtins.list[bytes]:
        return self._cache.names(_SPACE, (key.to_string() for key in keys))

    async def _run(self, count: int, make: Callable[[], Batch]) -> builtins.list[bool]:
        try:
            if not self._cache.paused:
                began = time.monotonic()
                client = await self._client._open()
                return self._cache.outcome(await self._client._run(make()), began, client)
        except Exception as error:
            self._cache.note(error)
        return [False] * count

    async def _register_pool(self) -> None:
        self._registered = True
        allocator = getattr(self._memory, "memory_allocator", None)
        pool = getattr(getattr(allocator, "pin_allocator", allocator), "buffer", None)
        try:
            if pool is not None:
                await self._client.register(fixed_bytes(pool))
        except (Error, TypeError, ValueError) as error:
            logger.warning("rdmakv: chunks will be copied, not read in place: %s", error)

    def _allocate(self, header: bytearray) -> Any:
        try:
            about = RemoteMetadata.deserialize(header)
            # Waiting for room would stop the loop, and with it the puts that could make some.
            return self._memory.allocate(about.shapes, about.dtypes, about.fmt, busy_loop=False)
        except Exception as error:
            self._cache.note(error)
            return None

    async def batched_get(self, keys: Sequence[Any]) -> builtins.list[Any]:
        names = self._names(keys)
        size = self.remote_metadata_bytes
        headers = [bytearray(size) for _ in names]
        found = await self._run(
            len(names), lambda: Batch(native.OP_GET, names, headers, native.RANGE, 0, 0, 0, 0, size)
        )
        if any(found) and not self._registered:
            await self._register_pool()
        allocated = {i: self._allocate(headers[i]) for i, hit in enumerate(found) if hit}
        chunks = {i: chunk for i, chunk in allocated.items() if chunk is not None}
        results: builtins.list[Any] = [None] * len(names)
        try:
            # The header comes again, since the key may have been written anew meanwhile.
            parts = {i: (bytearray(size), chunk.byte_array) for i, chunk in chunks.items()}
            filled = await self._run(
                len(parts), lambda: batches.get_into([names[i] for i in parts], [*parts.values()])
            )
            for i, whole in zip(parts, filled, strict=True):
                if whole and parts[i][0] == headers[i]:
                    results[i] = chunks.pop(i)
        finally:
            for chunk in chunks.values():
                chunk.ref_count_down()
        return results

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[Any]
    ) -> builtins.list[Any]:
        chunks = await self.batched_get(keys)
        leading = batches.count_leading([chunk is not None for chunk in chunks])
        for chunk in chunks[leading:]:
            if chunk is not None:
                chunk.ref_count_down()
        return chunks[:leading]

    async def batched_put(self, keys: Sequence[Any], memory_objs: Sequence[Any]) -> None:
        def parts(chunk: Any) -> tuple[bytes, memoryview]:
            data = chunk.byte_array
            shapes, dtypes, form = chunk.get_shapes(), chunk.get_dtypes(), chunk.get_memory_format()
            return RemoteMetadata(len(data), shapes, dtypes, form).serialize(), data

        await self._run(
            len(keys), lambda: self._cache.put(self._names(keys), [*map(parts, memory_objs)])
        )

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[Any], pin: bool = False
    ) -> int:
        found = await self._run(len(keys), lambda: Batch(native.OP_EXISTS, self._names(keys)))
        return batches.count_leading(found)

    def batched_contains(self, keys: Sequence[Any]) -> int:
        return batches.count_leading(self._blocking.each(native.OP_EXISTS, self._names(keys)))

    async def get(self, key: Any) -> Any:
        return (await self.batched_get([key]))[0]

    async def put(self, key: Any, memory_obj: Any) -> None:
        await self.batched_put([key], [memory_obj])

    async def exists(self, key: Any) -> bool:
        return await self.batched_async_contains("", [key]) == 1

    def exists_sync(self, key: Any) -> bool:
        return self.batched_contains([key]) == 1

    def remove_sync(self, key: Any) -> bool:
        return self._blocking.each(native.OP_DELETE, self._names([key]))[0]

    async def list(self) -> builtins.list[str]:
        (start,) = self._cache.names(_SPACE, [""])
        try:
            return [name[len(start) :].decode() async for name in self._client.scan_keys(start)]
        except (Error, UnicodeError) as error:
            self._cache.note(error)
            return []

    async def close(self) -> None:
        self._cache.close()
        await self._client.close()
        await asyncio.to_thread(self._blocking.close)

    def support_batched_get(self) -> bool:
        return True

    def support_batched_put(self) -> bool:
        return True

    def support_batched_contains(self) -> bool:
        return True
