"""Sliced broadcast: each rank is sent only the slice of an operand that meets its pieces."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse

from plait.arrays import Block, as_block, is_sparse, join
from plait.errors import InputError
from plait.federation.pooling.gate import Gate
from plait.spec.maps import FederationMap

_THREADS_FROM_BYTES = 1 << 20  # below this, starting threads takes longer than the copies


def cut(operand: Block, intervals: Sequence[tuple[int, int]], axis: int) -> Block:
    """These intervals of an operand's rows or columns, one after another."""
    spans = [slice(*interval) for interval in intervals] or [slice(0, 0)]
    return join([operand[:, span] if axis else operand[span] for span in spans], axis)


def encode_slices(
    operand: Block, layout: FederationMap, split: int, transposed: bool, threads: int | None = None
) -> list[Any]:
    """By rank, its slice as contiguous arrays that can be sent as they are.

    `layout` is split along the axis `split`. The operand is cut along the same axis, or the
    other if `transposed`. NumPy and SciPy release the GIL while they copy.
    """
    if operand.ndim == 0:
        raise InputError("a sliced broadcast needs a vector or a matrix")
    axis = 0 if operand.ndim == 1 else split ^ transposed
    if operand.shape[axis] != layout.shape[split]:
        needed = f"{layout.shape[split]} {('rows', 'columns')[axis]}"
        raise InputError(
            f"an operand of shape {operand.shape} cannot be sliced for a matrix of shape "
            f"{layout.shape}: it needs {needed if operand.ndim == 2 else layout.shape[split]}"
        )
    ranks = range(1 + max(piece.rank for piece in layout.pieces))

    def encode(rank: int) -> Any:
        return pack(cut(operand, layout.intervals(rank, split), axis))

    size = operand.data.nbytes if is_sparse(operand) else operand.nbytes
    threads = threads or (min(len(ranks), os.cpu_count() or 1) if size > _THREADS_FROM_BYTES else 1)
    if threads == 1:
        return [encode(rank) for rank in ranks]
    with ThreadPoolExecutor(threads, "plait-slice") as pool:
        return list(pool.map(encode, ranks))


def broadcast_sliced(
    gate: Gate, operand: Any, layout: FederationMap, split: int, transposed: bool, root: int
) -> Block:
    """Collective. This rank's slice of the root's operand; if it does not fit, all ranks raise."""
    slices = None
    if gate.rank == root:
        try:
            slices = encode_slices(as_block(operand), layout, split, transposed)
        except InputError as error:
            slices = [str(error)] * gate.size
    received = gate.scatter("an operand", slices, root)
    if isinstance(received, str):
        raise InputError(received)
    return unpack(received)


def pack(block: Block) -> Any:
    """A block as a value that a group can send. A sparse one stays sparse."""
    if not is_sparse(block):
        return np.ascontiguousarray(block)
    return [block.format, list(map(int, block.shape)), block.data, block.indices, block.indptr]


def unpack(value: Any) -> Block:
    if isinstance(value, np.ndarray):
        return value
    form, shape, *arrays = value
    kind = sparse.csc_array if form == "csc" else sparse.csr_array
    return kind(tuple(arrays), shape=tuple(shape))
