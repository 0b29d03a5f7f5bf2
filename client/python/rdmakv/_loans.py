"""Contiguous bytes for the library, on behalf of a tensor or of an array with gaps."""

import collections
import ctypes
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

from ._overlap import Footprint

Spans = Sequence[tuple[int, int]]  # the start and size of each run of bytes that was written

_MAPPED_BYTES_MIN = 1 << 20
_SPARE_BYTES_MAX = 64 << 20
# Threads take it by pop(). A __del__ that put it back would swallow a Ctrl-C from during the call.
_latest: "collections.deque[tuple[mmap.mmap, weakref.ref[Stage]]]" = collections.deque(maxlen=1)


class Stage:
    """Room for a copy. Fresh pages cost several times what the copy does, so the latest long stage
    is kept for the next."""

    __slots__ = ("__weakref__", "_memory", "address")

    def __init__(self, size: int) -> None:
        self._memory: mmap.mmap | bytearray
        if size < _MAPPED_BYTES_MIN:
            self._memory = bytearray(size)
        else:
            self._memory = self._map(size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def _map(self, size: int) -> mmap.mmap:
        try:
            memory, user = _latest.pop()
            fits = user() is None and len(memory) >= size
        except IndexError:
            fits = False
        if not fits:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if size <= _SPARE_BYTES_MAX:
            _latest.append((memory, weakref.ref(self)))
        return memory


class Loan:
    """`size` bytes at `address`, which stay there until end().

    They are the object's own if that is safe. Otherwise they are a staging copy: a put's is taken
    at once, and a get's goes into the object at end().
    """

    __slots__ = ("address", "is_bytes", "item_bytes", "place", "rows", "size")

    def __init__(self, shape: Sequence[int], item_bytes: int, size: int, is_uint8: bool) -> None:
        self.address = 0
        self.place = 0  # where the object's own bytes are, if they are contiguous
        self.size = size
        self.item_bytes = item_bytes
        self.rows = shape[0] if len(shape) > 1 else -1
        self.is_bytes = is_uint8 and len(shape) == 1

    def layout(self) -> tuple[int, int, int, int, int, bool]:
        """For struct rkv_py_memory."""
        return self.address, self.place, self.size, self.item_bytes, self.rows, self.is_bytes

    def footprint(self) -> Footprint:
        """Of the object's own bytes. It is asked only for one with no `place`."""
        raise NotImplementedError

    def end(self, written: Spans) -> None:
        """Called once, and only for a get. The object's other bytes keep their content."""
        raise NotImplementedError

    def _is_whole(self, written: Spans) -> bool:
        return sum(size for _, size in written) == self.size

    def _copy_to(self, address: int, written: Spans) -> None:
        for start, size in written:
            ctypes.memmove(address + start, self.address + start, size)


def check_no_overlap(name: str, shape: Sequence[int], strides: Sequence[int], item: int) -> None:
    """Each step must clear all that the shorter steps reach. `item` is in the strides' unit."""
    reach = item
    for stride, count in sorted(zip((abs(step) for step in strides), shape, strict=True)):
        if count > 1 and stride < reach and 0 not in shape:
            raise ValueError(
                f"the {name}'s elements overlap, as after an expand or a broadcast, "
                "so no value can go into it"
            )
        reach += stride * (count - 1)


class ArrayLoan(Loan):
    """Of a NumPy array that is not C-contiguous."""

    __slots__ = ("_array", "_stage")

    def __init__(self, numpy: Any, array: Any, writable: bool) -> None:
        super().__init__(array.shape, array.itemsize, array.nbytes, array.dtype == numpy.uint8)
        # As opaque items, so that each byte is copied, even a record's padding.
        self._array = numpy.asarray(array).view(f"V{array.itemsize}")
        if writable:
            check_no_overlap("array", array.shape, array.strides, array.itemsize)
            self._stage = numpy.empty(array.shape, self._array.dtype)
        else:
            self._stage = self._array.copy(order="C")
        self.address = self._stage.ctypes.data

    def footprint(self) -> Footprint:
        array = self._array
        return Footprint(array.ctypes.data, array.itemsize, array.shape, array.strides)

    def end(self, written: Spans) -> None:
        if self._is_whole(written):
            self._array[...] = self._stage
        elif written:
            merged = self._array.copy(order="C")
            self._copy_to(merged.ctypes.data, written)
            self._array[...] = merged
