"""The TTLs of a call on many keys: one for each key, and their renewal when they are read."""

from collections.abc import Sequence
from typing import Any, cast

from . import _native as native
from ._native import Batch
from ._numbers import milliseconds
from ._transfer import Plan, listed
from ._types import Seconds, Ttls
from .errors import DeniedError, Error

TTL_MS_MAX = 2**53
# An event loop's client reads a chain of up to this many keys in one batch, to renew it as a whole.
CHAIN_KEYS_MAX = 32768


def _is_many(ttl: object) -> bool:
    """An array of one element stands for its value, as it does wherever a time is taken."""
    if isinstance(ttl, Sequence):
        return not isinstance(ttl, str | bytes | bytearray)
    shape: Sequence[int] = getattr(ttl, "shape", ())
    return len(shape) == 1 and shape[0] != 1


def split(ttl: Ttls, count: int) -> Plan[tuple[Seconds | None, Sequence[int] | None]]:
    """The one TTL of all keys, or else each key's in milliseconds."""
    if not _is_many(ttl):
        return cast("Seconds | None", ttl), None
    spans: Sequence[Any] = yield from listed(cast(Any, ttl))
    if len(spans) != count:
        raise ValueError(f"there are {count} keys but {len(spans)} TTLs")
    each = (0 if span is None else milliseconds(span, "ttl", TTL_MS_MAX) for span in spans)
    return None, (yield from listed(each))


class Renewal:
    """Gathers what one call's reads find due. With no TTL it does nothing.

    Of a chain, only the keys before the first miss are renewed.
    """

    def __init__(self, ttl: Seconds | None, chain: bool) -> None:
        self._ttl_ms = 0 if ttl is None else milliseconds(ttl, "renew", TTL_MS_MAX)
        self._chain = chain
        self._broken = False
        self._batches: list[Batch] = []

    def needs_whole(self, count: int) -> bool:
        return bool(self._ttl_ms) and self._chain and count <= CHAIN_KEYS_MAX

    def note(self, reads: Batch) -> None:
        if not self._ttl_ms or self._broken:
            return
        if due := reads.renewals(self._ttl_ms, self._chain, self._chain):
            self._batches.append(due)
        self._broken = self._chain and bool(reads.statuses().strip(bytes([native.OK])))

    def send(self) -> Plan[None]:
        """The reads stand if this fails, and the next ones try again. A denial would never pass."""
        while self._batches:
            batch = self._batches.pop()
            try:
                yield batch
                batch.check()
            except DeniedError:
                raise
            except Error:
                return
