"""The arrays of any library that offers DLPack."""

import copy
import math
from typing import Any

from . import _native as native
from ._loans import Loan, Spans, Stage, check_no_overlap
from ._overlap import Footprint

CUDA = 2
_ON_THE_HOST = (1, 3, 11)  # plain memory, and that pinned by CUDA or ROCm
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def _check_device(kind: int) -> None:
    if kind not in _ON_THE_HOST:
        raise ValueError(f"the array is on a device of DLPack's type {kind}, not in host memory")


class HostArray:
    """A view of the memory that `source` lends, for as long as this or a slice of it lives."""

    def __init__(self, source: Any) -> None:
        _check_device(source.__dlpack_device__()[0])
        try:
            self._capsule = source.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            self._capsule = source.__dlpack__()
        layout = native.read_dlpack(self._capsule)
        self.address, device, (code, bits, lanes), self.shape, strides, self.writable = layout
        _check_device(device)
        if lanes != 1 or bits == 0 or bits % 8 or (code not in _FAMILIES and code not in _NAMES):
            raise TypeError(
                f"the array's elements (DLPack code {code}, {lanes} x {bits} bits) are not numbers "
                "of whole bytes; view it as uint8"
            )
        self.dtype = _NAMES.get(code) or f"{_FAMILIES[code]}{bits}"
        self.item_bytes = bits // 8
        if strides is None:
            strides = self._packed_strides()
        self.strides = tuple(step * self.item_bytes for step in strides)

    def _packed_strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, self._packed_strides(), strict=True)
        return 0 in self.shape or all(
            count == 1 or stride == packed * self.item_bytes for count, stride, packed in axes
        )

    def __getitem__(self, index: "slice | tuple[int, Any]") -> "HostArray":
        """Only [start:stop] and [row, ...], within bounds."""
        view = copy.copy(self)
        if isinstance(index, slice):
            view.address += index.start * self.strides[0]
            view.shape = (index.stop - index.start, *self.shape[1:])
        else:
            view.address += index[0] * self.strides[0]
            view.shape, view.strides = self.shape[1:], self.strides[1:]
        return view


class DLPackLoan(Loan):
    __slots__ = ("_array", "_stage")

    def __init__(self, array: HostArray, purpose: int) -> None:
        size = math.prod(array.shape) * array.item_bytes
        super().__init__(array.shape, array.item_bytes, size, array.dtype == "uint8")
        if purpose != native.FOR_PUT and not array.writable:
            raise TypeError("the array is read-only, so no value can go into it")
        self._array = array
        if array.is_contiguous():
            self.address = self.place = array.address if size else 0
            return
        if purpose == native.FOR_REGISTER:
            raise ValueError("the array is not contiguous; register the one that it is a view of")
        if purpose == native.FOR_GET:
            check_no_overlap("array", array.shape, array.strides, array.item_bytes)
        self._stage = Stage(size)
        self.address = self._stage.address
        if purpose == native.FOR_PUT:
            self._copy(self.address, packing=True)

    def footprint(self) -> Footprint:
        array = self._array
        return Footprint(array.address, array.item_bytes, array.shape, array.strides)

    def end(self, written: Spans) -> None:
        if self.place or not written:
            return
        source = self._stage
        if not self._is_whole(written):
            source = Stage(self.size)
            self._copy(source.address, packing=True)
            self._copy_to(source.address, written)
        self._copy(source.address, packing=False)

    def _copy(self, packed: int, packing: bool) -> None:
        array = self._array
        native.copy_strided(
            array.address, array.item_bytes, array.shape, array.strides, packed, packing
        )
