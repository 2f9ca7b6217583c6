"""torch's collectives, as blocking calls on a group.

A group moves only CPU memory, so tensors on other devices are copied through the CPU. They are sent
as bytes, which also works for bfloat16, a type that NumPy lacks. Reductions go in rank order, so
all ranks get the same bits however DDP buckets the tensors. Each call's `purpose` names what must
be equal on all ranks, so that all of them detect a mismatch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.collective import Group
from plait.errors import InputError, MismatchError

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_GROUP_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}
# With up to this many ranks, each receives fewer bytes gathering bfloat16 than reducing float32.
_MAX_RANKS_TO_GATHER = 4


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} of {tensor.dtype}"


def on_host(tensor: Tensor) -> Tensor:
    """The tensor as a flat CPU tensor, without a copy if its layout allows."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # With one element or none a tensor counts as contiguous whatever its strides.
    return dense.as_strided((dense.numel(),), (1,))


def to_bytes(tensor: Tensor) -> NDArray[Any]:
    return on_host(tensor).view(torch.uint8).numpy()


def from_bytes(data: NDArray[Any], dtype: torch.dtype) -> Tensor:
    if not data.size:
        return torch.empty(0, dtype=dtype)
    # The data may start at any offset, and torch needs memory that is aligned and writable.
    is_usable = data.flags.writeable and data.ctypes.data % dtype.itemsize == 0
    return torch.from_numpy(data if is_usable else np.array(data)).view(dtype)


def fill(target: Tensor, elements: Tensor, sender: int) -> None:
    """Overwrite `target` without autograd noticing, as torch's own backends do."""
    if describe(elements) != describe(target):
        raise MismatchError(
            f"rank {sender} sent {describe(elements)}, for a tensor that holds {describe(target)}"
        )
    if elements.data_ptr() != target.data_ptr():
        target.data.copy_(elements.view(target.shape))


def check_reduction(op: str, tensor: Tensor) -> None:
    if op not in _FOLDS:
        raise InputError(f"the plait backend has no ReduceOp.{op}; use one of {', '.join(_FOLDS)}")
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if (op == "AVG" and tensor.dtype == torch.bool) or (op.startswith("B") and is_float):
        raise InputError(f"ReduceOp.{op} does not apply to {tensor.dtype}")
    if tensor.is_sparse and op != "SUM":
        raise InputError(f"ReduceOp.{op} does not apply to a sparse tensor")


def _gather_and_fold(group: Group, own: Tensor, op: str) -> Tensor:
    gathered = group.gather_data(f"all_reduce({op}) on {describe(own)}", to_bytes(own))
    wide = torch.float32 if own.dtype == torch.bfloat16 else own.dtype
    terms = (from_bytes(data, own.dtype).to(wide) for data in gathered)
    total = functools.reduce(_FOLDS[op], terms)
    return (total / group.size if op == "AVG" else total).to(own.dtype)


def _reduced(group: Group, own: Tensor, op: str) -> Tensor:
    """Reduce a flat CPU tensor, which may be overwritten. bfloat16 is rounded once."""
    if op == "AVG" and not (own.is_floating_point() or own.is_complex()):
        # As in NCCL. Lightning averages integers this way on every backend but Gloo.
        total = _reduced(group, own.long(), "SUM")
        return total.div(group.size, rounding_mode="trunc").to(own.dtype)
    is_bfloat = own.dtype == torch.bfloat16
    needs_torch = op not in _GROUP_OPS or own.dtype == torch.bool or own.is_complex()
    may_gather = group.size <= _MAX_RANKS_TO_GATHER and not group.is_secure
    if needs_torch or (is_bfloat and may_gather):
        return _gather_and_fold(group, own, op)
    wide = own.float() if is_bfloat else own
    array = wide.numpy()
    group.all_reduce(array, _GROUP_OPS[op], out=array)
    return wide.to(own.dtype)


def _sum_sparse(group: Group, tensor: Tensor) -> None:
    own = tensor.detach().cpu().coalesce()
    purpose = f"all_reduce on sparse {own.dtype} {tuple(own.shape)}"
    gathered = group.gather_data(purpose, (own.indices(), own.values()))
    terms = (
        torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
        for indices, values in gathered
    )
    tensor.copy_(functools.reduce(torch.add, terms).coalesce())


def all_reduce(group: Group, tensor: Tensor, op: str) -> None:
    if tensor.is_sparse:
        _sum_sparse(group, tensor)
    else:
        fill(tensor, _reduced(group, on_host(tensor), op), group.rank)


def reduce(group: Group, tensor: Tensor, op: str, root: int) -> None:
    total = _reduced(group, on_host(tensor).clone(), op)
    if group.rank == root:
        fill(tensor, total, root)


def reduce_scatter(group: Group, output: Tensor, pieces: Sequence[Tensor], op: str) -> None:
    total = _reduced(group, torch.cat([on_host(piece) for piece in pieces]), op)
    sizes = [piece.numel() for piece in pieces]
    fill(output, torch.split(total, sizes)[group.rank], group.rank)


def broadcast(group: Group, tensor: Tensor, root: int) -> None:
    own = to_bytes(tensor) if group.rank == root else None
    data = group.gather_data(f"broadcast(src={root}) on {describe(tensor)}", own)[root]
    if group.rank != root:
        fill(tensor, from_bytes(data, tensor.dtype), root)


def all_gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    gathered = group.gather_data(f"all_gather on {tensor.dtype}", to_bytes(tensor))
    for rank, (output, data) in enumerate(zip(outputs, gathered, strict=True)):
        fill(output, from_bytes(data, tensor.dtype), rank)


def scatter(group: Group, output: Tensor, pieces: Sequence[Tensor], root: int) -> None:
    own: Any = [on_host(piece) for piece in pieces] if group.rank == root else None
    fill(output, group.scatter(own, root), root)


def _exchange(group: Group, purpose: str, pieces: Sequence[Tensor | None]) -> list[Tensor]:
    """Each rank's piece for this one. No rank is sent a piece that is meant for another."""
    group.meet(purpose)
    own = [None if piece is None else on_host(piece) for piece in pieces]
    return [group.scatter(own, root) for root in range(group.size)]


def gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    pieces = [tensor if rank == root else None for rank in range(group.size)]
    received = _exchange(group, f"gather(dst={root})", pieces)
    for rank, output in enumerate(outputs):
        fill(output, received[rank], rank)


def all_to_all(group: Group, outputs: Sequence[Tensor], pieces: Sequence[Tensor]) -> None:
    received = _exchange(group, "all_to_all", pieces)
    for rank, output in enumerate(outputs):
        fill(output, received[rank], rank)
