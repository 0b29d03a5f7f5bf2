"""LMCache's `native_plugin`: a thin layer over the library's asynchronous batches."""

import itertools
import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import _native as native
from ._cache import Cache, Lane, logger
from ._client import Client
from ._native import Batch
from ._types import Memory
from .errors import Error

Completion = tuple[int, bool, str, list[bool]]  # id, success, error text, a boolean for each key
_SPACE = "lmcache-l2/"


class Connector:
    """Its keywords are `adapter_params`. Batches move on while LMCache drains completions."""

    def __init__(self, **settings: Any) -> None:
        self._cache = Cache(**settings)
        self._lane = Lane(self._cache)
        self._client: Client | None = None
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._flying: dict[Batch, tuple[int, bool, float]] = {}  # id, if a lookup, when it began
        self._refused: list[Completion] = []
        # LMCache asks for one descriptor, once, perhaps before there can be a client.
        self._bell, self._clapper = os.pipe()  # holds a byte while there are refusals
        self._poller = select.epoll()
        self._poller.register(self._bell, select.EPOLLIN)

    def event_fd(self) -> int:
        return self._poller.fileno()

    def register(self, pool: Memory) -> None:
        """Lets chunks in `pool` move over RDMA with no copy. If that fails, they are copied."""
        with self._lock:
            try:
                self._connect().register(pool)
            except Error as error:
                logger.warning("rdmakv: chunks will be copied, not moved in place: %s", error)

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        return self._submit(keys, lambda names: Batch(native.OP_GET, names, list(buffers)))

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        return self._submit(keys, lambda names: self._cache.put(names, list(buffers)))

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit(keys, lambda names: Batch(native.OP_EXISTS, names), lookup=True)

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        return self._submit(keys, lambda names: Batch(native.OP_DELETE, names))

    def touch(self, keys: Iterable[str]) -> None:
        """Renews chunks that LMCache has used without reading them here."""
        self._cache.touch(_SPACE, keys)

    def drain_completions(self) -> list[Completion]:
        with self._lock:
            completions, self._refused = self._refused, []
            if completions:
                os.read(self._bell, 1)
            for batch in self._client._reap() if self._client else ():
                number, lookup, began = self._flying.pop(batch)
                flags = self._cache.outcome(batch, began, self._connect())
                try:
                    batch.check()
                    completions.append((number, True, "", flags))
                except Error as error:
                    # LMCache drops all hits of a failed lookup, even those on shards that are up.
                    completions.append((number, lookup and any(flags), str(error), flags))
            return completions

    def close(self) -> None:
        with self._lock:
            self._cache.close()
            self._lane.close()
            self._client = None
            self._refused.clear()
            if not self._poller.closed:
                self._poller.close()
                os.close(self._bell)
                os.close(self._clapper)

    def _submit(
        self, keys: Sequence[str], make: Callable[[list[bytes]], Batch], lookup: bool = False
    ) -> int:
        with self._lock:
            number = next(self._ids)
            text = "the server does not answer"
            try:
                if not self._cache.paused:
                    batch = make(self._cache.names(_SPACE, keys))
                    began = time.monotonic()
                    self._connect()._submit(batch)
                    self._flying[batch] = (number, lookup, began)
                    return number
            except Exception as error:
                self._cache.note(error)
                text = str(error)
            if not self._poller.closed:
                if not self._refused:
                    os.write(self._clapper, b"!")
                self._refused.append((number, False, text, [False] * len(keys)))
            return number

    def _connect(self) -> Client:
        if self._client is None:
            client = self._lane.client()
            self._poller.register(client._descriptor(), select.EPOLLIN)
            self._client = client
        return self._client
