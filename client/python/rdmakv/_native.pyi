from collections.abc import Callable, Iterable
from types import GenericAlias
from typing import Any, Generic, TypeVar, final

from ._types import ClientStats, Key, Memory, Path

_T = TypeVar("_T")

VERSION: str
VALUE_BYTES_MAX: int

OK: int
NOT_FOUND: int
CONDITION_FAILED: int
UNCHANGED: int

NO_SPIN: int
NO_TOKEN_CACHE: int
LAZY_CONNECT: int
FAIL_FAST: int

OP_GET: int
OP_EXISTS: int
OP_PUT: int
OP_DELETE: int
OP_INCREMENT: int
OP_EXPIRE: int

IF_ABSENT: int
IF_PRESENT: int
IF_VERSION: int
IF_CHANGED: int
KEEP_TTL: int
RANGE: int

SCAN_ANY_ORDER: int
SCAN_KEYS_ONLY: int

FOR_GET: int
FOR_REGISTER: int

@final
class Hold:
    def __new__(cls, storage: object, alias: object, after: Callable[[], object], /) -> Hold: ...

@final
class Batch:
    # `data` is a list with a buffer, or a list of buffers, for each key; or one buffer of rows.
    def __new__(
        cls,
        kind: int,
        keys: Iterable[Key],
        data: object = ...,
        flags: int = ...,
        version: int = ...,
        ttl_ms: int = ...,
        delta: int = ...,
        offset: int = ...,
        length: int = ...,
        /,
    ) -> Batch: ...

    # Lets go of the buffers of a batch that was never submitted.
    def discard(self) -> None: ...

    # These five raise the batch's first failure. first() gives the status, value size, version,
    # TTL in milliseconds and counter of the first key.
    def check(self) -> None: ...
    def values(self) -> list[bytes | None]: ...
    def sizes(self) -> list[int | None]: ...
    def versions(self) -> list[int | None]: ...
    def first(self) -> tuple[int, int, int, int, int]: ...

    # These two never raise. A get with buffers is done only if it has filled them.
    def done(self) -> list[bool]: ...
    def statuses(self) -> bytes: ...

@final
class Scan(Generic[_T]):
    @property
    def cursor(self) -> bytes: ...
    def __iter__(self) -> Scan[_T]: ...
    def __next__(self) -> _T: ...
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...

class Connection:
    _timeout_ms: int
    def __init__(
        self, url: str, flags: int, timeout_ms: int, secret_file: Path | None, /
    ) -> None: ...
    @property
    def closed(self) -> bool: ...
    def get(self, key: Key, /) -> bytes | None: ...
    def register(self, memory: Memory, /) -> None: ...
    def unregister(self, memory: Memory, /) -> None: ...
    def ping(self) -> None: ...
    def delete_all(self) -> None: ...
    def backup(self) -> str: ...
    def client_stats(self) -> ClientStats: ...
    def current_url(self) -> str: ...
    def close(self) -> None: ...
    def _run(self, batch: Batch, /) -> Batch: ...
    def _submit(self, batch: Batch, /) -> None: ...
    def _reap(self) -> list[Batch]: ...
    def _cancel(self, batch: Batch, /) -> bool: ...
    def _descriptor(self) -> int: ...
    def _server_stats(self) -> str: ...
    def _cluster(self, command: str, /) -> str: ...
    def _scan(
        self, flags: int, prefix: Key, start: Key, stop: Key, cursor: bytes, /
    ) -> Scan[Any]: ...
