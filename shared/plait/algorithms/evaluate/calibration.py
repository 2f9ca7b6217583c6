"""Whether predicted probabilities match the observed rates: by bands of risk, and overall.

The slope is the coefficient of the predicted log odds in a logistic regression of the outcome, and
1 for a perfect model. The intercept is that of a regression with the slope held at 1, and 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, logit, ndtri

from plait.algorithms.common.information import factorize
from plait.algorithms.common.newton import Derivatives, Newton
from plait.algorithms.common.ranks import bounded_ranks
from plait.arrays import Floats
from plait.federation import FederatedTable

_Z = float(ndtri(0.975))
_MAX_LOG_ODDS = 36.0  # A probability rounds to 1 beyond this.
_MAX_ITER = 50


def calibrate(
    table: FederatedTable, predicted: Floats, observed: Floats, weights: Floats, bands: int
) -> dict[str, Any]:
    """Collective. Rows of no weight do not count."""
    labels = _equal_bands(table, predicted, weights > 0, bands)
    labels = _merge_small(table, labels, observed, weights, bands)
    columns = (weights > 0, weights, weights * predicted, weights * observed)
    sums = table.sum(np.array([np.bincount(labels, column, bands) for column in columns], float))
    found = [_band(*band) for band in sums.T if band[0]]
    log_odds = np.clip(logit(predicted), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    ones = np.ones(len(weights))
    [intercept], [error] = _regress(table, ones[:, None], log_odds, observed, weights)
    both, errors = _regress(table, np.column_stack([ones, log_odds]), 0 * ones, observed, weights)
    if np.isnan(both[1]):
        table.warn(
            "there is no calibration slope, since the predictions or the outcomes do not vary, or "
            "the predictions separate the outcomes perfectly; score more rows"
        )
    return {
        "bands": found,
        "intercept": intercept,
        "intercept_ci": [intercept - _Z * error, intercept + _Z * error],
        "slope": both[1],
        "slope_ci": [both[1] - _Z * errors[1], both[1] + _Z * errors[1]],
        "joint_intercept": both[0],
    }


def _equal_bands(
    table: FederatedTable, predicted: Floats, is_used: NDArray[np.bool_], bands: int
) -> NDArray[np.intp]:
    """Each row's band. Bands hold about equally many rows, and equal predictions share one."""
    values = np.sort(predicted[is_used])
    if not table.any(not table.policy.row_level):
        edges = table.quantiles([values], (np.arange(1, bands) / bands).tolist())[0]
        return np.searchsorted(edges, predicted)
    ranks = bounded_ranks(table, "the predictions", values, np.ones(len(values)))[0]
    shares = ranks[values.searchsorted(predicted)] / table.sum(len(values))
    return np.asarray(np.clip(shares * bands, 0, bands - 1).astype(np.intp))


def _merge_small(
    table: FederatedTable, labels: NDArray[np.intp], observed: Floats, weights: Floats, bands: int
) -> NDArray[np.intp]:
    """Join bands with a neighbour until the policies allow the size and both counts of each."""
    limits, people, wanted = table.limits, table.people, bands
    kinds = [weights > 0, weights * observed > 0, weights * (1 - observed) > 0]
    fewest = np.array([[limits.min_rows], [limits.min_level_count], [limits.min_level_count]])
    while bands > 1:
        counts = np.array([people[rows].by_label(labels[rows], bands) for rows in kinds])
        counts = table.sum(counts) if table.is_pooled else counts
        is_small = ((counts > 0) & (counts < fewest)).any(axis=0)
        if not (is_small := is_small if table.is_pooled else table.any(is_small)).any():
            break
        joins_previous = np.zeros(bands, bool)
        for band in np.flatnonzero(is_small).tolist():
            joins_previous[min(band + 1, bands - 1)] |= not joins_previous[band]
        merged = np.cumsum(~joins_previous) - 1
        labels, bands = merged[labels], int(merged[-1]) + 1
    if bands < wanted:
        table.warn(
            f"the {wanted} calibration bands were merged into {bands}, since a site's policy "
            "does not allow so few rows or outcomes in a band"
        )
    return labels


def _band(rows: float, weight: float, expected: float, events: float) -> dict[str, Any]:
    """The interval is Wilson's."""
    rate, shrink = min(events / weight, 1.0), _Z**2 / weight
    middle = (rate + shrink / 2) / (1 + shrink)
    margin = np.sqrt(shrink * (rate * (1 - rate) + shrink / 4)) / (1 + shrink)
    return {
        "n": round(rows),
        "predicted": expected / weight,
        "observed": rate,
        "conf_low": max(middle - margin, 0.0),
        "conf_high": min(middle + margin, 1.0),
    }


@np.errstate(all="ignore")
def _regress(
    table: FederatedTable, x: Floats, offset: Floats, y: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """A logistic regression's estimates and standard errors, or NaN if it has no maximum."""
    width = x.shape[1]
    rows, weight, *totals = table.sum([np.count_nonzero(weights), weights.sum(), *weights @ x])
    center = np.array([0, *totals[1:]]) / weight
    x, newton = x - center, Newton(np.zeros(width), _MAX_ITER, weight / rows)
    while not newton.outcome:
        eta, step = x @ newton.trial + offset, newton.suspect_step
        deviance = -2 * weights @ (y * log_expit(eta) + (1 - y) * log_expit(-eta))
        movement = 0 if step is None else weights @ (x @ step) ** 2
        score = (weights * (y * expit(-eta) - (1 - y) * expit(eta))) @ x
        information = (x.T * (weights * expit(eta) * expit(-eta))) @ x
        sums = table.sum(np.concatenate([[deviance, movement], score, information.ravel()]))
        factor = factorize(sums[2 + width :].reshape(width, width), newton.kept)
        is_flat = not newton.iterations and not factor.norms[-1] > 1e-9 * factor.norms[0]
        newton.update(Derivatives(sums[0], sums[2 : 2 + width], sums[1]), factor)
        newton.outcome = "no start" if is_flat else newton.outcome
        newton.load_state_dict(table.broadcast("the next coefficients to try", newton.state_dict()))
    if newton.outcome != "converged":
        return np.full(width, np.nan), np.full(width, np.nan)
    estimates = newton.beta.copy()
    estimates[0] -= center @ estimates
    return estimates, np.linalg.norm(factor.inverse, axis=1)
