"""Calls that take several batches, written once for both clients.

Such a call is a plan: a generator that does no I/O, and yields each step for its client to take.
A step is a batch to run, a function that blocks, or None, where an event loop may run other tasks.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, KeysView, Sequence, ValuesView
from typing import Any, TypeAlias, TypeVar

from . import _native as native
from ._cuda import Staging, Window
from ._memory import OnDeviceError, as_array, no_value
from ._native import Batch
from ._overlap import Footprint, are_apart
from ._types import Key
from .errors import Error, InvalidError, OutcomeUnknownError, _from_status

_T = TypeVar("_T")
Step: TypeAlias = Batch | Callable[[], object] | None
Plan: TypeAlias = Generator[Step, None, _T]
Make: TypeAlias = Callable[[Sequence[Key], Any], Batch]  # from keys and their values or buffers
Read: TypeAlias = Callable[[Batch], list[Any]]

SLICE_KEYS = 2048  # about a millisecond's work


class Deadline:
    """A call has one timeout, however many batches it takes."""

    def __init__(self) -> None:
        self._end: float | None = None

    def admits(self, batch: Batch, timeout_s: float) -> bool:
        """Gives the batch the time that is left, or else ends it."""
        now = time.monotonic()
        if self._end is None:
            self._end = now + timeout_s
            return True
        if now >= self._end:
            batch.time_out()
            return False
        batch.set_timeout(math.ceil((self._end - now) * 1000))
        return True


def listed(items: Iterable[_T]) -> Plan[Sequence[_T]]:
    """A container is copied at once, since another task could change it during a pause."""
    if isinstance(items, list | tuple | set | dict | KeysView | ValuesView):
        return tuple(items)
    if isinstance(items, str | bytes):
        raise TypeError("a batch takes a list of keys, not one key")
    iterator = iter(items)
    result: list[_T] = []
    while True:
        part = list(itertools.islice(iterator, SLICE_KEYS))
        result += part
        if len(part) < SLICE_KEYS:
            return result
        yield None


def cutter(data: Any, count: int) -> Callable[[int, int], Any]:
    """Checks that there is a value or a row for each key. Gives a way to take a run of them."""
    if isinstance(data, list | tuple):
        if len(data) != count:
            raise ValueError(f"there are {count} keys but {len(data)} buffers")
        items = tuple(data)
        return lambda start, stop: items[start:stop]
    array = as_array(data)
    try:
        shape = (memoryview(data).shape or ()) if array is None else array.shape
    except TypeError:
        raise no_value(data) from None
    step = 1
    if len(shape) > 1 and shape[0] != count:
        raise ValueError(f"there are {count} keys, but the array has {shape[0]} rows")
    if len(shape) <= 1:
        size = math.prod(shape)
        step = size // count if count else 0
        if step * count != size or (count and not size):
            raise ValueError(f"{size} elements do not make {count} equal rows, one for each key")

    def cut(start: int, stop: int) -> Any:
        if start == stop:
            return []
        if stop - start == count:
            return data
        return (memoryview(data) if array is None else array)[start * step : stop * step]

    return cut


class Outcome:
    """What became of each key of a call."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.keys = keys
        self.statuses = bytearray()  # none for keys that the call never came to
        self.results: list[Any] = []
        self._errors: dict[int, Exception] = {}  # the first of each status, oldest first

    def note(self, error: Exception) -> None:
        status = error.status if isinstance(error, Error) else InvalidError.status
        self._errors.setdefault(status, error.with_traceback(None))

    def add(self, batch: Batch, read: Read | None) -> None:
        self.statuses += batch.statuses()
        for check in (batch.check, batch.check_fit):
            try:
                check()
            except Exception as error:
                self.note(error)
        if read:
            with contextlib.suppress(Error):  # noted above
                self.results += read(batch)

    def leading(self) -> int:
        """How many keys succeeded before the first that did not."""
        return len(self.statuses) - len(self.statuses.lstrip(bytes([native.OK])))

    def check(self) -> None:
        """Raises the first failure, and forgets it, since its traceback refers to this outcome."""
        if self._errors:
            try:
                raise next(iter(self._errors.values()))
            finally:
                self._errors.clear()

    def check_leading(self) -> int:
        """leading(), which raises unless a miss ended the run. Later keys do not matter."""
        count = self.leading()
        if count == len(self.statuses):
            self.check()
        elif (status := self.statuses[count]) != native.NOT_FOUND:
            self.note(_from_status(status, f"{self.keys[count]!r} could not be read"))
            self._errors = {status: self._errors[status]}
            self.check()
        return count

    def check_stored(self) -> Plan[None]:
        """check() for puts, whose error lists the keys that were stored or may have been."""
        error = next(iter(self._errors.values()), None)
        if isinstance(error, Error):
            error.stored, error.unknown = [], []
            lists = {native.OK: error.stored, OutcomeUnknownError.status: error.unknown}
            for number, status in enumerate(self.statuses, 1):
                if status in lists:
                    lists[status].append(self.keys[number - 1])
                if number % SLICE_KEYS == 0:
                    yield None
        del error
        self.check()


def _overlapping() -> ValueError:
    return ValueError("two of the buffers overlap; give each its own memory")


def _check_places(places: list[Footprint | tuple[int, int]]) -> None:
    if not are_apart(places):
        raise _overlapping()


def _check_extents(extents: bytearray) -> None:
    if not native.extents_are_apart(extents):
        raise _overlapping()


class Transfer:
    """One kind of operation on many keys.

    Every batch is made before the first runs, so a bad argument is refused with nothing sent.
    `accept` says whether the hit at an index may go on to a device. `ttls_ms` has a TTL for each
    key. `ran` is shown each batch that has run, in the keys' order.
    """

    def __init__(
        self,
        keys: Sequence[Key],
        make: Make,
        read: Read | None = None,
        *,
        fills: bool = False,
        accept: Callable[[int], bool] | None = None,
        ttls_ms: Sequence[int] | None = None,
        ran: Callable[[Batch], None] | None = None,
    ) -> None:
        self._keys = keys
        self._make = make
        self._read = read
        self._fills = fills
        self._accept = accept
        self._ttls_ms = ttls_ms
        self._ran = ran
        self._batches: list[Batch] = []
        self._outcome = Outcome(keys)

    def run(self, data: Any, sliced: bool) -> Plan[Outcome]:
        """With `sliced`, no step takes long. A key's failure is left in the outcome."""
        if isinstance(data, list):
            data = tuple(data)
        try:
            try:
                yield from self._make_slices(data, sliced)
                on_device = False
            except OnDeviceError:
                on_device = True
            if on_device:
                self._discard()
                yield from self._run_staged(data)
            else:
                self._batches.reverse()
                while self._batches and (yield from self._run_next()):
                    pass
        finally:
            self._discard()
        return self._outcome

    def _add_batch(self, start: int, stop: int, data: Any) -> None:
        self._batches.append(self._make(self._keys[start:stop], data))
        if self._ttls_ms is not None:
            self._batches[-1].set_ttls(tuple(self._ttls_ms[start:stop]))

    def _discard(self) -> None:
        """A traceback keeps the batches, which must not keep the buffers."""
        while self._batches:
            self._batches.pop().discard()

    def _run_next(self) -> Plan[Batch | None]:
        """Takes the last of the list. None if the client can run no more, as when it is closed."""
        batch = self._batches[-1]
        try:
            yield batch
        except Error as error:
            self._outcome.note(error)
            return None
        self._outcome.add(self._batches.pop(), self._read)
        if self._ran:
            self._ran(batch)
        return batch

    def _make_slices(self, data: Any, sliced: bool) -> Plan[None]:
        keys = self._keys
        if not sliced or len(keys) <= SLICE_KEYS:
            self._add_batch(0, len(keys), data)
            return
        cut = None if data is None else cutter(data, len(keys))
        for start in range(0, len(keys), SLICE_KEYS):
            stop = min(start + SLICE_KEYS, len(keys))
            self._add_batch(start, stop, cut(start, stop) if cut else None)
            yield None
        if self._fills and isinstance(data, list | tuple):
            yield from self._check_slices_apart()

    def _check_slices_apart(self) -> Plan[None]:
        extents = bytearray()
        for batch in self._batches:
            if (more := batch.extents()) is None:
                yield functools.partial(_check_places, (yield from self._places()))
                return
            extents += more
            yield None
        yield functools.partial(_check_extents, extents)

    def _places(self) -> Plan[list[Footprint | tuple[int, int]]]:
        places = []
        for batch in self._batches:
            places += batch.places()
            yield None
        return places

    # CUDA tensors

    def _run_staged(self, data: Any) -> Plan[None]:
        keys = self._keys
        cutter(data, len(keys))
        staging = Staging(self._fills)
        if isinstance(data, list | tuple):
            yield from staging.cut_values(data)
        else:
            staging.cut_rows(data, len(keys))
        yield staging.allocate
        for window in staging.windows:
            self._add_batch(window.start, window.start + window.count, staging.buffers(window))
            yield None
        if self._fills:
            places = yield from self._places()
            places = [at for at in places if not (isinstance(at, tuple) and staging.owns(at[0]))]
            yield lambda: _check_places([*places, *staging.footprints])
        self._batches.reverse()
        try:
            yield from self._get_windows(staging) if self._fills else self._put_windows(staging)
        finally:
            staging.drain()

    def _put_windows(self, staging: Staging) -> Plan[None]:
        windows = staging.windows
        if windows:
            staging.copy_from_device(windows[0])
        for number, window in enumerate(windows, 1):
            if number < len(windows):
                staging.copy_from_device(windows[number])
            yield from staging.wait(window.slot)
            if not (yield from self._run_next()):
                return

    def _get_windows(self, staging: Staging) -> Plan[None]:
        for window in staging.windows:
            yield from staging.wait(window.slot)
            if not (batch := (yield from self._run_next())):
                break
            staging.copy_to_device(window, self._whole_hits(window, batch))
        yield from staging.wait(0)
        yield from staging.wait(1)

    def _whole_hits(self, window: Window, batch: Batch) -> list[bool]:
        hits, statuses = batch.done(), self._outcome.statuses
        for key in window.device_keys():
            index = window.start + key
            if statuses[index] == native.OK and not hits[key]:
                statuses[index] = InvalidError.status
                words = "must fill all its buffers, since one is on a CUDA device"
                self._outcome.note(ValueError(f"{self._keys[index]!r} {words}"))
            elif hits[key] and self._accept:
                hits[key] = self._accept(index)
        return hits
