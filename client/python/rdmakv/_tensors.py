"""PyTorch tensors, which lack the buffer protocol.

A reference to a tensor does not keep its memory: resize_() and share_memory_() free that at any
time, through any view. NumPy's way out, to forbid resizing for good, does not stop the second, and
breaks programs that free storage by resizing it. So the library is given a tensor's own memory
only while a native.Hold owns it, or if it is shared memory of a fixed size.
"""

import ctypes
import logging
import sys
from typing import Any

from . import _native as native
from ._loans import Loan, Spans, Stage, check_no_overlap
from ._overlap import Footprint


def _check_kind(torch: Any, tensor: Any) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"the tensor is on {tensor.device}; only one on the CPU will do")
    check_dense(torch, tensor)


def check_dense(torch: Any, tensor: Any) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError("the tensor is sparse, nested or quantized; only a dense one will do")


def check_history(torch: Any, tensor: Any) -> None:
    """A parameter may be loaded. A result's gradient would still flow to its former inputs."""
    if tensor.requires_grad and torch.is_grad_enabled():
        base = tensor if tensor._base is None else tensor._base
        if base.grad_fn is not None:
            raise ValueError(
                "the tensor was computed from others that need gradients, which a value written "
                "over it would make wrong; read into a new tensor, or into its detach()"
            )


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()


def _is_fixed(storage: Any) -> bool:
    """The releases of PyTorch that lack resizable() never resize shared memory."""
    return storage.is_shared() and not (hasattr(storage, "resizable") and storage.resizable())


def _hold(torch: Any, storage: Any, address: int, size: int) -> native.Hold | None:
    # Held storage does not look shared, so PyTorch would send another process a copy of it.
    if not hasattr(storage, "_swap_data_ptr_") or storage.is_shared():
        return None
    alias = torch._C._construct_storage_from_data_pointer(address, storage.device, size)
    users = torch._C._storage_Use_Count(storage._cdata)

    def after() -> None:
        # A newer view may be NumPy's, which would have forbidden resizing but for the hold.
        if torch._C._storage_Use_Count(storage._cdata) > users:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()

    return native.Hold(storage, alias, after)


def fixed_bytes(tensor: Any) -> Any:
    """A NumPy view of a tensor, whose storage can then never be resized; or the buffer given."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return tensor
    _check_kind(torch, tensor)
    if not tensor.is_contiguous():
        raise ValueError("the tensor is not contiguous")
    # By way of uint8, since NumPy has no bfloat16 or float8.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class TensorLoan(Loan):
    __slots__ = ("_hold", "_plain", "_reach", "_stage", "_storage", "_tensor", "_torch")

    def __init__(self, torch: Any, tensor: Any, purpose: int) -> None:
        _check_kind(torch, tensor)
        shape, item_bytes = tensor.shape, tensor.element_size()
        size = tensor.numel() * item_bytes
        super().__init__(shape, item_bytes, size, tensor.dtype is torch.uint8)
        self._torch = torch
        # It keeps its shape and storage whatever happens to `tensor`, and shares its version.
        self._tensor = view = tensor.detach()
        self._storage = _storage_of(view)
        self._plain = view.is_contiguous() and not view.is_conj() and not view.is_neg()
        self._reach = size
        self._stage: Any = None
        self._hold = None
        if size and not self._plain:
            last = sum(step * (count - 1) for step, count in zip(view.stride(), shape, strict=True))
            self._reach = (last + 1) * item_bytes
        start, room, place = self._locate()
        if self._plain:
            self.place = place
        if purpose == native.FOR_GET:
            check_history(torch, tensor)
            if not self._plain:
                check_no_overlap("tensor", shape, view.stride(), 1)
            self._mark_changed()
        elif purpose == native.FOR_REGISTER:
            self._prepare_to_register()
        if self._plain and size:
            self._hold = _hold(torch, self._storage, start, room)
        if self._plain and (self._hold or not size or _is_fixed(self._storage)):
            self.address = place
        elif purpose == native.FOR_REGISTER:
            self.size = 0
            logging.getLogger("rdmakv").warning(
                "rdmakv: the tensor was not registered, since PyTorch %s cannot keep its memory "
                "in place; upgrade to 2.12 or later, or call share_memory_() first",
                torch.__version__,
            )
        elif self._plain:  # PyTorch's own copy uses OpenMP, which may hang in a forked child.
            self._stage = Stage(size)
            self.address = self._stage.address
            if purpose != native.FOR_GET:
                ctypes.memmove(self.address, place, size)
        else:
            self._stage = self._empty() if purpose == native.FOR_GET else self._gather()
            self.address = self._stage.data_ptr()

    def footprint(self) -> Footprint:
        strides = [step * self.item_bytes for step in self._tensor.stride()]
        return Footprint(self._locate()[2], self.item_bytes, self._tensor.shape, strides)

    def end(self, written: Spans) -> None:
        try:
            self._mark_changed()  # again, for a graph that was built during the call
            if written:
                self._deliver(written)
        finally:
            # A traceback may keep this loan.
            self._hold = None
            self._tensor = None

    def _prepare_to_register(self) -> None:
        if not self._plain:
            raise ValueError("the tensor is not contiguous; register the one that it is a view of")
        if self._storage.is_shared() and not _is_fixed(self._storage):
            fixed_bytes(self._tensor)

    def _locate(self) -> tuple[int, int, int]:
        """The storage's address and size as they are now, and the tensor's address in it."""
        start, room = self._storage.data_ptr(), self._storage.nbytes()
        offset = self._tensor.storage_offset() * self.item_bytes
        if self.size and (not start or offset + self._reach > room):
            raise ValueError(
                f"the tensor needs {offset + self._reach} bytes of storage, but has "
                f"{room if start else 0}; its storage was freed or resized"
            )
        return start, room, start + offset

    def _mark_changed(self) -> None:
        """As any write in place does, so that backward() refuses what it saved of the old value."""
        if self._tensor.is_inference():
            return
        if increment := getattr(self._torch.autograd.graph, "increment_version", None):
            increment(self._tensor)
        else:
            self._tensor.as_strided((0,), (1,), 0).zero_()

    def _empty(self) -> Any:
        return self._torch.empty(self._tensor.shape, dtype=self._tensor.dtype, device="cpu")

    def _gather(self) -> Any:
        return self._empty().copy_(self._tensor)

    def _deliver(self, written: Spans) -> None:
        place = self._locate()[2]
        if self._plain:
            if place != self.address:  # It was staged, or its storage has moved.
                self._copy_to(place, written)
            return
        source = self._stage
        if not self._is_whole(written):
            source = self._gather()
            self._copy_to(source.data_ptr(), written)
        with self._torch.inference_mode(self._tensor.is_inference()):
            self._tensor.copy_(source)
