"""A deletion by prefix, which the servers carry out while the caller does other things."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

from ._native import Connection
from ._numbers import milliseconds
from ._types import Key, Seconds
from .errors import TimedOutError

_PAUSE_S_MIN = 0.001
_PAUSE_S_MAX = 0.025


class Progress:
    """What the servers have said of one deletion. The first question begins it."""

    def __init__(self, prefix: Key) -> None:
        self.ended = False
        self.deleted = 0
        self._prefix = prefix
        self._state = bytearray()
        self._lock = threading.Lock()

    def ask(self, connection: Connection) -> bool:
        with self._lock:
            if not self.ended:
                self.ended, self.deleted = connection._delete_prefix(self._prefix, self._state)
            return self.ended

    def pauses(self, timeout: Seconds) -> Iterator[float]:
        """How long to sleep before each question. It raises when the time has run out."""
        timeout_s = milliseconds(timeout, "timeout") / 1000
        end, pause = time.monotonic() + timeout_s, 0.0
        while not self.ended:
            if (left := end - time.monotonic()) <= 0 and pause:
                raise TimedOutError(
                    f"the deletion has not ended within {timeout_s:g} s, and goes on; "
                    f"keys deleted so far: {self.deleted}"
                )
            yield max(0.0, min(pause, left))
            pause = min(max(2 * pause, _PAUSE_S_MIN), _PAUSE_S_MAX)


class Deletion:
    """What Client.delete_prefix() gives. The servers go on if it is dropped."""

    def __init__(self, progress: Progress, connection: Connection) -> None:
        self._progress = progress
        self._connection = connection

    @property
    def deleted(self) -> int:
        """How many keys had gone when the servers were last asked."""
        return self._progress.deleted

    def done(self) -> bool:
        """Asks whether it has ended."""
        return self._progress.ask(self._connection)

    def wait(self, timeout: Seconds | None = None) -> int:
        """Gives how many keys went. The timeout is by default the client's.

        After any error, TimedOutError included, it may be called again.
        """
        default = self._connection._timeout_ms / 1000
        for pause in self._progress.pauses(default if timeout is None else timeout):
            time.sleep(pause)
            self.done()
        return self.deleted


class AsyncDeletion:
    """What AsyncClient.delete_prefix() gives: Deletion's methods as coroutines."""

    def __init__(
        self, progress: Progress, ask: Callable[[], Awaitable[bool]], timeout: Seconds
    ) -> None:
        self._progress = progress
        self._ask = ask
        self._timeout = timeout

    @property
    def deleted(self) -> int:
        return self._progress.deleted

    async def done(self) -> bool:
        return self._progress.ended or await self._ask()

    async def wait(self, timeout: Seconds | None = None) -> int:
        for pause in self._progress.pauses(self._timeout if timeout is None else timeout):
            await asyncio.sleep(pause)
            await self.done()
        return self.deleted
