"""The information matrix of a fit: its triangular factor R, and the columns that are aliased.

R can come from a Cholesky factorisation of the Gram matrix X'WX, or from a QR factorisation of the
rows. The Gram matrix is quicker but loses twice as many digits. It is accurate enough while no
coefficient's variance is inflated more than a million times, which leaves ten digits.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, qr_delete, solve_triangular
from scipy.linalg.lapack import dtrtri

from plait.arrays import Floats, Mask, triangular

_MAX_GRAM_CONDITION = 1e3
_ALIASED_SHARE = 1e-10  # of a column's own spread
_CONFOUNDED_SHARE = 1e-6
_ROUNDING = 2e-14  # of the numbers that cancel in a column; files often keep only 15 digits


@dataclass(frozen=True)
class InverseFactor:
    """The inverse of R, and the lengths of R's columns. R'R is the information."""

    inverse: Floats
    norms: Floats

    @property
    def condition(self) -> float:
        """The square root of the largest variance inflation; NaN or infinite if R is singular."""
        return float(np.linalg.norm(self.inverse * self.norms[:, None], axis=1).max(initial=1))

    @property
    def is_well_conditioned(self) -> bool:
        """Whether the Gram matrix is accurate enough."""
        return self.condition < _MAX_GRAM_CONDITION


def factorize(information: Floats, kept: Mask, is_triangular: bool = False) -> InverseFactor:
    """Invert the factor of the `kept` columns. With `is_triangular`, `information` is R already."""
    if is_triangular:
        r = information if kept.all() else triangular(information[:, kept])
    else:
        try:
            r = cholesky(information[np.ix_(kept, kept)])
        except ValueError:  # not finite, or not positive definite
            r = np.zeros((int(kept.sum()),) * 2)
    inverse, singular = dtrtri(r) if len(r) else (r, 0)
    return InverseFactor(np.full_like(r, np.nan) if singular else inverse, _norms(r))


def independent_columns(r: Floats, center: Floats) -> Mask:
    """False for each column that the ones before it explain, to within rounding.

    Rounding depends on the size of the numbers before `center` was subtracted from them.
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


def confounded_columns(r: Floats, kept: Mask, aliased: Mask, center: Floats) -> Mask:
    """The `kept` columns that some `aliased` ones are made of, and whose meaning thus changes.

    If a subgroup lacks a factor's reference level, its last level is aliased, and the others are
    then compared with that one. With a `center`, the first column is the intercept.
    """
    spreads = _norms(r)
    weights = np.zeros((len(kept), int(aliased.sum())))
    weights[kept] = np.linalg.lstsq(r[:, kept] / spreads[kept], r[:, aliased])[0]
    weights[kept] /= spreads[kept, None]
    weights[0] += center[aliased] - center @ weights
    sizes = spreads[aliased] + _ROUNDING / _CONFOUNDED_SHARE * abs(center[aliased]) * spreads[0]
    return np.asarray((abs(weights) * spreads[:, None] > _CONFOUNDED_SHARE * sizes).any(axis=1))


def _norms(r: Floats) -> Floats:
    return np.asarray(np.hypot.reduce(r, axis=0, initial=0))
