"""The product-limit estimate and the log-rank test, from counts at each event time.

Nothing here communicates. The conventions are those of R's `survfit` and `survdiff`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, ndtri

from plait.arrays import Floats

_ROUNDING = 1.5e-8


@dataclass(frozen=True)
class Curve:
    """A step function. Entry 0 of each figure holds before the first of the event `times`."""

    times: Floats
    survival: Floats
    std_error: Floats
    conf_low: Floats
    conf_high: Floats

    def at(self, times: Floats) -> dict[str, Floats]:
        steps = self.times.searchsorted(times, "right")
        return {name: figure[steps] for name, figure in vars(self).items() if name != "times"}

    def median_times(self, figure: Floats) -> Floats:
        """The event times whose mean is where `figure` falls to a half.

        There are two if it stays at exactly a half for a while, and none if it never gets there.
        """
        figure = figure[1:]
        reached = np.flatnonzero(figure < 0.5 + _ROUNDING)[:1]
        if len(reached) and figure[reached[0]] > 0.5 - _ROUNDING:
            reached = np.append(reached, np.flatnonzero(figure < figure[reached[0]])[:1])
        return self.times[reached]


@np.errstate(all="ignore")
def product_limit(times: Floats, counts: Floats, conf_level: float) -> Curve:
    """`counts` has two rows: the weight of the events at each time, and of those at risk.

    The variance is Greenwood's. Given two more rows, the same sums of squared weights, it is the
    infinitesimal jackknife's. The interval is symmetric in log(survival).
    """
    times, counts = times[counts[0] > 0], counts[:, counts[0] > 0]
    events, at_risk = counts[:2]
    left = np.where(at_risk - events > 1e-12 * at_risk, at_risk - events, 0)
    variance = greenwood = np.cumsum(events / (at_risk * left))
    if len(counts) > 2:
        of_events, of_survivors = counts[2], counts[3] - counts[2]
        of_censored = of_survivors - np.append(counts[3, 1:], 0)
        gone = of_events * (1 / left - greenwood) ** 2 + of_censored * greenwood**2
        variance = np.cumsum(gone) + (of_survivors - of_censored) * greenwood**2
    survival = np.append(1, np.cumprod(left / at_risk))
    spread = np.where(survival > 0, np.sqrt(np.append(0, variance)), np.nan)
    factor = np.exp(ndtri((1 + conf_level) / 2) * spread)
    return Curve(
        times, survival, survival * spread, survival / factor, np.minimum(survival * factor, 1)
    )


def log_rank(events: Floats, at_risk: Floats) -> dict[str, Any] | None:
    """The test that the groups, one in each row, have one hazard. None if no two ever compete."""
    all_events, all_at_risk = events.sum(axis=0), at_risk.sum(axis=0)
    shares = at_risk / all_at_risk
    excess = events.sum(axis=1) - shares @ all_events
    spreads = all_events * (all_at_risk - all_events) / np.maximum(all_at_risk - 1, 1)
    # Built from the entries off its diagonal, it is exactly zero if no two groups ever meet.
    covariance = -(shares * spreads) @ shares.T
    np.fill_diagonal(covariance, 0)
    np.fill_diagonal(covariance, -covariance.sum(axis=1))
    solution, _, df, _ = np.linalg.lstsq(covariance, excess, rcond=1e-12)
    statistic = float(excess @ solution)
    return {"statistic": statistic, "df": df, "p_value": chdtrc(df, statistic)} if df else None
