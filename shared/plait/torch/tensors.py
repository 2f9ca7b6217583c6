"""Tensors as plain host memory, which is all that a group moves.

Bytes carry every dtype, bfloat16 too, which NumPy lacks. A tensor on another device is staged
through the host.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.errors import MismatchError


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} of {tensor.dtype}"


def on_host(tensor: Tensor) -> Tensor:
    """The elements in a row. It is the tensor's own memory where that is laid out so."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # With one element or none a tensor counts as contiguous whatever its strides.
    return dense.as_strided((dense.numel(),), (1,))


def to_bytes(tensor: Tensor) -> NDArray[Any]:
    return on_host(tensor).view(torch.uint8).numpy()


def from_bytes(data: NDArray[Any], dtype: torch.dtype) -> Tensor:
    if not data.size:
        return torch.empty(0, dtype=dtype)
    # The data may lie anywhere in a frame, and torch needs memory that is aligned and writable.
    is_usable = data.flags.writeable and data.ctypes.data % dtype.itemsize == 0
    return torch.from_numpy(data if is_usable else np.array(data)).view(dtype)


def fill(target: Tensor, elements: Tensor, sender: int) -> None:
    """Overwrite `target` unseen by autograd, as torch's own backends do."""
    if describe(elements) != describe(target):
        raise MismatchError(
            f"rank {sender} sent {describe(elements)}, for a tensor that holds {describe(target)}"
        )
    if elements.data_ptr() != target.data_ptr():
        target.data.copy_(elements.view(target.shape))
