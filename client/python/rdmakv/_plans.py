"""The clients' calls on many keys, as plans. `sliced` is for a client that must not stall."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _batches as batches
from . import _native as native
from ._native import Batch
from ._numbers import milliseconds
from ._transfer import SLICE_KEYS, Make, Outcome, Plan, Read, Transfer, cutter, listed
from ._types import Key, Pairs, Seconds
from .errors import Error, UnavailableError


def _each(kind: int, keys: Sequence[Key], read: Read | None, sliced: bool) -> Plan[Outcome]:
    return Transfer(keys, lambda part, _: Batch(kind, part), read).run(None, sliced)


def each(kind: int, keys: Iterable[Key], read: Read, sliced: bool) -> Plan[list[Any]]:
    """An operation that takes only a key."""
    outcome = yield from _each(kind, (yield from listed(keys)), read, sliced)
    outcome.check()
    return outcome.results


def pin(keys: Iterable[Key], duration: Seconds, sliced: bool) -> Plan[list[bool]]:
    ms = milliseconds(duration, "duration")

    def make(part: Iterable[Key], _: object) -> Batch:
        return Batch(native.OP_PIN, part, None, 0, 0, ms)

    outcome = yield from Transfer((yield from listed(keys)), make, Batch.done).run(None, sliced)
    outcome.check()
    return outcome.results


def get_into(
    keys: Iterable[Key], into: object, sliced: bool, make: Make = batches.get_into
) -> Plan[list[int | None]]:
    batches.check_buffers(into)
    transfer = Transfer((yield from listed(keys)), make, Batch.found_sizes, fills=True)
    outcome = yield from transfer.run(into, sliced)
    outcome.check()
    return outcome.results


def store(keys: Iterable[Key], values: object, make: Make, sliced: bool) -> Plan[list[int | None]]:
    transfer = Transfer((yield from listed(keys)), make, Batch.versions)
    try:
        outcome = yield from transfer.run(values, sliced)
    except Error as refusal:  # of an argument, with nothing sent
        refusal.stored, refusal.unknown = [], []
        raise
    yield from outcome.check_stored()
    return outcome.results


def put(
    keys: Iterable[Key], values: object, ttl: Seconds | None, if_absent: bool, sliced: bool
) -> Plan[list[int | None]]:
    return store(keys, values, lambda part, data: batches.put(part, data, ttl, if_absent), sliced)


def get_staged(key: Key, into: object, offset: int, length: int | None) -> Plan[list[int | None]]:
    return get_into((key,), (into,), False, lambda _, data: batches.get(key, data, offset, length))


def put_staged(key: Key, value: object, *terms: Any) -> Plan[list[int | None]]:
    """`terms` are the last arguments of batches.put()."""
    return store((key,), (value,), lambda keys, data: batches.put(keys, data, *terms), False)


def put_pairs(
    items: Pairs, ttl: Seconds | None, if_absent: bool, sliced: bool
) -> Plan[list[int | None]]:
    if isinstance(items, Mapping):
        return (yield from put(tuple(items), tuple(items.values()), ttl, if_absent, sliced))
    keys: list[Key] = []
    values: list[object] = []
    for key, value in tuple(items) if isinstance(items, list) else items:
        keys.append(key)
        values.append(value)
        if len(keys) % SLICE_KEYS == 0:
            yield None
    return (yield from put(keys, values, ttl, if_absent, sliced))


def count_leading(keys: Iterable[Key], sliced: bool) -> Plan[int]:
    """A shard that is down does not matter if its keys all come after a miss."""
    outcome = yield from _each(native.OP_EXISTS, (yield from listed(keys)), None, sliced)
    count = outcome.leading()
    try:
        outcome.check()
    except UnavailableError:
        if outcome.statuses[count : count + 1] != bytes([native.NOT_FOUND]):
            raise
    return count


# The count only spares the transfer of values that follow a hole. The gets decide the answer.


def get_leading(keys: Iterable[Key], sliced: bool) -> Plan[list[bytes]]:
    chain = yield from listed(keys)
    count = yield from count_leading(chain, sliced)
    outcome = yield from _each(native.OP_GET, chain[:count], Batch.found, sliced)
    del outcome.results[outcome.check_leading() :]
    return outcome.results


def get_leading_into(keys: Iterable[Key], into: object, sliced: bool) -> Plan[int]:
    chain = yield from listed(keys)
    cut = cutter(into, len(chain))
    count = yield from count_leading(chain, sliced)
    transfer = Transfer(chain[:count], batches.get_into, fills=True)
    return (yield from transfer.run(cut(0, count), sliced)).check_leading()
