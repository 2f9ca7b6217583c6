"""A part's rows, ready for a fit: sorted by group, and with columns that are orthonormal.

The columns are centred and multiplied by the inverse of their pooled triangular factor. That takes
out the ill-conditioning, so the fits can work with plain sums of products.
"""

import numpy as np
from scipy import sparse

from plait.algorithms.common.information import factorize, independent_columns
from plait.arrays import Floats, Mask, strips, triangular
from plait.errors import DataError
from plait.federation import Clusters, DesignMatrix, FederatedTable


class Sample:
    """Collective. Coefficients of `x` are those of the design's `kept` columns after `restore`.

    A group may lie in several parts of its site. `shares` has this part's share of each of its
    groups, by which a group's own term is weighted so that a sum over the parts counts it once.
    """

    def __init__(self, table: FederatedTable, design: DesignMatrix, groups: Clusters) -> None:
        assert design.label is not None
        self.table, self.groups, self.has_intercept = table, groups, design.encoding.intercept
        order = np.argsort(groups.codes, kind="stable")
        self.codes, self.y = groups.codes[order], design.label[order]
        self.weights = np.ones(len(order)) if design.weights is None else design.weights[order]
        self.offset = np.zeros(len(order)) if design.offset is None else design.offset[order]
        sizes = np.bincount(self.codes, minlength=groups.held)
        self._bounds, self._positions = np.append(0, np.cumsum(sizes)), np.arange(len(order))
        self.shares = sizes / groups.shared(sizes.astype(float))

        x, weights = design.local[order], self.weights
        own = [weights.sum(), weights @ self.y, weights @ self.offset]
        totals = table.sum(np.concatenate([own, weights @ x]))
        self.rows, self.weight = design.shape[0], float(totals[0])
        self.mean_y, self.mean_offset = map(float, totals[1:3] / self.weight)
        self.center = totals[3:] / self.weight * self.has_intercept
        self.center[:1] = 0
        x -= self.center
        self.kept, inverse, self.norms = self._factor(x)
        if not self.kept.any():
            raise DataError("every term is zero in the rows used, so there is nothing to estimate")
        self._transform = np.zeros((len(self.kept), len(inverse)))
        self._transform[self.kept] = inverse * np.sqrt(self.weight)
        self.log_scale = float(np.log(abs(self._transform[self.kept].diagonal())).sum())
        self.x: Floats = x @ self._transform

    def _factor(self, x: Floats) -> tuple[Mask, Floats, Floats]:
        """The columns that are not aliased, the inverse of their factor, and their lengths."""
        table, roots, kept = self.table, np.sqrt(self.weights)[:, None], np.ones(x.shape[1], bool)
        gram = table.sum(weighted_gram(x, self.weights))
        if not np.isfinite(gram).all():
            raise DataError("a term or a weight is too large to compute with; rescale it")
        factor = factorize(gram, kept)
        # A column that is constant, to rounding, has a tiny spread but no large inflation.
        is_varied = factor.norms > 1e-9 * np.sqrt(self.weight) * abs(self.center)
        if table.any(not (factor.is_well_conditioned and is_varied.all())):
            r = np.zeros((0, len(kept)))
            for strip in strips(*x.shape):
                r = triangular(np.vstack([r, x[strip] * roots[strip]]))
            r = table.factor(r)
            kept = independent_columns(r, self.center)
            factor = factorize(r, kept, is_triangular=True)
        kept, inverse, norms = table.broadcast(
            "a factor of the pooled sums of products", [kept, factor.inverse, factor.norms]
        )
        return kept, inverse, norms

    def by_group(self, values: Floats) -> Floats:
        """Collective. Each group's sum of a value for each row, or of several along axis 0."""
        own = np.add.reduceat(values, self._bounds[:-1], axis=-1) if self.codes.size else values
        return self.groups.shared(own.T).T

    def weighted_sums(self, weights: Floats, columns: Floats) -> Floats:
        """Collective. For each group, the weighted sum of its rows of `columns`."""
        shape = self.groups.held, len(weights)
        summing = sparse.csr_array((weights, self._positions, self._bounds), shape=shape)
        return self.groups.shared(np.asarray(summing @ columns))

    def restore(self, coefficients: Floats) -> Floats:
        """From coefficients of `x`, along axis 0, to those of the design. Aliased ones are 0."""
        restored = self._transform @ coefficients
        restored[0] -= self.center @ restored
        return restored

    def growing(self, step: Floats) -> Mask:
        """The design's columns that a step in the coefficients of `x` moves."""
        growth = np.zeros(len(self.kept))
        growth[self.kept] = abs(self.restore(step))[self.kept] * self.norms
        return np.asarray(growth > 1e-4 * growth.max())


def weighted_gram(x: Floats, weights: Floats) -> Floats:
    """X'WX, with no copy of X larger than the CPU's cache."""
    gram = np.zeros((x.shape[1], x.shape[1]))
    for strip in strips(*x.shape):
        gram += (x[strip].T * weights[strip]) @ x[strip]
    return gram
