"""What the back ends share: a cache in which every failure is a miss, and a prompt one."""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _batches as batches
from . import _native as native
from ._client import Client
from ._native import Batch
from ._numbers import milliseconds
from ._renewer import Renewer
from .errors import Error, OutcomeUnknownError, TimedOutError, UnavailableError

OPTIONS = ("url", "timeout", "secret_file", "ttl", "prefix", "renew")
# Under the server's limit, and fixed: with any other, names that 0.1.0 stored would not be found.
_KEY_BYTES_MAX = 500
_LOG_EVERY_S = 10.0
_PROBE_EVERY_S = 0.5
_PAUSE_FOR_A_SHARD_S = 30.0

logger = logging.getLogger("rdmakv")


class Cache:
    """The settings and health of one back end. A mistake in the settings raises at once.

    The library fails fast when it has no connection. But a server that hangs would cost each call
    its timeout, so after one the cache pauses until a thread of its own gets an answer.
    """

    def __init__(
        self,
        url: str | None = None,
        timeout: float = 5.0,
        secret_file: str | None = None,
        ttl: float | None = None,
        prefix: str | None = None,
        renew: bool = True,
    ) -> None:
        if not isinstance(renew, bool):
            raise TypeError(f"renew is true or false, not {renew!r}")
        if isinstance(prefix, bytes):
            raise TypeError(f"a prefix is text, not {prefix!r}")
        self.url = url
        self.options: dict[str, Any] = {"timeout": timeout, "secret_file": secret_file}
        self.paused = False
        self._timeout_s = milliseconds(timeout, "timeout") / 1000
        self._ttl = ttl
        self._prefix = "" if prefix is None else prefix
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._next_log = self._next_renewal_log = 0.0
        self.put([], [])
        self.renewer = None
        if ttl is not None and renew:
            self.renewer = Renewer(
                milliseconds(ttl, "ttl"), self.connect, lambda: self.paused, self._note_unrenewed
            )
        try:
            self.connect().close()
        except UnavailableError as error:  # the host's name may not exist yet
            self.note(error, pause=True)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], start: str = "") -> "Cache":
        return cls(**{name: settings[start + name] for name in OPTIONS if start + name in settings})

    def close(self) -> None:
        self._closed.set()
        if self.renewer:
            self.renewer.close()

    def connect(self) -> Client:
        return Client(self.url, lazy=True, fail_fast=True, **self.options)

    def names(self, space: str, keys: Iterable[str]) -> list[bytes]:
        """Each key's name on the server. The end of one that is too long becomes its hash."""
        names = [f"{self._prefix}{space}{key}".encode() for key in keys]
        return [
            name
            if len(name) <= _KEY_BYTES_MAX
            else name[: _KEY_BYTES_MAX - 64] + hashlib.sha256(name).hexdigest().encode()
            for name in names
        ]

    def put(self, names: list[bytes], values: object) -> Batch:
        """A key's name decides its content, so a second writer need not send it."""
        return batches.put(names, values, self._ttl, if_absent=True)

    def touch(self, space: str, keys: Iterable[str], leading: bool = False) -> None:
        """Renews a chain that the host has used without reading it here. It does not wait."""
        if self.renewer and not self.paused:
            self.renewer.look_up(self.names(space, keys), leading)

    def outcome(self, batch: Batch, began: float, client: Client) -> list[bool]:
        """For each key, whether it was found, filled its buffers, or is now stored.

        `began` is time.monotonic() from before `client` started the batch. Its hits are renewed.
        """
        try:
            batch.check()
        except OutcomeUnknownError as error:
            # Before the deadline, it means a close or a lost connection; other shards may be well.
            self.note(error, pause=time.monotonic() - began >= self._timeout_s)
        except Error as error:
            self.note(error)
        if self.renewer:
            self.renewer.note(batch)
        if self.paused:
            with contextlib.suppress(Error):  # it may have been closed
                self.url = client.current_url()  # the members first given may be gone for good
        return [
            done or status == native.CONDITION_FAILED
            for done, status in zip(batch.done(), batch.statuses(), strict=True)
        ]

    def note(self, error: Exception, pause: bool = False) -> None:
        pause = pause or isinstance(error, TimedOutError)
        with self._lock:
            if time.monotonic() >= self._next_log:
                self._next_log = time.monotonic() + _LOG_EVERY_S
                logger.warning("rdmakv: taken as a miss: %s: %s", type(error).__name__, error)
            if pause and not self.paused:
                self.paused = True
                threading.Thread(target=self._probe, name="rdmakv-probe", daemon=True).start()

    def _note_unrenewed(self, error: Exception) -> None:
        """It pauses nothing, since one-sided reads may well go on."""
        with self._lock:
            if time.monotonic() >= self._next_renewal_log:
                self._next_renewal_log = time.monotonic() + _LOG_EVERY_S
                logger.warning("rdmakv: TTLs not renewed: %s: %s", type(error).__name__, error)

    def _probe(self) -> None:
        began = time.monotonic()
        while not self._closed.wait(_PROBE_EVERY_S):
            try:
                with Client(self.url, **self.options) as client:
                    # A cluster may never get its last shard back.
                    if time.monotonic() < began + _PAUSE_FOR_A_SHARD_S:
                        client.ping()
                break
            except Error:
                continue
        self.paused = False


class Lane:
    """One connection of a cache, made when it is first needed."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._client: Client | None = None
        self._lock = threading.Lock()

    def client(self) -> Client:
        with self._lock:
            if self._client is None:
                self._client = self._cache.connect()
            return self._client

    def run(self, count: int, make: Callable[[], Batch]) -> list[bool]:
        """Gives `count` booleans, whatever happens."""
        try:
            if not self._cache.paused:
                began = time.monotonic()
                client = self.client()
                return self._cache.outcome(client._run(make()), began, client)
        except Exception as error:
            self._cache.note(error)
        return [False] * count

    def each(self, kind: int, names: list[bytes]) -> list[bool]:
        return self.run(len(names), lambda: Batch(kind, names))

    def close(self) -> None:
        if self._client:
            self._client.close()
