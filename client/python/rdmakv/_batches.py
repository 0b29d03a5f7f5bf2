"""From Python's arguments to batches, and from their results back, for both kinds of client."""

import math
from collections.abc import Iterable, Mapping
from datetime import timedelta

from . import _native as native
from ._native import Batch
from ._types import Item, Key, Pairs, Seconds
from .errors import InvalidError, UnavailableError


def milliseconds(span: Seconds, name: str, limit_ms: int = 2**63) -> int:
    """Rounds up, since the library takes 0 to mean none at all."""
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if not 0 < seconds * 1000 < limit_ms:
        raise InvalidError(f"a {name} is over 0 and under {limit_ms // 1000} seconds, not {span!r}")
    return math.ceil(seconds * 1000)


def _ttl_ms(ttl: Seconds | None) -> int:
    return 0 if ttl is None else milliseconds(ttl, "ttl")


def get(
    key: Key, into: object, offset: int, length: int | None, if_changed: int | None = None
) -> Batch:
    flags = native.RANGE if offset or length is not None else 0
    if flags and length is None:
        length = native.VALUE_BYTES_MAX
    if if_changed is not None:
        flags |= native.IF_CHANGED
    return Batch(native.OP_GET, (key,), into, flags, if_changed or 0, 0, 0, offset, length or 0)


def get_into(keys: Iterable[Key], into: object) -> Batch:
    if into is None:
        raise TypeError("values go into a buffer or a list of buffers, not None")
    return Batch(native.OP_GET, keys, into)


def put(
    keys: Iterable[Key],
    values: object,
    ttl: Seconds | None,
    if_absent: bool,
    if_present: bool = False,
    if_version: int | None = None,
    keep_ttl: bool = False,
) -> Batch:
    flags = (
        (native.IF_ABSENT if if_absent else 0)
        | (native.IF_PRESENT if if_present else 0)
        | (native.IF_VERSION if if_version is not None else 0)
        | (native.KEEP_TTL if keep_ttl else 0)
    )
    return Batch(native.OP_PUT, keys, values, flags, if_version or 0, _ttl_ms(ttl))


def put_pairs(items: Pairs, ttl: Seconds | None, if_absent: bool) -> Batch:
    pairs = list(items.items() if isinstance(items, Mapping) else items)
    return put([key for key, _ in pairs], [value for _, value in pairs], ttl, if_absent)


def change(kind: int, key: Key, if_version: int | None, ttl: Seconds | None = None) -> Batch:
    flags = native.IF_VERSION if if_version is not None else 0
    return Batch(kind, (key,), None, flags, if_version or 0, _ttl_ms(ttl))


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
