"""One task's block of a matrix, dense or sparse: how it is built, walked and joined."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, sparse

from plait.errors import DataError, InputError

__all__ = ["Block", "Floats", "Mask", "dense", "is_sparse", "strips", "to_keys", "triangular"]

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
# A NumPy array or a SciPy CSR or CSC array. Their type stubs share too little to use a union.
Block = Any

_SIGN = np.uint64(1 << 63)
_STRIP_CELLS = 1 << 17  # 1 MiB of doubles stays in a core's cache


def is_sparse(block: Block) -> bool:
    return sparse.issparse(block)


def as_block(operand: Any, what: str = "the operand") -> Block:
    """An array of numbers, copied only if it must be."""
    if is_sparse(operand):
        if operand.ndim == 1:
            return operand.toarray()
        block = sparse.csc_array(operand) if operand.format == "csc" else sparse.csr_array(operand)
        if not block.has_canonical_format:  # repeated entries would each count as a cell
            block = block.copy()
            block.sum_duplicates()
        return block
    try:
        array = np.asarray(operand)
    except ValueError:
        raise InputError(f"{what} has rows of different lengths") from None
    if array.dtype.kind not in "biuf" or array.ndim > 2:
        raise InputError(f"{what} must be a number, a vector or a matrix of numbers")
    return array


def dense(block: Block) -> NDArray[Any]:
    return np.asarray(block.toarray() if is_sparse(block) else block)


def join(blocks: Sequence[Block], axis: int) -> Block:
    """Concatenate. The result is sparse if any block is."""
    if len(blocks) == 1:
        return blocks[0]
    if not any(map(is_sparse, blocks)):
        return np.concatenate(blocks, axis=axis)
    stack = sparse.hstack if axis else sparse.vstack
    return stack([sparse.csr_array(block) for block in blocks], format="csr")


def strips(rows: int, columns: int) -> Iterator[slice]:
    """Runs of rows that are small enough to work on in cache, and long enough to repay a call."""
    step = max(_STRIP_CELLS // max(columns, 1), min(2 * columns, 1024), 1)
    return (slice(begin, min(begin + step, rows)) for begin in range(0, rows, step))


def triangular(matrix: Floats) -> Floats:
    """The R of a QR factorisation, with no more rows than columns."""
    if not matrix.size:
        return matrix[: matrix.shape[1]]
    return np.asarray(linalg.qr(matrix, mode="raw", check_finite=False)[1], dtype=np.float64)


def to_keys(values: Floats) -> NDArray[np.uint64]:
    """Unsigned integers in the same order as the floats."""
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def from_keys(keys: NDArray[np.uint64]) -> Floats:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)


def rescale(block: Block, center: ArrayLike | None, scale: ArrayLike | None) -> Block:
    """Centre and scale columns in place."""
    if center is not None:
        block -= np.array(center)
    if scale is not None and is_sparse(block):
        block.data /= np.array(scale)[block.indices]
    elif scale is not None:
        block /= np.array(scale)
    return block


def assemble_terms(
    terms: Sequence[Sequence[tuple[int, int]]],
    numbers: dict[int, Floats],
    levels: Mapping[int, int],
    rows: int,
    as_sparse: bool,
) -> Block:
    """The columns of `terms`. Each of `numbers` is let go after its last use, to bound memory.

    A term has at most one entry in a row: its factors choose the column, and the product of its
    other variables is the value. `levels` gives each factor's number of levels.
    """
    widths = [prod(max(levels.get(at, 1) - skipped, 0) for at, skipped in term) for term in terms]
    last_use = {at: position for position, term in enumerate(terms) for at, _ in term}
    block = None if as_sparse else _zeros(rows, sum(widths))
    parts: list[Block] = [sparse.csc_array((rows, 0))]
    begin = 0
    for position, (term, width) in enumerate(zip(terms, widths, strict=True)):
        column, value = _entries(term, numbers, levels, rows)
        if block is not None and column is None:
            block[:, begin] = value
        elif width:
            column = np.zeros(rows, np.intp) if column is None else column
            used = np.flatnonzero((column >= 0) & (value != 0))
            if block is None:
                entries = value[used], (used, column[used])
                parts.append(sparse.csc_array(entries, shape=(rows, width)))
            else:
                block[used, begin + column[used]] = value[used]
        begin += width
        for at, _ in term:
            if last_use[at] == position:
                del numbers[at]
    return sparse.hstack(parts, format="csc").tocsr() if block is None else block


def _zeros(rows: int, columns: int) -> Floats:
    try:
        return np.zeros((rows, columns), order="F")
    except MemoryError:
        raise DataError(
            f"a dense matrix of {rows:,} x {columns:,} does not fit in memory"
        ) from None


def _entries(
    term: Sequence[tuple[int, int]],
    numbers: Mapping[int, Floats],
    levels: Mapping[int, int],
    rows: int,
) -> tuple[NDArray[np.intp] | None, Floats]:
    """Each row's column within the term, negative for none, and its value."""
    column, stride = None, 1
    amounts = [numbers[at] for at, _ in term if at not in levels]
    value = prod(amounts[1:], start=amounts[0]) if amounts else np.ones(rows)
    for at, skipped in term:
        if at in levels:
            value = np.where(np.isnan(numbers[at]), np.nan, value)
            code = np.nan_to_num(numbers[at]).astype(np.intp) - skipped
            before = np.zeros(rows, np.intp) if column is None else column
            column = np.where((before < 0) | (code < 0), -1, before + stride * code)
            stride *= levels[at] - skipped
    if column is not None:
        column[np.isnan(value)] = 0  # so that the row shows that something is missing
    return column, value
