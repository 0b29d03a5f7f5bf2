"""The clients' calls on many keys, as plans. `sliced` is for a client that must not stall."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _batches as batches
from . import _native as native
from ._native import Batch
from ._numbers import milliseconds
from ._transfer import SLICE_KEYS, Make, Outcome, Plan, Read, Transfer, cutter, listed
from ._ttls import Renewal, split
from ._types import Key, Pairs, Seconds, Ttls
from .errors import Error, UnavailableError


def _each(
    kind: int, keys: Sequence[Key], read: Read | None, sliced: bool, renewal: Renewal | None = None
) -> Plan[Outcome]:
    ran = renewal.note if renewal else None
    return Transfer(keys, lambda part, _: Batch(kind, part), read, ran=ran).run(None, sliced)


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


def get(keys: Iterable[Key], renew: Seconds | None, sliced: bool) -> Plan[list[bytes | None]]:
    renewal = Renewal(renew, chain=False)
    names = yield from listed(keys)
    outcome = yield from _each(native.OP_GET, names, Batch.found, sliced, renewal)
    outcome.check()
    yield from renewal.send()
    return outcome.results


def get_into(
    keys: Iterable[Key],
    into: object,
    sliced: bool,
    make: Make = batches.get_into,
    renew: Seconds | None = None,
) -> Plan[list[int | None]]:
    batches.check_buffers(into)
    renewal = Renewal(renew, chain=False)
    names = yield from listed(keys)
    transfer = Transfer(names, make, Batch.found_sizes, fills=True, ran=renewal.note)
    outcome = yield from transfer.run(into, sliced)
    outcome.check()
    yield from renewal.send()
    return outcome.results


def expire(keys: Iterable[Key], ttl: Ttls, sliced: bool) -> Plan[list[bool]]:
    names = yield from listed(keys)
    one, ttls_ms = yield from split(ttl, len(names))
    transfer = Transfer(
        names, lambda part, _: batches.expire(part, one), Batch.done, ttls_ms=ttls_ms
    )
    outcome = yield from transfer.run(None, sliced)
    outcome.check()
    return outcome.results


def _store(
    keys: Iterable[Key], values: object, ttl: Ttls, terms: Sequence[Any], sliced: bool
) -> Plan[list[int | None]]:
    """`terms` are the arguments of batches.put() that follow the TTL."""
    names = yield from listed(keys)
    try:
        one, ttls_ms = yield from split(ttl, len(names))

        def make(part: Sequence[Key], data: object) -> Batch:
            return batches.put(part, data, one, *terms)

        transfer = Transfer(names, make, Batch.versions, ttls_ms=ttls_ms)
        outcome = yield from transfer.run(values, sliced)
    except Error as refusal:  # of an argument, with nothing sent
        refusal.stored, refusal.unknown = [], []
        raise
    yield from outcome.check_stored()
    return outcome.results


def put(
    keys: Iterable[Key], values: object, ttl: Ttls, if_absent: bool, sliced: bool
) -> Plan[list[int | None]]:
    return _store(keys, values, ttl, (if_absent,), sliced)


def get_staged(key: Key, into: object, offset: int, length: int | None) -> Plan[list[int | None]]:
    return get_into((key,), (into,), False, lambda _, data: batches.get(key, data, offset, length))


def put_staged(key: Key, value: object, *terms: Any) -> Plan[list[int | None]]:
    """`terms` are the last arguments of batches.put()."""
    return _store((key,), (value,), terms[0], terms[1:], False)


def put_pairs(items: Pairs, ttl: Ttls, if_absent: bool, sliced: bool) -> Plan[list[int | None]]:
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


def find_leading(chain: Sequence[Key], renewal: Renewal, sliced: bool) -> Plan[int]:
    """A shard that is down does not matter if its keys all come after a miss."""
    sliced = sliced and not renewal.needs_whole(len(chain))
    outcome = yield from _each(native.OP_EXISTS, chain, None, sliced, renewal)
    count = outcome.leading()
    try:
        outcome.check()
    except UnavailableError:
        if outcome.statuses[count : count + 1] != bytes([native.NOT_FOUND]):
            raise
    return count


def count_leading(keys: Iterable[Key], renew: Seconds | None, sliced: bool) -> Plan[int]:
    renewal = Renewal(renew, chain=True)
    count = yield from find_leading((yield from listed(keys)), renewal, sliced)
    yield from renewal.send()
    return count


# The count only spares the transfer of values that follow a hole. The gets decide the answer. The
# renewals come last, so that they cannot use up the gets' time.


def get_leading(keys: Iterable[Key], renew: Seconds | None, sliced: bool) -> Plan[list[bytes]]:
    renewal = Renewal(renew, chain=True)
    chain = yield from listed(keys)
    count = yield from find_leading(chain, renewal, sliced)
    outcome = yield from _each(native.OP_GET, chain[:count], Batch.found, sliced)
    del outcome.results[outcome.check_leading() :]
    yield from renewal.send()
    return outcome.results


def get_leading_into(
    keys: Iterable[Key], into: object, renew: Seconds | None, sliced: bool
) -> Plan[int]:
    renewal = Renewal(renew, chain=True)
    chain = yield from listed(keys)
    cut = cutter(into, len(chain))
    count = yield from find_leading(chain, renewal, sliced)
    transfer = Transfer(chain[:count], batches.get_into, fills=True)
    count = (yield from transfer.run(cut(0, count), sliced)).check_leading()
    yield from renewal.send()
    return count
