"""The linear mixed model, by REML or ML.

Given the `ratio` of the groups' variance to the residual one, the coefficients and the residual
variance follow from one matrix of products of A = [X y]. It is the sum of the products within
groups, and of n / (1 + ratio n) times the outer product of each group's mean, where n is the
group's weight. So only the ratio has to be searched for: first on a grid, and then for the zero of
the criterion's slope. The search runs on log(1 + ratio n), for the mean n, and calls that a point.
"""

from typing import Any, NamedTuple

import numpy as np

from plait.algorithms.common.information import factorize
from plait.algorithms.mixed.fit import Estimates
from plait.algorithms.mixed.sample import Sample, weighted_gram
from plait.arrays import Floats
from plait.errors import DataError

_GRID = np.log1p([0, 0.1, 0.5, 2, 8, 40, 300, 1e4, 1e6])
_WIDER = np.log([1e8, 1e11, 1e14, 1e17, 1e20])
_TOLERANCE = 1e-11
_ROUNDING = 1e-14


class _Profile(NamedTuple):
    """The fit at one point. The `slope` is that of the `deviance` along the points."""

    point: float
    deviance: float
    slope: float
    coefficients: Floats
    root: Floats
    residual_variance: float


class LinearFit:
    """Collective. `low` and `high` are the (point, slope) pairs between which the minimum lies."""

    def __init__(self, sample: Sample, reml: bool, max_iter: int) -> None:
        self._sample, self._reml, self._max_iter = sample, reml, max_iter
        table, x, weights = sample.table, sample.x, sample.weights
        self._mean_size, self._df = (
            sample.weight / sample.groups.count,
            sample.rows - reml * x.shape[1],
        )
        # The response becomes its least-squares residual, so that no digits cancel later.
        self._shift = (sample.mean_y - sample.mean_offset) * sample.has_intercept
        y = sample.y - sample.offset - self._shift
        self._start = table.sum((weights * y) @ x) / sample.weight
        a = np.column_stack([x, y - x @ self._start])
        self._sizes = sample.by_group(weights)
        self._means = sample.weighted_sums(weights, a) / self._sizes[:, None]
        a -= self._means[sample.codes]
        own = [np.log(weights).sum(), weights @ sample.y**2]
        totals = table.sum(np.concatenate([own, weighted_gram(a, weights).ravel()]))
        self._within = totals[2:].reshape(a.shape[1], -1)
        if not np.isfinite(totals).all():
            raise DataError("the response or the offset is too large to compute with; rescale it")
        # REML depends on the columns' scale, and is reported for the design's own.
        self._constant = -totals[0] - reml * 2 * sample.log_scale
        self._noise = _ROUNDING**2 * totals[1]
        self.state: dict[str, Any] = {"trials": _GRID, "iterations": 0, "outcome": None}

    @property
    def is_done(self) -> bool:
        return self.state["outcome"] is not None

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state

    def advance(self) -> None:
        points, state = self.state["trials"], self.state
        totals = self._sample.table.sum(np.array([self._own_sums(point) for point in points]))
        found = [self._profile(*each) for each in zip(points.tolist(), totals, strict=True)]
        if "null_deviance" not in state:
            self._check_identified(found[0], totals[0])
            state["null_deviance"] = found[0].deviance
        state["iterations"] += 1
        if "low" in state:
            self._narrow(found[0])
        else:
            self._bracket(found)
        if not self.is_done and state["iterations"] >= self._max_iter:
            state["outcome"] = "exhausted"

    def _ratio(self, point: float) -> float:
        return float(np.expm1(point)) / self._mean_size

    def _own_sums(self, point: float) -> Floats:
        """The log-determinant and the products between groups, each with its slope in the ratio."""
        shares, grown = self._sample.shares, self._ratio(point) * self._sizes
        shrunk = self._sizes / (1 + grown)
        grams = [weighted_gram(self._means, shares * w).ravel() for w in (shrunk, -(shrunk**2))]
        return np.concatenate([[shares @ np.log1p(grown), shares @ shrunk], *grams])

    def _profile(self, point: float, totals: Floats) -> _Profile:
        between, change = totals[2:].reshape(2, *self._within.shape)
        products, df = self._within + between, self._df
        inverse = factorize(products[:-1, :-1], np.ones(len(products) - 1, bool)).inverse
        coefficients = inverse @ (products[-1, :-1] @ inverse)
        residual = np.append(-coefficients, 1)
        squares = residual @ products @ residual
        deviance = totals[0] + df * (1 + np.log(2 * np.pi * squares / df)) + self._constant
        slope = totals[1] + df * (residual @ change @ residual) / squares
        if self._reml:
            deviance -= 2 * np.log(inverse.diagonal()).sum()
            slope += np.sum(inverse * (change[:-1, :-1] @ inverse))
        slope *= np.exp(point) / self._mean_size
        root = inverse * np.sqrt(squares / df)
        return _Profile(point, float(deviance), float(slope), coefficients, root, squares / df)

    def _check_identified(self, at_zero: _Profile, totals: Floats) -> None:
        sample, name = self._sample, self._sample.groups.name
        if not at_zero.residual_variance * self._df > self._noise:
            raise DataError(
                "the terms fit every row exactly, or the response is constant, so there is no "
                "variance to divide; check that no term repeats the response"
            )
        change = totals[2:].reshape(2, *self._within.shape)[1, :-1, :-1]
        if sample.weight + np.trace(change) / sample.weight < 1e-8 * sample.weight:
            raise DataError(
                f"the terms tell all groups of {name!r} apart, which leaves nothing to a random "
                "intercept; leave out the terms that name a group, or use `glm`"
            )

    def _bracket(self, found: list[_Profile]) -> None:
        """Find the grid's best point, and the neighbour towards which its slope falls."""
        at = int(np.argmin(np.nan_to_num([each.deviance for each in found], nan=np.inf)))
        best, state = found[at], self.state
        state["best"] = list(best)
        other = at + 1 if best.slope < 0 else at - 1
        if not best.point and best.slope >= 0:
            state["outcome"] = "converged"
        elif other == len(found) and best.point < _WIDER[0]:
            state["trials"] = np.append(best.point, _WIDER)
        elif other == len(found) or not np.isfinite(found[other].deviance) or self._is_exact(best):
            raise DataError(
                f"the response does not vary within the groups of {self._sample.groups.name!r}, "
                "beyond what the terms explain; use `glm` on one row for each group"
            )
        else:
            low, high = ([found[i].point, found[i].slope] for i in sorted([at, other]))
            state.update(low=low, high=high, moved=None)
            self._choose_trial()

    def _is_exact(self, profile: _Profile) -> bool:
        noise = max(self._noise, 10 * _ROUNDING * self._within[-1, -1])
        return bool(profile.residual_variance * self._df <= noise)

    def _narrow(self, found: _Profile) -> None:
        """The Illinois method: an end that stays twice has its slope halved."""
        state = self.state
        moved, stays = ("low", "high") if found.slope < 0 else ("high", "low")
        if state["moved"] == moved:
            state[stays][1] /= 2
        state.update({moved: [found.point, found.slope]}, moved=moved, best=list(found))
        self._choose_trial()
        if abs(state["trials"][0] - found.point) <= _TOLERANCE * found.point + _ROUNDING:
            state["outcome"] = "converged"

    def _choose_trial(self) -> None:
        (low, falling), (high, rising) = self.state["low"], self.state["high"]
        share = falling / (falling - rising) if falling < 0 <= rising else 0.5
        self.state["trials"] = np.array([low + share * (high - low)])

    def estimates(self) -> Estimates:
        best, sample, state = _Profile(*self.state["best"]), self._sample, self.state
        coefficients = sample.restore(self._start + best.coefficients)
        coefficients[0] += self._shift
        return Estimates(
            coefficients,
            sample.restore(best.root),
            self._ratio(best.point) * best.residual_variance,
            best.residual_variance,
            best.deviance,
            state["null_deviance"],
            state["iterations"],
            state["outcome"] == "converged",
        )
