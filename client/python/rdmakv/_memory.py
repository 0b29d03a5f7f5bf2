"""The kinds of object that hold a value, and loans of those that are not contiguous buffers."""

import sys
from collections.abc import Iterator
from typing import Any

from . import _native as native
from ._dlpack import CUDA, DLPackLoan, HostArray
from ._loans import ArrayLoan, Loan
from ._tensors import TensorLoan


class OnDeviceError(ValueError):
    """A CUDA tensor, which the library cannot reach. The clients then stage it."""


def _is(item: object, module: str, kind: str) -> bool:
    """Whoever has a tensor or an array has imported its module."""
    return isinstance(item, getattr(sys.modules.get(module), kind, ()))


def is_tensor(item: object) -> bool:
    return _is(item, "torch", "Tensor")


def is_on_device(item: Any) -> bool:
    if is_tensor(item):
        return bool(item.is_cuda)
    return hasattr(item, "__dlpack_device__") and item.__dlpack_device__()[0] == CUDA


def as_array(item: Any) -> Any:
    """A PyTorch tensor, a NumPy array or a HostArray that shares its memory; or else None."""
    if is_tensor(item) or _is(item, "numpy", "ndarray") or isinstance(item, HostArray):
        return item
    if not hasattr(item, "__dlpack__"):
        return None
    if not is_on_device(item):
        return HostArray(item)
    if (torch := sys.modules.get("torch")) is None:
        raise ValueError("an array on a CUDA device is copied by PyTorch; import torch first")
    return torch.from_dlpack(item)


def check_depth(depth: int) -> None:
    if depth == native.NESTING_MAX:
        raise ValueError(f"a value's lists and tuples are nested over {depth} deep")


def leaves(value: object, depth: int = 0) -> Iterator[Any]:
    """What its lists and tuples hold, in order."""
    if isinstance(value, list | tuple):
        check_depth(depth)
        for item in value:
            yield from leaves(item, depth + 1)
    else:
        yield value


def no_value(item: object) -> TypeError:
    advice = "; encode() it" if isinstance(item, str) else ""
    return TypeError(
        f"a value is a contiguous buffer, an array or a tensor, not {type(item).__name__}{advice}"
    )


def lend(item: object, purpose: int) -> Loan:
    """For the compiled part."""
    if is_on_device(item):
        raise OnDeviceError("the tensor is on a CUDA device; only one on the CPU will do here")
    if is_tensor(item):
        return TensorLoan(sys.modules["torch"], item, purpose)
    if _is(item, "numpy", "ndarray"):
        if purpose == native.FOR_REGISTER:
            raise ValueError("the array is not contiguous; register the one that it is a view of")
        return ArrayLoan(sys.modules["numpy"], item, purpose == native.FOR_GET)
    if isinstance(item, memoryview):
        raise ValueError(
            "the memoryview is not contiguous; only an array or a tensor may have gaps"
        )
    if (array := as_array(item)) is None:
        raise no_value(item)
    return DLPackLoan(array, purpose)
