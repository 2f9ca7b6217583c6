"""Newton's method with step halving, for any model that is fitted by maximum likelihood.

This module does no I/O. The model sums its derivatives at `trial` and passes them to `update`:

    newton = Newton(np.zeros(width), max_iter=100)
    while not newton.outcome:
        derivatives, information = sum_over_sites(newton.trial, newton.suspect_step)
        newton.update(derivatives, factorize(information, newton.kept))

If the trial point is worse than `beta`, or impossible, the step is halved. Otherwise it becomes
`beta`. The fit ends at a point whose own step is negligible, so the last information is that of the
final estimate. A step's size is its Newton decrement, score' inv(information) score: the fall in
deviance that it predicts. That can be measured far below the rounding of the deviance itself.

Different CPUs round differently, so all ranks must follow one rank's `state_dict`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np

from plait.algorithms.common.information import InverseFactor
from plait.arrays import Floats, Mask
from plait.fields import listed

# "separated": the likelihood has no finite maximum. "no start": it is nowhere finite.
Outcome = Literal["converged", "separated", "stuck", "exhausted", "no start"]

_EPSILON = float(np.finfo(float).eps)
_NEGLIGIBLE_DECREMENT = 1e-20  # a step of 1e-10 standard errors
_FLAT_DECREMENT = 1e-10  # below this the deviance no longer changes visibly
_MIN_GAIN_AT_BOUNDARY = 1e-6
_MAX_BLOCKED = 4
_MAX_HALVINGS = 50
_MAX_CONDITION_FOR_CORRECTION = 1e6
_MIN_CURVATURE = 0.1


@dataclass(frozen=True)
class Derivatives:
    """Sums over all rows at the trial point. The deviance is -2 log-likelihood plus a constant."""

    deviance: float
    score: Floats
    movement: float = 0.0  # the weighted sum of (X @ suspect_step)^2, if there is such a step
    hessian_correction: Floats | None = None  # the observed information less the expected
    dispersion: float | None = None  # a rough estimate, if the model has one to estimate

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.deviance, *self.score]).all())


class Newton:
    """`mean_weight` is that of a row. Public attributes are the state that checkpoints store."""

    def __init__(
        self, start: Floats, max_iter: int, mean_weight: float = 1, has_dispersion: bool = False
    ) -> None:
        self._max_iter, self._mean_weight = max_iter, mean_weight
        self._flat = 0.0 if has_dispersion else _FLAT_DECREMENT * mean_weight
        self.beta, self.step = start, np.zeros(len(start))
        self.kept = np.ones(len(start), bool)  # the model clears the aliased columns
        self.norms = np.zeros(len(start))  # of the columns, at the start
        self.deviance = self.decrement = self.descent = np.inf  # descent is score @ step
        self.iterations = self.halvings = 0
        # Whether this iteration tried an impossible point, and how often recent ones did.
        self.is_blocked, self.blocked = False, 0
        self.outcome: Outcome | None = None

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def trial(self) -> Floats:
        return self.beta + self.step

    @property
    def suspect_step(self) -> Floats | None:
        """The step, if it gains nothing. Should it still move some rows, the data are separated."""
        return self.step if self.decrement < self._flat else None

    @np.errstate(all="ignore")
    def guess(self, sums: Derivatives, factor: InverseFactor) -> None:
        """Optionally, take the first trial as one step from zero. Halving leads back to `beta`."""
        step, _ = self._solve(sums, factor)
        self.norms[self.kept], self.step, self.iterations = factor.norms, step - self.beta, 1
        self.outcome = None if sums.is_finite and np.isfinite(step).all() else "no start"

    @np.errstate(all="ignore")
    def update(self, sums: Derivatives, factor: InverseFactor) -> bool:
        """Accept the trial point and find the next, or else halve the step and return False."""
        step, decrement = self._solve(sums, factor)
        is_possible = sums.is_finite and bool(np.isfinite(step).all())
        # A generous bound on the decrement that rounding alone can produce.
        size = np.abs(self.trial)[self.kept] @ factor.norms
        noise = float((4 * _EPSILON) ** 2 * (size**2 + factor.condition**2 * abs(sums.deviance)))
        if not is_possible or (self.halvings <= _MAX_HALVINGS and self._overshot(sums, noise)):
            self.outcome = "no start" if self.halvings > _MAX_HALVINGS else None
            self.halvings += 1
            self.is_blocked |= not is_possible
            self.step = self.step / 2 * (self.halvings <= _MAX_HALVINGS)
            return False
        if not self.iterations:
            self.norms[self.kept] = factor.norms
        self.blocked = max(min(self.blocked + (1 if self.is_blocked else -1), _MAX_BLOCKED), 0)
        self.is_blocked, self.outcome = False, self._outcome(sums, decrement, noise)
        self.beta, self.deviance = self.trial, float(sums.deviance)
        self.decrement, self.descent = decrement, float(sums.score @ step)
        # Along a boundary, every step needs about as many halvings as the one before.
        self.halvings = max(self.halvings - 1, 0) if self.blocked > 1 and not self.outcome else 0
        self.step = step / 2**self.halvings
        self.iterations += self.outcome is None
        return True

    def unsettled(self, step: Floats) -> Mask:
        """The columns whose estimates have not converged. `step` is as for `warnings`."""
        if self.outcome != "separated":
            return np.full(len(step), self.outcome != "converged")
        growth = np.abs(step) * self.norms
        return np.asarray(growth > 1e-4 * growth.max())

    def warnings(self, names: Sequence[str], step: Floats) -> Iterator[str]:
        """What went wrong. `step` is the last step, for the columns as `names` has them."""
        if not self.kept.all():
            aliased = listed(list(compress(names, ~self.kept)))
            yield f"aliased, being collinear with earlier terms, and so not estimated: {aliased}"
        if self.outcome == "separated":
            growing = listed(list(compress(names, self.unsettled(step))))
            yield (
                "separation: some rows are predicted perfectly, so no finite estimate exists and "
                f"the numbers mean nothing for: {growing}"
            )
        elif self.outcome == "exhausted":
            yield f"the fit did not converge in {self.iterations} iterations; see `max_iter`"
        elif self.outcome == "stuck":
            yield "the fit did not converge: no possible step improves it further"

    def _solve(self, sums: Derivatives, factor: InverseFactor) -> tuple[Floats, float]:
        """The Newton step and its decrement.

        The expected information alone converges slowly, or not at all, where it differs from the
        observed one. So the step uses the observed one, made positive definite, if it is accurate.
        """
        direction = whitened = sums.score[self.kept] @ factor.inverse
        correction = sums.hessian_correction
        if correction is not None and factor.condition < _MAX_CONDITION_FOR_CORRECTION:
            relative = factor.inverse.T @ correction[np.ix_(self.kept, self.kept)] @ factor.inverse
            if np.isfinite(relative).all():
                excess, axes = np.linalg.eigh(relative)
                direction = axes @ (whitened @ axes / np.maximum(abs(1 + excess), _MIN_CURVATURE))
        step = np.zeros(len(self.kept))
        step[self.kept] = factor.inverse @ direction
        return step, float(whitened @ whitened)

    def _overshot(self, sums: Derivatives, noise: float) -> bool:
        """Whether the deviance rose, or now climbs at least half as steeply as it was falling."""
        if self.decrement <= noise or not self.iterations:
            return False
        size, slope = abs(self.deviance), self.descent / 2**self.halvings
        slack = 1e-9 * size + np.sqrt(size * noise) + noise + self._flat
        return bool(sums.deviance > self.deviance + slack or sums.score @ self.step < -slope / 2)

    def _outcome(self, sums: Derivatives, decrement: float, noise: float) -> Outcome | None:
        # The likelihood no longer changes, yet the steps hardly shrink and still move some rows.
        if decrement > self.decrement / 10 and sums.movement > 1e-4 * self._mean_weight:
            return "separated"
        unit = self._mean_weight if sums.dispersion is None else sums.dispersion
        is_only_noise = decrement <= 1e-6 * noise or self.decrement / 2 < decrement <= noise
        if is_only_noise or decrement <= _NEGLIGIBLE_DECREMENT * unit:
            return "converged"
        if self.halvings > _MAX_HALVINGS:
            return "converged" if decrement <= 1e-14 * unit else "stuck"
        gain = self.deviance - sums.deviance
        if self.blocked == _MAX_BLOCKED and gain <= _MIN_GAIN_AT_BOUNDARY * unit:
            return "stuck"
        return "exhausted" if self.iterations >= self._max_iter else None
