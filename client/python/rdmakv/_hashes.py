"""From hashes to batches, and from their results back, for both kinds of client."""

from collections.abc import Iterable

from . import _batches as batches
from . import _native as native
from ._native import Batch
from ._types import Fields, Key, Seconds


def names_of(fields: Iterable[Key]) -> tuple[Key, ...]:
    if isinstance(fields, str | bytes):
        raise TypeError("this takes a list of fields' names, not one name")
    return tuple(fields)


def get(keys: Iterable[Key]) -> Batch:
    return Batch(native.OP_GET, keys, None, native.HASH)


def put(
    key: Key, fields: Fields, ttl: Seconds | None, if_absent: bool, if_version: int | None
) -> Batch:
    packed = native.pack_hash(tuple(fields.keys()), tuple(fields.values()))
    return batches.put((key,), (packed,), ttl, if_absent, if_version=if_version, is_hash=True)


def to_dicts(batch: Batch) -> list[dict[bytes, bytes] | None]:
    return [None if packed is None else native.unpack_hash(packed) for packed in batch.values()]


def to_values(batch: Batch, names: tuple[Key, ...]) -> list[tuple[bytes | None, ...] | None]:
    return [
        None if packed is None else native.find_fields(packed, names) for packed in batch.values()
    ]
