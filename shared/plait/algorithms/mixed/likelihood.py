"""The likelihood of a generalised mixed model, with its exact gradient and Hessian.

A row's linear predictor is x'beta + sigma u, where u is its group's standard normal effect. A
group's likelihood is an integral over u of exp(h(u)). Adaptive quadrature takes it from h at the
nodes mode + z spread, where `mode` maximises h, `curvature` is -h'' there, and `spread` is
curvature ** -0.5. A single node is Laplace's approximation. All of this is local to a site.

The mode and the spread move with the parameters (beta, sigma), and the derivatives here follow
them. A name `d_q` is the gradient of q in the parameters, with a row for each group.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit, gammaln, logit, logsumexp

from plait.algorithms.mixed.sample import Sample, weighted_gram
from plait.arrays import Floats

_MAX_MODE_STEPS = 300
_LAST_MODE_STEP = 1e-7  # Newton's method squares it.


@dataclass(frozen=True)
class Family:
    """With its canonical link, a row's log-likelihood is w (y eta - cumulant(eta)) + constant.

    The cumulant's derivatives are the mean, the variance, and the two that `higher` gives.
    """

    link: Callable[[float], float]
    cumulant: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    variance: Callable[[Floats], Floats]
    higher: Callable[[Floats, Floats], tuple[Floats, Floats]]
    constant: Callable[[Floats, Floats], Floats]


FAMILIES = {
    "binomial": Family(
        logit,
        lambda eta: np.maximum(eta, 0) + np.log1p(np.exp(-abs(eta))),
        expit,
        lambda mean: mean * (1 - mean),
        lambda mean, variance: (variance * (1 - 2 * mean), variance * (1 - 6 * variance)),
        lambda y, w: gammaln(w + 1) - gammaln(w * y + 1) - gammaln(w * (1 - y) + 1),
    ),
    "poisson": Family(
        np.log,
        np.exp,
        np.exp,
        np.positive,
        lambda mean, variance: (variance, variance),
        lambda y, w: -w * gammaln(y + 1),
    ),
}


class Likelihood:
    """Its methods are collective among the parts of a site, and give this part's terms of a sum."""

    def __init__(self, sample: Sample, family: Family, nodes: int) -> None:
        self.sample, self.family = sample, family
        self._nodes, masses = hermegauss(nodes)
        self._log_masses = np.log(masses / masses.sum()) + self._nodes**2 / 2
        self._constants = family.constant(sample.y, sample.weights)

    def without_groups(self, beta: Floats) -> tuple[float, Floats, Floats]:
        """The log-likelihood, its gradient and its Hessian in beta, where sigma is 0."""
        s, family = self.sample, self.family
        mean = family.mean(eta := s.x @ beta + s.offset)
        hessian = -weighted_gram(s.x, s.weights * family.variance(mean))
        return float(self._by_row(eta).sum()), (s.weights * (s.y - mean)) @ s.x, hessian

    def with_groups(self, parameters: Floats) -> tuple[float, Floats, Floats]:
        """The same in beta and, last, sigma."""
        s, sigma = self.sample, float(parameters[-1])
        fixed = s.x @ parameters[:-1] + s.offset
        peak = _Peak(s, self.family, fixed, sigma)
        spread, d_log_spread = (
            peak.curvature**-0.5,
            -peak.d_curvature / (2 * peak.curvature[:, None]),
        )
        effects = peak.mode + np.outer(self._nodes, spread)
        heights = np.array([s.by_group(self._by_row(fixed + sigma * u[s.codes])) for u in effects])
        heights += self._log_masses[:, None] - effects**2 / 2
        integrals = logsumexp(heights, axis=0)

        hessian = _Hessian(s)
        mean_gradient = np.zeros_like(d_log_spread)
        by_mode, by_log_spread = np.zeros((2, len(spread)))
        for z, u, posterior in zip(self._nodes, effects, np.exp(heights - integrals), strict=True):
            # A node so far out that it overflows has no posterior weight.
            mean = self.family.mean(np.minimum(fixed + sigma * u[s.codes], 300))
            residuals, variances = s.weights * (s.y - mean), s.weights * self.family.variance(mean)
            total, variance = s.by_group(np.array([residuals, variances]))
            slope = sigma * total - u
            d_u = peak.d_mode + (z * spread)[:, None] * d_log_spread
            d_height = _extend(s.weighted_sums(residuals, s.x), total * u) + slope[:, None] * d_u
            sums, d_effect = s.weighted_sums(variances, s.x), _scaled(d_u, sigma, u)
            hessian.add_rows(-posterior, variances, variance, sums, d_effect)
            hessian.add_across_sigma(posterior * total, d_u)
            hessian.add_outer(-posterior, d_u)
            hessian.add_outer(posterior, d_height)
            mean_gradient += posterior[:, None] * d_height
            by_mode += posterior * slope
            by_log_spread += posterior * slope * z * spread
        hessian.add_outer(-1, mean_gradient)
        hessian.add_outer(2 + 3 * by_log_spread, d_log_spread)
        peak.add_second_derivatives(hessian, by_mode, -(1 + by_log_spread) / (2 * peak.curvature))
        gradient = s.shares @ (mean_gradient + d_log_spread)
        return float(s.shares @ (integrals + np.log(spread))), gradient, hessian.total()

    def _by_row(self, eta: Floats) -> Floats:
        s = self.sample
        return np.asarray(s.weights * (s.y * eta - self.family.cumulant(eta)) + self._constants)


class _Hessian:
    """A symmetric matrix, built up from terms that have a factor for each group."""

    def __init__(self, sample: Sample) -> None:
        self._sample, self._row_weights = sample, np.zeros(len(sample.y))
        self._half = np.zeros((sample.x.shape[1] + 1,) * 2)

    def add_outer(self, factors: Floats | float, vectors: Floats) -> None:
        self._half += weighted_gram(vectors, self._sample.shares * factors / 2)

    def add_across_sigma(self, factors: Floats | float, vectors: Floats) -> None:
        """Add the vectors to sigma's row, and to its column."""
        self._half[-1] += (self._sample.shares * factors) @ vectors

    def add_rows(
        self, factors: Floats, weights: Floats, totals: Floats, sums: Floats, d_effect: Floats
    ) -> None:
        """Add the weighted outer products of the gradients of the rows' linear predictors.

        `totals` and `sums` are each group's sums of the `weights`, and of the weights times x.
        """
        self._row_weights += factors[self._sample.codes] * weights
        self._half[:-1] += (sums.T * (self._sample.shares * factors)) @ d_effect
        self.add_outer(factors * totals, d_effect)

    def total(self) -> Floats:
        total = self._half + self._half.T
        total[:-1, :-1] += weighted_gram(self._sample.x, self._row_weights)
        return total


class _Peak:
    """Each group's mode and curvature, with their derivatives."""

    def __init__(self, sample: Sample, family: Family, fixed: Floats, sigma: float) -> None:
        s, self._sigma = sample, sigma
        self.mode = mode = _find_modes(s, family, fixed, sigma)
        mean = family.mean(fixed + sigma * mode[s.codes])
        variances = family.variance(mean)
        rows = s.weights * np.array([s.y - mean, variances, *family.higher(mean, variances)])
        totals, sums = s.by_group(rows), [s.weighted_sums(row, s.x) for row in rows[1:]]
        self._higher = list(zip(rows[2:], totals[2:], sums[1:], strict=True))
        residual, self._variance, self._third, _ = totals
        self.curvature = 1 + sigma**2 * self._variance
        self.d_mode = _extend(-sigma * sums[0], residual - sigma * self._variance * mode)
        self.d_mode /= self.curvature[:, None]
        self._d_effect = _scaled(self.d_mode, sigma, mode)
        self._d_residual = -_extend(sums[0], 0 * mode) - self._variance[:, None] * self._d_effect
        self._d_variance = _extend(sums[1], 0 * mode) + self._third[:, None] * self._d_effect
        self.d_curvature = _scaled(self._d_variance, sigma**2, 2 * sigma * self._variance)

    def add_second_derivatives(
        self, hessian: _Hessian, by_mode: Floats, by_curvature: Floats
    ) -> None:
        """Add the Hessians of the mode and of the curvature, times these factors."""
        sigma = self._sigma
        by_mode = (by_mode + by_curvature * sigma**3 * self._third) / self.curvature
        hessian.add_across_sigma(by_curvature, _scaled(self._d_variance, 2 * sigma, self._variance))
        hessian.add_across_sigma(by_mode, self._d_residual)
        factors = sigma * (by_curvature * sigma * self._third - by_mode * self._variance)
        hessian.add_across_sigma(factors, self.d_mode)
        hessian.add_rows(-sigma * by_mode, *self._higher[0], self._d_effect)
        hessian.add_rows(sigma**2 * by_curvature, *self._higher[1], self._d_effect)


def _find_modes(s: Sample, family: Family, fixed: Floats, sigma: float) -> Floats:
    """Newton's method from 0, so that no group's mode has to go into a checkpoint.

    A step that would move the linear predictor by d moves it by log(1 + d), which cannot overshoot.
    """
    mode, observed = np.zeros(s.groups.held), s.by_group(s.weights * s.y)
    for _ in range(_MAX_MODE_STEPS):
        mean = family.mean(fixed + sigma * mode[s.codes])
        expected, variance = s.by_group(s.weights * np.array([mean, family.variance(mean)]))
        step = (sigma * (observed - expected) - mode) / (1 + sigma**2 * variance)
        moves = np.maximum(abs(sigma * step), 1e-300)
        mode += step * (np.log1p(moves) / moves)
        is_moving = bool((moves > _LAST_MODE_STEP).any())
        if not (s.table.any(is_moving) if s.groups.spans_parts else is_moving):
            return mode
    return np.full_like(mode, np.nan)


def _extend(by_beta: Floats, by_sigma: Floats) -> Floats:
    return np.column_stack([by_beta, by_sigma])


def _scaled(gradients: Floats, factor: float, by_sigma: Floats) -> Floats:
    """The product rule, for a factor that depends on sigma alone."""
    product = factor * gradients
    product[:, -1] += by_sigma
    return product
