"""Tests of a formula's whole terms, such as all the levels of a factor at once."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.special import chdtrc

from plait.arrays import Floats, Mask
from plait.federation import Encoding

_SINGULAR = 1e-10  # for an eigenvalue of a matrix of correlations


def term_columns(encoding: Encoding, *, droppable: bool = False) -> dict[str, Mask]:
    """Each term's columns among `encoding.names`.

    As in R's `drop1`, a term is `droppable` unless an interaction contains it.
    """
    widths, variables = encoding.widths(), [{at for at, _ in term} for term in encoding.terms]
    owners = np.repeat(np.arange(-1, len(widths)), [int(encoding.intercept), *widths])
    products = [used for used in variables if len(used) > 1 and droppable]
    return {
        ":".join(encoding.variables[at].name for at, _ in term): owners == position
        for position, term in enumerate(encoding.terms)
        if widths[position] and not any(variables[position] < other for other in products)
    }


def chi_square_test(term: str, statistic: float, df: int) -> dict[str, Any]:
    """An entry of `term_tests`. A likelihood ratio's statistic is the rise in deviance."""
    if not (df and np.isfinite(statistic)):
        return {"term": term, "df": df, "statistic": None, "p_value": None}
    statistic = max(float(statistic), 0.0)
    return {"term": term, "df": df, "statistic": statistic, "p_value": float(chdtrc(df, statistic))}


def wald_tests(
    terms: Iterable[tuple[str, Mask]], estimates: Floats, covariance: Floats
) -> list[dict[str, Any]]:
    """For each term, the joint test that its coefficients are zero. Aliased ones are NaN."""
    tests = []
    for name, columns in terms:
        used = columns & np.isfinite(estimates)
        statistic = quadratic_form(estimates[used], covariance[np.ix_(used, used)])
        tests.append(chi_square_test(name, statistic, int(used.sum())))
    return tests


def quadratic_form(x: Floats, covariance: Floats) -> float:
    """x' inv(covariance) x, or NaN if the covariance is singular or not known."""
    errors = np.sqrt(covariance.diagonal())
    if not (np.isfinite(covariance).all() and errors.all()):
        return np.nan
    sizes, axes = np.linalg.eigh(covariance / np.outer(errors, errors))
    return float(((x / errors) @ axes) ** 2 @ (1 / sizes)) if all(sizes > _SINGULAR) else np.nan
