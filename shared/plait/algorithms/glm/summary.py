"""From a finished fit to the table of coefficients and the warnings that go with it."""

from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from plait.algorithms.glm.fit import Fit
from plait.algorithms.glm.params import GlmParams
from plait.arrays import Floats
from plait.csv_output import to_csv


def coefficients(fit: Fit, dispersion: float) -> tuple[Floats, Floats]:
    """The estimates and covariance of the columns as they were before centring; NaN if aliased."""
    assert fit.factor is not None
    kept, center, now = fit.progress.kept, fit.problem.center, fit.progress
    # In a linear model the last step only mends rounding, and the covariance does not depend on it.
    estimates = now.beta + now.step * fit.problem.is_linear
    estimates[0] += fit.problem.level - center @ estimates
    root = fit.factor.inverse.copy()
    root[:1] -= center[kept] @ root
    covariance = np.full((len(kept), len(kept)), np.nan)
    covariance[np.ix_(kept, kept)] = dispersion * (root @ root.T)
    return np.where(kept, estimates, np.nan), covariance


def term_table(
    names: list[str], estimates: Floats, covariance: Floats, df: int | None, params: GlmParams
) -> list[dict[str, Any]]:
    """Wald tests and intervals: by Student's t with `df` degrees of freedom, or else normal."""
    errors, tail = np.sqrt(covariance.diagonal()), (1 - params.conf_level) / 2
    statistics = estimates / errors
    reach = -errors * (ndtri(tail) if df is None else stdtrit(df, tail))
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "statistic": statistics,
        "p_value": 2 * (ndtr(-abs(statistics)) if df is None else stdtr(df, -abs(statistics))),
        "conf_low": estimates - reach,
        "conf_high": estimates + reach,
    }
    if params.chosen_link in ("log", "logit"):
        ratios = {"ratio": "estimate", "ratio_low": "conf_low", "ratio_high": "conf_high"}
        columns |= {name: np.exp(columns[source]) for name, source in ratios.items()}
    return [
        {"term": name}
        | {key: float(row[at]) if np.isfinite(row[at]) else None for key, row in columns.items()}
        for at, name in enumerate(names)
    ]


def as_csv(terms: list[dict[str, Any]]) -> bytes:
    return to_csv(terms[0], (term.values() for term in terms)).encode()
