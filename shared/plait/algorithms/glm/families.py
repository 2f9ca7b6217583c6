"""The families and links of generalised linear models.

An inverse link gives the `mean`, the `rest` (1 - mean) and the mean's slope, each to full relative
precision, so that extreme rows keep their true, tiny weight. Eta is clipped only against underflow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, gammaln, logit, ndtr, ndtri, xlogy

from plait.arrays import Floats

FamilyName = Literal[
    "gaussian", "binomial", "poisson", "gamma", "quasibinomial", "quasipoisson", "negative_binomial"
]
LinkName = Literal["identity", "log", "logit", "probit", "cloglog", "inverse", "sqrt"]


@dataclass(frozen=True)
class LinkFunction:
    """`forward` takes a mean to the linear predictor eta, and `inverse` takes it back."""

    forward: Callable[[Any], Any]
    inverse: Callable[[Floats], tuple[Floats, Floats, Floats]]
    curvature: Callable[[Floats], Any]  # the mean's second derivative over its first
    has_asymptote: bool = False  # whether the mean nears a limit at infinity, as separation needs

    def mean(self, eta: Floats) -> Floats:
        return self.inverse(eta)[0]


def _logit(eta: Floats) -> tuple[Floats, Floats, Floats]:
    odds = np.exp(np.clip(eta, -300, 300))
    rest = 1 / (1 + odds)
    mean = odds * rest
    return mean, rest, mean * rest


def _probit(eta: Floats) -> tuple[Floats, Floats, Floats]:
    eta = np.clip(eta, -25, 25)
    return ndtr(eta), ndtr(-eta), np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)


def _cloglog(eta: Floats) -> tuple[Floats, Floats, Floats]:
    hazard = np.exp(np.clip(eta, -300, 5.7))
    rest = np.exp(-hazard)
    return -np.expm1(-hazard), rest, hazard * rest


def _log(eta: Floats) -> tuple[Floats, Floats, Floats]:
    mean = np.exp(np.maximum(eta, -300))
    return mean, -np.expm1(eta), mean


def _inverse(eta: Floats) -> tuple[Floats, Floats, Floats]:
    mean = 1 / eta
    return mean, 1 - mean, -(mean**2)


def _sqrt(eta: Floats) -> tuple[Floats, Floats, Floats]:
    mean = np.where(eta > 0, eta**2, np.nan)
    return mean, 1 - mean, 2 * eta


LINKS: dict[LinkName, LinkFunction] = {
    "identity": LinkFunction(
        np.positive, lambda eta: (eta, 1 - eta, np.ones_like(eta)), np.zeros_like
    ),
    "log": LinkFunction(np.log, _log, np.ones_like, has_asymptote=True),
    "logit": LinkFunction(logit, _logit, lambda eta: -np.tanh(eta / 2), has_asymptote=True),
    "probit": LinkFunction(ndtri, _probit, lambda eta: -np.clip(eta, -25, 25), has_asymptote=True),
    "cloglog": LinkFunction(
        lambda mean: np.log(-np.log1p(-mean)),
        _cloglog,
        lambda eta: -np.expm1(np.minimum(eta, 5.7)),
        has_asymptote=True,
    ),
    "inverse": LinkFunction(np.reciprocal, _inverse, lambda eta: -2 / eta),
    "sqrt": LinkFunction(np.sqrt, _sqrt, np.reciprocal),
}


class Family:
    """The gaussian family, and the base class of the others. The first link is the default."""

    links: tuple[LinkName, ...] = ("identity", "log", "inverse")
    has_dispersion = True
    support = "a number"

    def is_canonical(self, link: LinkFunction) -> bool:
        return link is LINKS[self.links[0]]

    def allows(self, y: Floats) -> NDArray[np.bool_]:
        return np.isfinite(y)

    def start(self, y: Floats, average: float) -> Floats:
        """Starting means that are valid under every link of the family."""
        return np.where(y * average > 0, y, average)

    def spread(self, mean: Floats, rest: Floats) -> Floats:
        """The square root of the variance function. It is not positive for an impossible mean."""
        return np.ones_like(mean)

    def log_variance_slope(self, mean: Floats, rest: Floats) -> Floats:
        return np.zeros_like(mean)

    def residual(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        return y - mean

    def deviance(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        return (y - mean) ** 2

    def constant(self, y: Floats, weights: Floats) -> float:
        """These rows' share of the part of the log-likelihood that no fit changes."""
        return float(np.log(weights).sum() / 2)

    def log_likelihood(self, deviance: float, rows: int, weight: float) -> float:
        """The rest of the log-likelihood. `weight` is the sum of the weights."""
        return float(-rows / 2 * (np.log(2 * np.pi * deviance / rows) + 1))


class Binomial(Family):
    links = ("logit", "probit", "cloglog", "log", "identity")
    has_dispersion = False
    support = "between 0 and 1"

    def allows(self, y: Floats) -> NDArray[np.bool_]:
        return (y >= 0) & (y <= 1)

    def start(self, y: Floats, average: float) -> Floats:
        return (y + 0.5) / 2

    def spread(self, mean: Floats, rest: Floats) -> Floats:
        return np.sqrt(mean * rest)

    def log_variance_slope(self, mean: Floats, rest: Floats) -> Floats:
        return 1 / mean - 1 / rest

    def residual(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        return y * rest - (1 - y) * mean

    def deviance(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        # Adding 1 where a count is zero keeps its logarithm finite; it is then multiplied by zero.
        events, others = np.log(y / mean + (y == 0)), np.log((1 - y) / rest + (y == 1))
        return np.asarray(2 * (y * events + (1 - y) * others))

    def constant(self, y: Floats, weights: Floats) -> float:
        mixed = (y > 0) & (y < 1)
        y, trials = y[mixed], weights[mixed]
        ways = gammaln(trials + 1) - gammaln(trials * y + 1) - gammaln(trials * (1 - y) + 1)
        return float(np.sum(ways + trials * (xlogy(y, y) + xlogy(1 - y, 1 - y))))

    def log_likelihood(self, deviance: float, rows: int, weight: float) -> float:
        return -deviance / 2


class Poisson(Family):
    links = ("log", "identity", "sqrt")
    has_dispersion = False
    support = "zero or more"

    def allows(self, y: Floats) -> NDArray[np.bool_]:
        return y >= 0

    def start(self, y: Floats, average: float) -> Floats:
        return y + 0.1 * (min(average, 1) or 1)

    def spread(self, mean: Floats, rest: Floats) -> Floats:
        return np.sqrt(mean)

    def log_variance_slope(self, mean: Floats, rest: Floats) -> Floats:
        return 1 / mean

    def deviance(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        return 2 * (y * _log_ratio(np.where(y > 0, y, mean), mean) - (y - mean))

    def constant(self, y: Floats, weights: Floats) -> float:
        return float(weights @ (xlogy(y, y) - y - gammaln(y + 1)))

    def log_likelihood(self, deviance: float, rows: int, weight: float) -> float:
        return -deviance / 2


class NegativeBinomial(Poisson):
    """Counts with the variance mean + mean^2 / theta."""

    def __init__(self, theta: float) -> None:
        self.theta = theta

    def is_canonical(self, link: LinkFunction) -> bool:
        return False

    def spread(self, mean: Floats, rest: Floats) -> Floats:
        return np.asarray(np.sqrt(mean) * np.sqrt(1 + mean / self.theta))

    def log_variance_slope(self, mean: Floats, rest: Floats) -> Floats:
        return 1 / mean + 1 / (self.theta + mean)

    def deviance(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        pooled = (y + self.theta) * np.log1p((y - mean) / (mean + self.theta))
        return 2 * (y * _log_ratio(np.where(y > 0, y, mean), mean) - pooled)

    def constant(self, y: Floats, weights: Floats) -> float:
        theta = self.theta
        ways = -betaln(theta, y + 1) - np.log(theta + y)
        return float(weights @ (ways - theta * np.log1p(y / theta) + xlogy(y, y / (theta + y))))


class Gamma(Family):
    links = ("inverse", "log", "identity")
    support = "above zero"

    def allows(self, y: Floats) -> NDArray[np.bool_]:
        return y > 0

    def start(self, y: Floats, average: float) -> Floats:
        # The logarithms of skewed responses lie far below that of their mean.
        return (y + average) / 2

    def spread(self, mean: Floats, rest: Floats) -> Floats:
        return mean

    def log_variance_slope(self, mean: Floats, rest: Floats) -> Floats:
        return 2 / mean

    def deviance(self, y: Floats, mean: Floats, rest: Floats) -> Floats:
        return 2 * ((y - mean) / mean - _log_ratio(y, mean))

    def constant(self, y: Floats, weights: Floats) -> float:
        return float(-weights @ np.log(y))

    def log_likelihood(self, deviance: float, rows: int, weight: float) -> float:
        shape = np.divide(weight, deviance)
        return float(weight * (shape * np.log(shape) - shape - gammaln(shape) - 0.5))


def _log_ratio(y: Floats, mean: Floats) -> Floats:
    """log(y / mean), without the rounding of the ratio where it is near 1."""
    excess = (y - mean) / mean
    return np.where(excess > -0.5, np.log1p(excess), np.log(y / mean))


# A quasi family has the estimates of its namesake. A negative binomial fit starts as a Poisson one.
FAMILIES: dict[FamilyName, Family] = {
    "gaussian": Family(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "quasibinomial": Binomial(),
    "quasipoisson": Poisson(),
    "negative_binomial": Poisson(),
}
