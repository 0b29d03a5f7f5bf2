"""CUDA tensors, staged through pinned memory.

A call's keys are cut into windows, which take turns in two pinned slots. While the library moves
one window, the device copies the other. Copies go on the stream that was current when the call
began, so they follow the work that was queued there. A value goes to the device only once the
library has checked all of it.
"""

import itertools
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._loans import check_no_overlap
from ._memory import as_array, is_on_device, leaves
from ._overlap import Footprint
from ._tensors import check_dense, check_history

WINDOW_BYTES = 32 << 20
WINDOW_KEYS = 512
_ALIGNMENT = 64


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _room(tensor: Any) -> int:
    return -(-_size(tensor) // _ALIGNMENT) * _ALIGNMENT


@dataclass
class _Piece:
    tensor: Any
    key: int | None  # its place in the window; None if it has a row for each key
    offset: int  # in the slot


@dataclass
class Window:
    start: int
    slot: int
    count: int = 0
    size: int = 0
    pieces: list[_Piece] = field(default_factory=list)
    values: list[list[Any]] = field(default_factory=list)  # each key's buffers and pieces

    def add(self, tensor: Any, key: int | None) -> _Piece:
        self.pieces.append(_Piece(tensor, key, self.size))
        self.size += _room(tensor)
        return self.pieces[-1]

    def device_keys(self) -> Sequence[int]:
        """Those whose values are wholly or partly on a device."""
        if not self.values:
            return range(self.count)
        return sorted({piece.key or 0 for piece in self.pieces})


class Staging:
    """The windows of one call. Cut them, then allocate()."""

    def __init__(self, getting: bool) -> None:
        self.windows: list[Window] = []
        self.footprints: list[Footprint] = []  # of a get's tensors
        self._getting = getting
        self._torch: Any = sys.modules.get("torch")
        self._streams: dict[Any, Any] = {}
        self._slots: list[Any] = []
        self._events: list[list[Any]] = [[], []]

    def _take(self, item: Any) -> Any:
        tensor = as_array(item)
        check_dense(self._torch, tensor)
        if self._getting:
            check_history(self._torch, tensor)
            check_no_overlap("tensor", tensor.shape, tensor.stride(), 1)
            if tensor.numel():
                item_bytes = tensor.element_size()
                strides = [step * item_bytes for step in tensor.stride()]
                place = Footprint(tensor.data_ptr(), item_bytes, tensor.shape, strides)
                self.footprints.append(place)
        if tensor.device not in self._streams:
            self._streams[tensor.device] = self._torch.cuda.current_stream(tensor.device)
        return tensor.detach()

    def _open_window(self, start: int) -> Window:
        self.windows.append(Window(start, len(self.windows) % 2))
        return self.windows[-1]

    def cut_rows(self, array: Any, count: int) -> None:
        """Of one tensor, which is known to have `count` rows."""
        tensor = self._take(array)
        if count and tensor.dim() < 2:
            tensor = tensor.view(count, -1)
        step = min(WINDOW_KEYS, max(1, WINDOW_BYTES * count // max(1, _size(tensor))))
        for start in range(0, count, step):
            window = self._open_window(start)
            window.count = min(step, count - start)
            window.add(tensor[start : start + step], None)

    def cut_values(self, values: Sequence[object]) -> Generator[None, None, None]:
        """It pauses after each window."""
        window = self._open_window(0)
        for number, value in enumerate(values):
            parts = [(item, is_on_device(item)) for item in leaves(value)]
            parts = [(self._take(item) if staged else item, staged) for item, staged in parts]
            size = sum(_room(item) for item, staged in parts if staged)
            if window.count == WINDOW_KEYS or (window.size and window.size + size > WINDOW_BYTES):
                yield None
                window = self._open_window(number)
            window.values.append(
                [window.add(item, window.count) if staged else item for item, staged in parts]
            )
            window.count += 1

    def allocate(self) -> None:
        """PyTorch keeps freed pinned memory, so only the first call of a size pays for pinning."""
        torch = self._torch
        with torch.inference_mode(False):
            for slot in range(min(2, len(self.windows))):
                size = max(window.size for window in self.windows[slot::2])
                memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._slots.append(memory)

    def owns(self, address: int) -> bool:
        return any(0 <= address - slot.data_ptr() < slot.numel() for slot in self._slots)

    def buffers(self, window: Window) -> object:
        """What the library takes in place of the window's values."""
        memory = self._slots[window.slot].numpy()

        def rows(piece: _Piece, count: int) -> Any:
            size = _size(piece.tensor)
            return memory[piece.offset : piece.offset + size].reshape(count, size // count)

        if not window.values:
            return rows(window.pieces[0], window.count)
        return [
            [rows(part, 1) if isinstance(part, _Piece) else part for part in value]
            for value in window.values
        ]

    def _pinned(self, window: Window, piece: _Piece) -> Any:
        tensor = piece.tensor
        memory = self._slots[window.slot][piece.offset : piece.offset + _size(tensor)]
        return memory.view(tensor.dtype).view(tensor.shape)

    def _start_copies(self, window: Window, pairs: list[tuple[Any, Any]]) -> None:
        """Each pair is a tensor on a device, and its like in the window's slot."""
        torch = self._torch
        for device, stream in self._streams.items():
            with torch.cuda.stream(stream):
                try:
                    for tensor, pinned in (pair for pair in pairs if pair[0].device == device):
                        target, source = (tensor, pinned) if self._getting else (pinned, tensor)
                        with torch.inference_mode(tensor.is_inference()):
                            target.copy_(source, non_blocking=True)
                finally:
                    self._events[window.slot].append(stream.record_event())

    def copy_from_device(self, window: Window) -> None:
        pieces = (piece for piece in window.pieces if piece.tensor.numel())
        self._start_copies(window, [(one.tensor, self._pinned(window, one)) for one in pieces])

    def copy_to_device(self, window: Window, hits: list[bool]) -> None:
        """The tensors of the other keys keep their content."""
        pairs = []
        for piece in (piece for piece in window.pieces if piece.tensor.numel()):
            pinned = self._pinned(window, piece)
            if piece.key is None:
                start = 0
                for hit, run in itertools.groupby(hits):
                    stop = start + len(list(run))
                    if hit:
                        pairs.append((piece.tensor[start:stop], pinned[start:stop]))
                    start = stop
            elif hits[piece.key]:
                pairs.append((piece.tensor, pinned))
        self._start_copies(window, pairs)

    def wait(self, slot: int) -> Generator[Callable[[], object], None, None]:
        """Gives the calls that block until the device is done with a slot."""
        for event in self._events[slot]:
            if not event.query():
                yield event.synchronize
        self._events[slot].clear()

    def drain(self) -> None:
        """Once a call has ended, however it did, no copy may touch its tensors."""
        for event in itertools.chain(*self._events):
            event.synchronize()
