"""Sums, extremes and moments of a federated matrix, over all of it or down its columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from plait.arrays import Block, Floats, dense, is_sparse
from plait.errors import InputError
from plait.federation.matrix.pieces import Pieces, doubles
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.moments import Moments, moments
from plait.federation.pooling.quantiles import quantiles

Reduction = Literal["sum", "mean", "var", "std", "min", "max"]


def reduce_columns(matrix: Pieces, how: Reduction, ddof: int) -> Pieces | Floats:
    """One value a column. If the columns are records and are split, it stays at the sites."""
    across_ranks = matrix.split == 0
    if matrix.records == 0 and how in ("min", "max"):
        matrix.gate.disclose("minima and maxima")
    if matrix.records == 1 and across_ranks:
        matrix.gate.disclose("a sum across the columns of different parts")
    values = _reduce(matrix.gate if across_ranks else None, doubles(matrix.block), how, ddof)
    if across_ranks:
        return values
    result = matrix.with_block(values[None, :])
    return result if matrix.records == 1 else replace(result, records=None).gather()[0]


def reduce_all(matrix: Pieces, how: Reduction, ddof: int) -> float:
    if how in ("min", "max") and matrix.records is not None:
        matrix.gate.disclose("minima and maxima")
    block = doubles(matrix.block)
    weights = None
    if is_sparse(block):  # the stored entries, and one zero that stands for all the others
        zeros = block.shape[0] * block.shape[1] - block.nnz
        weights = np.append(np.ones(block.nnz), [zeros] if zeros else [])
        block = np.append(block.data, [0.0] if zeros else [])
    cells = block.ravel(order="K")[:, None]
    return float(_reduce(matrix.gate, cells, how, ddof, weights)[0])


def column_moments(matrix: Pieces, weights: Floats | None, cross: bool) -> Moments:
    """Collective. `weights` has an entry for each row of this rank's block."""
    block = doubles(matrix.block)
    if matrix.records == 1:
        matrix.gate.disclose("the moments of single rows")
    if cross:
        matrix.disclose_products(block.shape[1])
    if matrix.split == 0:
        return moments(matrix.gate, block, weights, cross)
    if cross:
        return moments(None, doubles(matrix.gather()), weights, cross)
    mine = moments(None, block, weights)
    both = replace(matrix.with_block(np.stack([mine.mean, mine.m2])), records=None).gather()
    return Moments(mine.count, both[0], both[1])


def column_quantiles(matrix: Pieces, probabilities: Sequence[float]) -> Floats:
    """Collective. Missing values are passed over."""
    if not all(0 <= probability <= 1 for probability in probabilities):
        raise InputError("a quantile's probability lies between 0 and 1")
    matrix.gate.disclose("exact quantiles")
    columns = list(dense(doubles(matrix.block)).T)
    if matrix.split == 0:
        return np.asarray(quantiles(matrix.gate, columns, list(probabilities))).T
    mine = np.array([np.nanquantile(column, probabilities) for column in columns])
    return np.asarray(matrix.with_block(mine.reshape(-1, len(probabilities)).T).gather())


def _reduce(
    gate: Gate | None, block: Block, how: Reduction, ddof: int, weights: Floats | None = None
) -> Floats:
    if how not in ("sum", "min", "max"):
        found = moments(gate, block, weights)
        if how == "mean":
            return found.mean
        return found.variance(ddof) if how == "var" else np.sqrt(found.variance(ddof))
    mine: Any
    if all(block.shape):
        mine = dense(getattr(block, how)(axis=0)).ravel()
    else:
        mine = np.full(block.shape[1], {"sum": 0.0, "min": np.inf, "max": -np.inf}[how])
    if gate is None:
        return np.asarray(mine)
    if how == "sum":
        return gate.sum(mine)
    return gate.maximum(mine) if how == "max" else -gate.maximum(-mine)
