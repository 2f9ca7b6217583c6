"""The information matrix as a triangular factor R, and the columns that it shows to be aliased.

The Gram matrix X'WX is quick to make but loses twice as many digits as QR does. So it is used only
while no coefficient's variance is inflated more than a million times, which leaves ten digits.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, qr_delete, solve_triangular
from scipy.linalg.lapack import dtrtri

from plait.algorithms.glm.sums import Sums, triangular
from plait.arrays import Floats

_GRAM_CONDITION = 1e3
_SURPLUS_CONDITION = 1e6
_LEAST_CURVATURE = 0.1
_ALIASED_SHARE = 1e-10  # of a column's own spread
_ROUNDING = 2e-14  # of the numbers that cancel in it; files often keep only 15 digits


@dataclass(frozen=True)
class Factor:
    """The inverse of R, and the lengths of R's columns."""

    inverse: Floats
    norms: Floats

    @property
    def condition(self) -> float:
        """The root of the largest variance inflation; NaN or infinite if R is singular."""
        return float(np.linalg.norm(self.inverse * self.norms[:, None], axis=1).max(initial=1))

    @property
    def suits_gram(self) -> bool:
        return self.condition < _GRAM_CONDITION


def factorize(sums: Sums, kept: NDArray[np.bool_]) -> Factor:
    if sums.is_factor:
        r = sums.information if kept.all() else triangular(sums.information[:, kept])
    else:
        try:
            r = cholesky(sums.information[np.ix_(kept, kept)])
        except ValueError:  # not finite, or not positive definite
            r = np.zeros((int(kept.sum()),) * 2)
    inverse, singular = dtrtri(r) if len(r) else (r, 0)
    return Factor(np.full_like(r, np.nan) if singular else inverse, _norms(r))


def newton_step(sums: Sums, factor: Factor, kept: NDArray[np.bool_]) -> tuple[Floats, float]:
    """The step from the measured point, and the score's squared length in standard errors.

    The expected information alone converges slowly, or not at all, under a link that is not
    canonical. So the step uses the observed one, made positive, where rounding leaves enough of it.
    """
    direction = whitened = sums.score[kept] @ factor.inverse
    if sums.surplus.size and factor.condition < _SURPLUS_CONDITION:
        relative = factor.inverse.T @ sums.surplus[np.ix_(kept, kept)] @ factor.inverse
        if np.isfinite(relative).all():
            excess, axes = np.linalg.eigh(relative)
            direction = axes @ (whitened @ axes / np.maximum(np.abs(1 + excess), _LEAST_CURVATURE))
    step = np.zeros(len(kept))
    step[kept] = factor.inverse @ direction
    return step, float(whitened @ whitened)


def independent_columns(r: Floats, center: Floats) -> NDArray[np.bool_]:
    """False for each column that the ones before it explain, to within rounding.

    Rounding goes by the size of the numbers before they were centred: `center` gives that back.
    """
    spreads = _norms(r)
    sizes = np.hypot(spreads, center * spreads[:1])
    kept = np.ones(len(center), bool)
    at = 0
    for column in range(len(center)):
        weights = solve_triangular(r[:at, :at], r[:at, at], check_finite=False) if at else r[:0, 0]
        cancelled = sizes[column] + np.abs(weights) @ sizes[:column][kept[:column]]
        if abs(r[at, at]) > max(_ALIASED_SHARE * spreads[column], _ROUNDING * cancelled):
            at += 1
        else:
            kept[column] = False
            if r.shape[1] > 1:
                r = np.asarray(qr_delete(np.eye(len(r)), r, at, which="col")[1], dtype=np.float64)
    return kept


def _norms(r: Floats) -> Floats:
    return np.asarray(np.hypot.reduce(r, axis=0, initial=0))
