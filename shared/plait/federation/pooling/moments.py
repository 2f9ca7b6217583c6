"""Means, variances and covariances of columns whose rows are spread over the ranks.

Raw squares are never summed. The ranks first agree on a rough mean, then add up their deviations
from it, which also correct that mean. So data near 1e9 keeps its digits, and a part with one row
or none is no special case.
"""

from dataclasses import dataclass

import numpy as np

from plait.arrays import Block, Floats, dense, is_sparse, strips
from plait.federation.pooling.gate import Gate


@dataclass(frozen=True)
class Moments:
    """`m2` is the sum of squared deviations from `mean`, or the matrix of their products."""

    count: float
    mean: Floats
    m2: Floats

    def variance(self, ddof: int = 0) -> Floats:
        """NaN where there are too few rows."""
        return self.m2 / (self.count - ddof if self.count > ddof else np.nan)


def moments(
    gate: Gate | None, block: Block, weights: Floats | None = None, cross: bool = False
) -> Moments:
    """The moments of all ranks' blocks together, or without a gate those of this block."""

    def total(*parts: Floats) -> Floats:
        flat = np.concatenate([np.ravel(part) for part in parts])
        return flat if gate is None else gate.sum(flat)

    rows, width = block.shape
    weight = np.ones(rows) if weights is None else weights
    sums = total(weight.sum(keepdims=True), weight @ block)
    count = float(sums[0])
    if not count:
        unknown = np.full((width, width) if cross else width, np.nan)
        return Moments(0.0, np.full(width, np.nan), unknown)
    rough = sums[1:] / count
    if is_sparse(block) and not cross:
        sums = total(*_sparse_deviations(block.tocoo(), weight, rough))
    else:
        sums = total(*_deviations(block, weight, rough, cross))
    drift = sums[:width] / count
    if cross:
        m2 = sums[width:].reshape(width, width) - count * np.outer(drift, drift)
        np.fill_diagonal(m2, np.maximum(m2.diagonal(), 0))
    else:
        m2 = np.maximum(sums[width:] - count * drift**2, 0)
    return Moments(count, rough + drift, m2)


def _deviations(block: Block, weight: Floats, mean: Floats, cross: bool) -> tuple[Floats, Floats]:
    first = np.zeros(len(mean))
    second = np.zeros((len(mean), len(mean)) if cross else len(mean))
    block = block.tocsr() if is_sparse(block) else block
    for strip in strips(*block.shape):
        root = np.sqrt(weight[strip])
        part = dense(block[strip]) - mean
        part *= root[:, None]
        first += root @ part
        second += part.T @ part if cross else np.einsum("ij,ij->j", part, part)
    return first, second


def _sparse_deviations(block: Block, weight: Floats, mean: Floats) -> tuple[Floats, Floats]:
    def by_column(values: Floats | None) -> Floats:
        return np.bincount(block.col, values, minlength=len(mean)).astype(np.float64)

    stored, deviation = weight[block.row], block.data - mean[block.col]
    zeros = np.where(by_column(None) == len(weight), 0, weight.sum() - by_column(stored))
    first = by_column(stored * deviation) - zeros * mean
    return first, by_column(stored * deviation**2) + zeros * mean**2
