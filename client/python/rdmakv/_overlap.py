"""Whether the places that a get writes to share a byte, when some of them have gaps."""

import itertools
import math
import mmap
from collections.abc import Sequence

Axes = list[tuple[int, int]]  # a stride in bytes and a count, by rising stride


class Footprint:
    """The bytes of an array: a run of them at `start`, repeated along each axis."""

    __slots__ = ("axes", "end", "run", "start")

    def __init__(self, start: int, item: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        pairs = [(step, count) for step, count in zip(strides, shape, strict=True) if count > 1]
        self.start = start + sum(step * (count - 1) for step, count in pairs if step < 0)
        self.run = item
        self.axes: Axes = sorted((abs(step), count) for step, count in pairs)
        while self.axes and self.axes[0][0] == self.run:
            self.run *= self.axes.pop(0)[1]
        self.end = self.start + self.run + sum(step * (count - 1) for step, count in self.axes)


def _interleave(group: list[Footprint], end: int) -> bool:
    """Marks each one's bytes in a map of the range that they share, as coarse a map as will do."""
    base = group[0].start
    unit = 0
    for one in group:
        unit = math.gcd(unit, one.start - base, one.run, *(step for step, _ in one.axes))
    with mmap.mmap(-1, (end - base) // unit, mmap.MAP_PRIVATE) as taken:
        for one in group:
            axes = [(1, one.run // unit), *((step // unit, count) for step, count in one.axes)]
            *outer, (step, count) = sorted(axes, key=lambda axis: axis[1])
            for offsets in itertools.product(*(range(0, s * n, s) for s, n in outer)):
                first = (one.start - base) // unit + sum(offsets)
                line = slice(first, first + step * count, step)
                if 1 in taken[line]:
                    return False
                taken[line] = b"\1" * count
    return True


def are_apart(places: list[Footprint | tuple[int, int]]) -> bool:
    """A tuple is the address and size of a contiguous one."""
    footprints = [Footprint(*one, (), ()) if isinstance(one, tuple) else one for one in places]
    footprints.sort(key=lambda one: one.start)
    first = end = 0
    for number, one in enumerate(footprints, 1):
        end = max(end, one.end)
        if number == len(footprints) or footprints[number].start >= end:
            if number - first > 1 and not _interleave(footprints[first:number], end):
                return False
            first = number
    return True
