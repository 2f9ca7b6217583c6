"""The negative binomial model, whose `theta` is estimated along with the coefficients.

As in R's `glm.nb`, the fit starts as a Poisson model, and then takes turns: the best theta for the
present means, and the best coefficients for that theta. The two hardly depend on each other, so a
few turns are enough.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from scipy.special import digamma, polygamma

from plait.algorithms.glm.families import NegativeBinomial
from plait.algorithms.glm.fit import GlmFit, Likelihood
from plait.arrays import Floats

T = TypeVar("T")

_MAX_TURNS = _MAX_STEPS = 100
_NEGLIGIBLE_DECREMENT = 1e-18  # a step of 1e-9 standard errors
_NEGLIGIBLE_STEP = 1e-10
_LONGEST_STEP = 2.0
_SERIES_FROM = 100


class NegativeBinomialFit:
    """It advances as `GlmFit` does. `theta` stays infinite if the counts are not overdispersed."""

    def __init__(self, poisson: Likelihood, max_iter: int) -> None:
        self._poisson, self._max_iter = poisson, max_iter
        self._counts, positions = np.unique(poisson.y, return_inverse=True)
        self._count_weights = np.bincount(positions, poisson.weights, len(self._counts))
        self.fit = GlmFit(poisson, max_iter)
        self.theta, self.theta_error = np.inf, np.nan
        self._start: list[Any] = []
        self._turns = self.earlier_iterations = 0

    def state_dict(self) -> dict[str, Any]:
        turn = [self._turns, self.earlier_iterations, self.theta, self._start]
        return self.fit.state_dict() | {"turn": turn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._turns, self.earlier_iterations, self.theta, self._start = state.pop("turn")
        if self._turns:
            self._start_turn()
        self.fit.load_state_dict(state)

    def advance(self, conclude: Callable[[], T]) -> T | None:
        if (answer := self.fit.advance(conclude)) is None:
            return None
        newton = self.fit.newton
        if newton.outcome not in ("converged", "separated"):
            return answer
        theta, self.theta_error = self._best_theta()
        if theta == self.theta:
            return answer
        if self._turns == _MAX_TURNS or np.isnan(theta):
            newton.outcome = "stuck"
            return answer
        # Where estimates run off to infinity, only a fresh start shows that again.
        self._start = [newton.beta, newton.kept] if newton.outcome == "converged" else []
        self.theta, self._turns = theta, self._turns + 1
        self.earlier_iterations += newton.iterations
        self._start_turn()
        return None

    def _start_turn(self) -> None:
        self.fit = GlmFit(
            replace(self._poisson, family=NegativeBinomial(self.theta)), self._max_iter
        )
        if self._start:
            self.fit.start_at(*self._start)

    def _best_theta(self) -> tuple[float, float]:
        """Theta for the present means, and its standard error, by Newton's method on its log."""
        model, theta = self.fit.likelihood, self.theta
        data, mean = model.task.data, model.link.mean(model.linear_predictor(self.fit.newton.beta))
        if not self._turns:
            terms = np.array([mean**2, (model.y - mean) ** 2 - model.y])
            size, excess = data.sum(terms @ model.weights)
            if not excess > 0:  # the slope of the likelihood in 1 / theta, at the Poisson model
                return np.inf, np.nan
            theta = float(size / excess)
        low, high = 0.0, np.inf
        for _ in range(_MAX_STEPS):
            score, information = data.sum(self._derivatives(theta, mean))
            if not np.isfinite([score, information]).all():
                break
            low, high = (theta, high) if score > 0 else (low, theta)
            following = _next_theta(theta, score, information, low, high)
            following = data.broadcast("the next theta to try", following)
            if following == theta:
                return theta, float(information**-0.5)
            theta = following
        return np.nan, np.nan

    def _derivatives(self, theta: float, mean: Floats) -> Floats:
        """These rows' score and observed information for theta."""
        y, weights = self._poisson.y, self._poisson.weights
        excess = (y - mean) / (theta + mean)
        score, slope = _digamma_gap(self._counts, theta) @ self._count_weights
        score += weights @ (np.log1p(excess) - excess)
        return np.array([score, -slope - weights @ (excess**2 / (theta + y))])


def _next_theta(theta: float, score: float, information: float, low: float, high: float) -> float:
    """`theta` itself once it is close enough. The best one lies between `low` and `high`."""
    curvature = theta * information - score
    step = score / curvature if curvature > 0 else np.sign(score) * _LONGEST_STEP
    is_close = abs(step) < _NEGLIGIBLE_STEP or high - low < _NEGLIGIBLE_STEP * theta
    if is_close or score**2 < _NEGLIGIBLE_DECREMENT * information:
        return theta
    following = theta * np.exp(np.clip(step, -_LONGEST_STEP, _LONGEST_STEP))
    return float(following if low < following < high else np.sqrt(low * high))


def _digamma_gap(y: Floats, theta: float) -> Floats:
    """digamma(theta + y) - digamma(theta) - log(1 + y / theta), and its slope in theta.

    For a large theta the three all but cancel, so it comes from digamma's asymptotic series.
    """
    if theta < _SERIES_FROM:
        gap = digamma(theta + y) - digamma(theta) - np.log1p(y / theta)
        slope = polygamma(1, theta + y) - polygamma(1, theta) + y / (theta * (theta + y))
        return np.array([gap, slope])

    def fall(power: int) -> Floats:
        return np.asarray(-np.expm1(-power * np.log1p(y / theta)) / np.float64(theta) ** power)

    gap = fall(1) / 2 + fall(2) / 12 - fall(4) / 120 + fall(6) / 252
    return np.array([gap, -fall(2) / 2 - fall(3) / 6 + fall(5) / 30 - fall(7) / 42])
