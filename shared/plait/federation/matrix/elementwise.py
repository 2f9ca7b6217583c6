"""NumPy's element-wise functions on federated matrices. They move no data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from plait.arrays import Block, dense, is_sparse
from plait.errors import InputError
from plait.federation.matrix.pieces import Pieces


def apply_ufunc(ufunc: np.ufunc, operands: Sequence[Pieces | Block]) -> Pieces:
    """Operands are matrices, which broadcast as in NumPy but never along a split axis."""
    first = next(operand for operand in operands if isinstance(operand, Pieces))
    split, length = first.split, first.map.shape[first.split]
    shapes = [side.map.shape if isinstance(side, Pieces) else side.shape for side in operands]
    try:
        fits = np.broadcast_shapes(*shapes)[split] == length
    except ValueError:
        fits = False
    if not fits:
        raise InputError(f"cannot {ufunc.__name__} shapes {' and '.join(map(str, shapes))}")
    blocks = []
    for operand in operands:
        if isinstance(operand, Pieces):
            if operand.split != split and first.gate.size > 1:
                raise first.misaligned(operand, ufunc.__name__)
            if operand.split == split:
                first.require_aligned(operand, ufunc.__name__)
            blocks.append(operand.block)
            continue
        if first.records is not None and operand.shape[first.records] > 1:
            first.gate.disclose("an operand with a chosen value for each row")
        blocks.append(first.slice_of(operand, split) if operand.shape[split] == length else operand)
    result = _keeping_zeros(ufunc, blocks) if any(map(is_sparse, blocks)) else None
    if result is None:
        result = ufunc(*map(dense, blocks))
    if result.shape == first.block.shape:
        return replace(first, block=result)
    return first.with_block(result)


def _keeping_zeros(ufunc: np.ufunc, blocks: list[Block]) -> Any:
    """The sparse result, if the function leaves zeros as they are; otherwise None."""
    stored = [block for block in blocks if is_sparse(block)]
    shape = np.broadcast_shapes(*(block.shape for block in blocks))
    if any(block.shape != shape for block in stored):
        return None
    with np.errstate(all="ignore"):
        if np.any(ufunc(*(0.0 if is_sparse(block) else block for block in blocks)) != 0):
            return None
    pattern = stored[0] if len(stored) == 1 else (stored[0] != 0) + (stored[1] != 0)
    rows, columns = pattern.tocoo().coords
    if not len(rows):
        return sparse.csr_array(shape)
    values = [
        dense(block[rows, columns])
        if is_sparse(block)
        else np.broadcast_to(block, shape)[rows, columns]
        for block in blocks
    ]
    return sparse.csr_array((ufunc(*values), (rows, columns)), shape=shape)
