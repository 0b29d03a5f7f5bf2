"""PyTorch tensors, which lack the buffer protocol."""

import sys
from typing import Any


def bytes_of(tensor: Any) -> Any:
    """A NumPy view of a tensor's bytes. PyTorch never again resizes storage that NumPy has seen."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        advice = "; encode() it" if isinstance(tensor, str) else ""
        raise TypeError(f"a value is a buffer or a CPU tensor, not {type(tensor).__name__}{advice}")
    if tensor.device.type != "cpu":
        raise ValueError(f"the tensor is on {tensor.device}; only one on the CPU will do")
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError("the tensor is not contiguous; its contiguous() makes one that is")
    # By way of uint8, since NumPy has no bfloat16 or float8.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
