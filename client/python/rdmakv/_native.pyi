from collections.abc import Callable, Iterable
from types import GenericAlias
from typing import Any, Generic, TypeVar, final

from ._overlap import Footprint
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
OP_PIN: int

IF_ABSENT: int
IF_PRESENT: int
IF_VERSION: int
IF_CHANGED: int
KEEP_TTL: int
RANGE: int
HASH: int

SCAN_ANY_ORDER: int
SCAN_KEYS_ONLY: int

FOR_PUT: int
FOR_GET: int
FOR_REGISTER: int
NESTING_MAX: int

# The address, the device's type, the elements' code, bits and lanes, the shape, the strides in
# elements, and whether it may be written. The memory lasts as long as the capsule.
def read_dlpack(
    capsule: object, /
) -> tuple[int, int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]: ...

# Copies elements to the contiguous memory at `packed`, or back. The strides are in bytes.
def copy_strided(
    address: int,
    item_bytes: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    packed: int,
    packing: bool,
    /,
) -> None: ...

# Between a hash and the value of a get or a put with the flag HASH.
def pack_hash(names: tuple[Key, ...], values: tuple[Key, ...], /) -> bytes: ...
def unpack_hash(packed: bytes, /) -> dict[bytes, bytes]: ...
def find_fields(packed: bytes, names: tuple[Key, ...], /) -> tuple[bytes | None, ...]: ...

# Takes what Batch.extents() gave, joined. It sorts them, without the GIL.
def extents_are_apart(extents: bytearray, /) -> bool: ...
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

    # Before it is run: gives it a timeout of its own, or ends it as too late.
    def set_timeout(self, timeout_ms: int, /) -> None: ...
    def time_out(self) -> None: ...

    # Before it is run: gives each key a TTL of its own, or with 0 none.
    def set_ttls(self, ttls_ms: tuple[int, ...], /) -> None: ...

    # After it has run: the changes of TTL that rkv_plan_renewals() finds due, if any. With
    # `leading`, only the keys before the first miss count.
    def renewals(self, ttl_ms: int, chain: bool, leading: bool, /) -> Batch | None: ...

    # What it was made with. An empty batch has the kind 0.
    def kind(self) -> int: ...
    def keys(self) -> tuple[Any, ...]: ...

    # Before it is run: where its buffers are. There are no extents if one has gaps.
    def extents(self) -> bytes | None: ...
    def places(self) -> list[Footprint | tuple[int, int]]: ...

    # Raises, once, for the first hit that did not fit its memory. So does sizes().
    def check_fit(self) -> None: ...

    # These five raise the batch's first failure. first() gives the status, value size, version,
    # TTL in milliseconds and counter of the first key.
    def check(self) -> None: ...
    def values(self) -> list[bytes | None]: ...
    def sizes(self) -> list[int | None]: ...
    def versions(self) -> list[int | None]: ...
    def first(self) -> tuple[int, int, int, int, int]: ...

    # These raise no key's failure. A get with buffers is done only if it has filled them.
    def found(self) -> list[bytes | None]: ...
    def found_sizes(self) -> list[int | None]: ...
    def done(self) -> list[bool]: ...
    def statuses(self) -> bytes: ...

@final
class Scan(Generic[_T]):
    @property
    def cursor(self) -> bytes: ...
    def __iter__(self) -> Scan[_T]: ...
    def __next__(self) -> _T: ...
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...

@final
class Watch:
    # It has the connection's options, and connections of its own.
    def __new__(cls, connection: Connection, url: str, prefix: Key, /) -> Watch: ...

    # The kind, key, size, version and TTL in milliseconds of an event that has come.
    def take(self) -> tuple[int, bytes, int, int, int] | None: ...

    # -1 once it is closed.
    def descriptor(self) -> int: ...
    def close(self) -> None: ...

class Connection:
    _timeout_ms: int
    def __init__(
        self,
        url: str,
        flags: int,
        timeout_ms: int,
        secret_file: Path | None,
        tls_ca_file: Path | None,
        tls_cert_file: Path | None,
        tls_key_file: Path | None,
        tls_server_name: str | None,
        /,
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
    def _get_fields(
        self, key: Key, names: tuple[Key, ...], /
    ) -> tuple[bytes | None, ...] | None: ...
    def _server_stats(self) -> str: ...
    def _list_namespaces(
        self,
    ) -> list[tuple[str, int, bool, int, int, int, int, int, int, int]]: ...
    def _change_namespace(
        self, action: str, name: str, other: str, memory_bytes: int, /
    ) -> bool: ...
    def _cluster(self, command: str, /) -> str: ...

    # Gives whether it has ended, and the keys deleted. `state` is empty at first, and is rewritten.
    def _delete_prefix(self, prefix: Key, state: bytearray, /) -> tuple[bool, int]: ...
    def _scan(
        self, flags: int, prefix: Key, start: Key, stop: Key, cursor: bytes, /
    ) -> Scan[Any]: ...
