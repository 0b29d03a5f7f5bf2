"""From Python's arguments to batches, and from their results back, for both kinds of client."""

from collections.abc import Iterable

from . import _native as native
from ._native import Batch
from ._numbers import integer, milliseconds
from ._types import Item, Key, Seconds
from .errors import UnavailableError


def _ttl_ms(ttl: Seconds | None) -> int:
    return 0 if ttl is None else milliseconds(ttl, "ttl")


def get(
    key: Key, into: object, offset: int, length: int | None, if_changed: int | None = None
) -> Batch:
    if type(offset) is not int:
        offset = integer(offset, "offset")
    flags = version = count = 0
    if offset or length is not None:
        flags = native.RANGE
        count = native.VALUE_BYTES_MAX if length is None else integer(length, "length")
    if if_changed is not None:
        flags |= native.IF_CHANGED
        version = integer(if_changed, "if_changed")
    return Batch(native.OP_GET, (key,), into, flags, version, 0, 0, offset, count)


def check_buffers(into: object) -> None:
    if into is None:
        raise TypeError("values go into a buffer or a list of buffers, not None")


def get_into(keys: Iterable[Key], into: object) -> Batch:
    check_buffers(into)
    return Batch(native.OP_GET, keys, into)


def put(
    keys: Iterable[Key],
    values: object,
    ttl: Seconds | None,
    if_absent: bool,
    if_present: bool = False,
    if_version: int | None = None,
    keep_ttl: bool = False,
    is_hash: bool = False,
) -> Batch:
    flags = (
        (native.IF_ABSENT if if_absent else 0)
        | (native.IF_PRESENT if if_present else 0)
        | (native.IF_VERSION if if_version is not None else 0)
        | (native.KEEP_TTL if keep_ttl else 0)
        | (native.HASH if is_hash else 0)
    )
    version = 0 if if_version is None else integer(if_version, "if_version")
    return Batch(native.OP_PUT, keys, values, flags, version, _ttl_ms(ttl))


def change(kind: int, key: Key, if_version: int | None, ttl: Seconds | None = None) -> Batch:
    flags = native.IF_VERSION if if_version is not None else 0
    version = 0 if if_version is None else integer(if_version, "if_version")
    return Batch(kind, (key,), None, flags, version, _ttl_ms(ttl))


def expire(keys: Iterable[Key], ttl: Seconds | None) -> Batch:
    return Batch(native.OP_EXPIRE, keys, None, 0, 0, _ttl_ms(ttl))


def increment(key: Key, by: int, ttl: Seconds | None) -> Batch:
    return Batch(native.OP_INCREMENT, (key,), None, 0, 0, _ttl_ms(ttl), by)


def to_flags(batch: Batch) -> list[bool]:
    batch.check()
    return batch.done()


def count_leading(flags: list[bool]) -> int:
    return flags.index(False) if False in flags else len(flags)


def to_leading(batch: Batch) -> int:
    """A shard that is down does not matter if its keys all come after a miss."""
    leading = count_leading(batch.done())
    try:
        batch.check()
    except UnavailableError:
        if batch.statuses()[leading] != native.NOT_FOUND:
            raise
    return leading


def to_version(batch: Batch) -> int | None:
    status, _, version, _, _ = batch.first()
    return version if status == native.OK else None


def to_counter(batch: Batch) -> int:
    return batch.first()[4]


def to_item(batch: Batch, with_value: bool) -> Item | None:
    status, size, version, ttl_ms, _ = batch.first()
    if status == native.NOT_FOUND:
        return None
    return Item(batch.values()[0] if with_value else None, size, version, ttl_ms / 1000 or None)
