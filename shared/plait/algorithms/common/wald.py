"""From a fit's estimates and information to its table of terms, with Wald tests and intervals."""

from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from plait import Task
from plait.arrays import Floats, Mask
from plait.csv_output import to_csv


def covariance_from(root: Floats, kept: Mask) -> Floats:
    """`root @ root.T` for the `kept` terms, and NaN for the aliased ones."""
    covariance = np.full((len(kept), len(kept)), np.nan)
    covariance[np.ix_(kept, kept)] = root @ root.T
    return covariance


def wald_terms(
    names: list[str],
    estimates: Floats,
    covariance: Floats,
    conf_level: float,
    df: int | None = None,
    ratios: bool = False,
) -> list[dict[str, Any]]:
    """A record for each term, with None for a figure that is not finite.

    Tests use Student's t with `df` degrees of freedom, or else the normal distribution. `ratios`
    adds exp(estimate) with its interval: an odds, rate or hazard ratio.
    """
    errors, tail = np.sqrt(covariance.diagonal()), (1 - conf_level) / 2
    statistics = estimates / errors
    margin = -errors * (ndtri(tail) if df is None else stdtrit(df, tail))
    low, high = estimates - margin, estimates + margin
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "statistic": statistics,
        "p_value": 2 * (ndtr(-abs(statistics)) if df is None else stdtr(df, -abs(statistics))),
        "conf_low": low,
        "conf_high": high,
    }
    if ratios:
        columns.update(ratio=np.exp(estimates), ratio_low=np.exp(low), ratio_high=np.exp(high))
    return [
        {"term": name}
        | {key: float(row[at]) if np.isfinite(row[at]) else None for key, row in columns.items()}
        for at, name in enumerate(names)
    ]


def write_terms(task: Task, terms: list[dict[str, Any]]) -> None:
    with task.artifact("terms.csv") as sink:
        sink.write(to_csv(terms[0], (term.values() for term in terms)).encode())
