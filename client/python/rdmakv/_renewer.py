"""The back ends' renewal of the entries that they use, on a thread that no lookup waits for.

An entry is stored with the TTL, and a use leaves it at least 1.25 times that. So the head of a
chain outlives a tail that is stored up to a quarter of the TTL after the head was used, although
most hosts do not say what a tail belongs to.
"""

import collections
import threading
from collections.abc import Callable

from . import _native as native
from ._client import Client
from ._native import Batch
from ._ttls import TTL_MS_MAX
from .errors import DeniedError

_RENEWED_TTLS = 2.5  # an entry is due when less than half of this is left
_QUEUED_KEYS_MAX = 1 << 18  # further ones are dropped, and come again with their next use

_Work = Callable[[Client], Batch | None]  # gives the renewals to run


class Renewer:
    """`failed` hears of each failure. Nothing is sent while `is_paused` says so."""

    def __init__(
        self,
        ttl_ms: int,
        connect: Callable[[], Client],
        is_paused: Callable[[], bool],
        failed: Callable[[Exception], None],
    ) -> None:
        self._ttl_ms = min(round(ttl_ms * _RENEWED_TTLS), TTL_MS_MAX)
        self._connect = connect
        self._is_paused = is_paused
        self._failed = failed
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[int, _Work]] = collections.deque()
        self._queued_keys = 0  # with those of the work in progress
        self._thread: threading.Thread | None = None
        self._closed = False

    def note(self, batch: Batch) -> None:
        """Takes any batch that has ended, with its keys in the order of their chain."""
        kind, statuses = batch.kind(), batch.statuses()
        if kind == native.OP_PUT:
            # Those that were there already may have less time left than those stored after them.
            if count := statuses.rfind(native.CONDITION_FAILED) + 1:
                self.look_up(list(batch.keys()[:count]), leading=False)
        elif due := batch.renewals(self._ttl_ms, True, kind == native.OP_EXISTS):
            self._add(len(statuses), lambda _: due)

    def look_up(self, names: list[bytes], leading: bool) -> None:
        """For a chain that the host has used with no read of the server."""

        def work(client: Client) -> Batch | None:
            found = client._run(Batch(native.OP_EXISTS, names))
            try:
                found.check()
            except Exception as error:  # Other shards may have answered.
                self._failed(error)
            return found.renewals(self._ttl_ms, True, leading)

        self._add(len(names), work)

    def is_idle(self) -> bool:
        with self._changed:
            return not self._queued_keys

    def close(self) -> None:
        """What is queued is dropped."""
        with self._changed:
            self._closed = True
            self._queued_keys -= sum(count for count, _ in self._queue)
            self._queue.clear()
            self._changed.notify()

    def _add(self, count: int, work: _Work) -> None:
        with self._changed:
            if not count or self._closed or self._queued_keys >= _QUEUED_KEYS_MAX:
                return
            if self._thread is None or not self._thread.is_alive():  # as after a fork
                self._thread = threading.Thread(target=self._run, name="rdmakv-renew", daemon=True)
                self._thread.start()
            self._queue.append((count, work))
            self._queued_keys += count
            self._changed.notify()

    def _take(self) -> tuple[int, _Work] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            return self._queue.popleft() if self._queue else None

    def _run(self) -> None:
        client = None
        while item := self._take():
            count, work = item
            try:
                if not self._is_paused():
                    client = client or self._connect()
                    if due := work(client):
                        client._run(due).check()
            except Exception as error:
                self._failed(error)
                if isinstance(error, DeniedError):  # a read-only secret
                    self.close()
            with self._changed:
                self._queued_keys -= count
        if client:
            client.close()
