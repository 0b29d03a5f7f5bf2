"""Changes of keys as they happen, for a thread or for an event loop."""

import asyncio
import math
import os
import select
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ._native import Watch
from ._numbers import milliseconds
from ._types import Seconds
from .errors import InvalidError

_Kind: TypeAlias = Literal["stored", "deleted", "expired", "evicted", "flushed", "missed"]
_KINDS: tuple[_Kind, ...] = ("stored", "deleted", "expired", "evicted", "flushed", "missed")
_CLOSE_CHECK_S = 0.1  # A poll does not end when another thread closes its descriptor.
_EVENTS_PER_TURN = 256  # Then other tasks run.


@dataclass(frozen=True, slots=True)
class Event:
    """`size`, `version` and `ttl` are those of a key that was stored, as in Item."""

    kind: _Kind
    key: bytes = b""  # empty for "flushed" and "missed"
    size: int = 0
    version: int = 0
    ttl: float | None = None


def _take(watch: Watch) -> Event | None:
    if (taken := watch.take()) is None:
        return None
    kind, key, size, version, ttl_ms = taken
    return Event(_KINDS[kind - 1], key, size, version, ttl_ms / 1000 if ttl_ms else None)


def _deadline(timeout: Seconds | None) -> float:
    if timeout is None:
        return math.inf
    return time.monotonic() + (milliseconds(timeout, "timeout") / 1000 if timeout else 0)


class Watcher(Iterator[Event]):
    """What Client.watch() gives. It ends when it is closed, which any thread may do.

    While a server cannot be watched it raises, and may be iterated again.
    """

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Event:
        if (event := self.poll(None)) is None:
            raise StopIteration
        return event

    def poll(self, timeout: Seconds | None = 0) -> Event | None:
        """The next event; or None if there is none in that time, or the watcher is closed."""
        deadline = _deadline(timeout)
        while (event := _take(self._watch)) is None:
            descriptor, left = self._watch.descriptor(), deadline - time.monotonic()
            if descriptor < 0 or left <= 0:
                break
            poller = select.poll()
            poller.register(descriptor, select.POLLIN)
            poller.poll(min(left, _CLOSE_CHECK_S) * 1000)
        return event

    def close(self) -> None:
        self._watch.close()


class AsyncWatcher(AsyncIterator[Event]):
    """What AsyncClient.watch() gives: a Watcher for one task at a time.

    It starts at `async with`, or at its first wait. A wait that is cancelled loses no event.
    """

    def __init__(self, start: Callable[[], Awaitable[Watch]]) -> None:
        self._start = start
        self._watch: Watch | None = None
        self._pid = os.getpid()
        self._closed = self._busy = False
        self._taken = 0
        self._wake: Callable[[], None] | None = None  # ends the wait, while there is one

    async def __aenter__(self) -> "AsyncWatcher":
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __anext__(self) -> Event:
        if (event := await self.poll(None)) is None:
            raise StopAsyncIteration
        return event

    async def poll(self, timeout: Seconds | None = 0) -> Event | None:
        """The next event; or None if there is none in that time, or the watcher is closed."""
        if self._busy:
            raise InvalidError("another task is waiting on this watcher; give each its own")
        deadline = _deadline(timeout)
        self._busy = True
        try:
            self._taken += 1
            if self._taken % _EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)
            while watch := await self._open():
                if (event := _take(watch)) or time.monotonic() >= deadline:
                    return event
                await self._wait(watch.descriptor(), deadline)
            return None
        finally:
            self._busy = False

    async def aclose(self) -> None:
        self._closed = True
        watch, self._watch = self._watch, None
        # A forked child shares the parent's epoll set, and must take nothing out of it.
        if self._wake and self._pid == os.getpid():
            self._wake()
        if watch:
            watch.close()

    async def _open(self) -> Watch | None:
        if not self._watch and not self._closed:
            watch = await self._start()
            if self._watch or self._closed:
                watch.close()
            else:
                self._watch = watch
        return self._watch

    async def _wait(self, descriptor: int, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            if not woken.is_set():
                loop.remove_reader(descriptor)
                woken.set()

        loop.add_reader(descriptor, wake)
        timer = loop.call_later(deadline - time.monotonic(), wake) if deadline < math.inf else None
        self._wake = wake
        try:
            await woken.wait()
        finally:
            self._wake = None
            wake()
            if timer:
                timer.cancel()
