"""What the compiled part does with an object that is not a contiguous buffer."""

import sys

from . import _native as native
from ._loans import ArrayLoan, Loan
from ._tensors import TensorLoan


def lend(item: object, purpose: int) -> Loan:
    # Whoever has a tensor or an array has imported its module.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(item, torch.Tensor):
        return TensorLoan(torch, item, purpose)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(item, numpy.ndarray):
        if purpose == native.FOR_REGISTER:
            raise ValueError("the array is not contiguous; register the one that it is a view of")
        return ArrayLoan(numpy, item, purpose == native.FOR_GET)
    name = type(item).__name__
    if isinstance(item, memoryview):
        raise ValueError(f"the {name} is not contiguous; only an array or a tensor may have gaps")
    advice = "; encode() it" if isinstance(item, str) else ""
    raise TypeError(f"a value is a contiguous buffer or a CPU tensor, not {name}{advice}")
