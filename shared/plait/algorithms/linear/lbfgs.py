"""L-BFGS for a smooth convex function plus an L1 penalty. It does no I/O.

The caller evaluates the smooth part at `trial` and calls `tell`, until there is an `outcome`.

Within one orthant the L1 penalty is linear. So a step keeps to an orthant, and an entry that would
change its sign stops at exactly zero. It stays there while the penalty outweighs its gradient.
The line search brackets a step that meets the weak Wolfe conditions.
"""

from typing import Any, Literal

import numpy as np

from plait.arrays import Floats

Outcome = Literal["converged", "stuck"] | None

_ARMIJO, _CURVATURE_CONDITION = 1e-4, 0.9
_MAX_TRIALS = 50
# Values this close are equal to rounding, and then only slopes can judge a step.
_NOISE = 1e-13
# A long, flat valley has a small gradient too, so several steps must also have gained nothing.
_CALM_STEPS, _NEGLIGIBLE = 3, 1e-7
_HISTORY_CELLS = 1 << 22


class Lbfgs:
    """Checkpoints store the attributes by name."""

    def __init__(self, l1: Floats, tolerance: float, unit: float) -> None:
        """`l1` has each entry's weight in the penalty, and `unit` is a gradient's usual size."""
        self._l1, self._tolerance, self._least_slope = l1, tolerance, tolerance * unit
        self._memory = int(np.clip(_HISTORY_CELLS // len(l1), 8, 60))
        self.point = self.trial = self._gradient = self._direction = np.zeros(len(l1))
        self._pairs: list[tuple[Floats, Floats]] = []
        self.iterations = 0
        self.restart()

    def restart(self) -> None:
        """Go on from the same point, with a function that has changed a little."""
        self.trial, self.value = self.point, np.inf
        self.outcome: Outcome = None
        # Whether the gradient is within tolerance, and for how many steps the gain was too.
        self._is_level, self._calm_steps = False, 0
        # The line search's step, and the longest too short and shortest too long so far.
        self._step, self._short, self._long, self._trials = 0.0, 0.0, np.inf, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_l1"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def tell(self, smooth: float, gradient: Floats) -> None:
        """Take the smooth part's value and gradient at `trial`."""
        value = smooth + float(self._l1 @ np.abs(self.trial))
        if not self._step:
            self._move(value, gradient)
            return
        moved = self.trial - self.point
        predicted = float(self._subgradient(self.point, self._gradient) @ moved)
        orthant = np.sign(np.where(self.point != 0, self.point, self._direction))
        slopes = (gradient + self._l1 * orthant) * moved
        is_lower = value <= self.value + _ARMIJO * predicted or (
            value <= self.value + _NOISE * abs(self.value) and slopes.sum() <= -0.8 * predicted
        )
        self._trials += 1
        has_trials_left = self._trials < _MAX_TRIALS
        if not (predicted < 0 and is_lower):
            self._long = self._step
        elif has_trials_left and slopes[self.trial != 0].sum() < _CURVATURE_CONDITION * predicted:
            self._short = self._step
        else:
            self._pairs = [*self._pairs, (moved, gradient - self._gradient)][-self._memory :]
            self.iterations += 1
            self._move(value, gradient)
            return
        if self._is_level and (not has_trials_left or (self._long < np.inf and self._trials > 10)):
            self.trial, self.outcome = self.point, "converged"
        elif has_trials_left:
            self._try(self._next_step(value, predicted))
        elif self._pairs:
            self._pairs = []
            self._choose_direction()
        else:
            self.trial, self.outcome = self.point, "stuck"

    def _subgradient(self, point: Floats, gradient: Floats) -> Floats:
        """The shortest subgradient of the whole function, which is zero at its minimum."""
        at_zero = gradient - np.clip(gradient, -self._l1, self._l1)
        return np.where(point == 0, at_zero, gradient + self._l1 * np.sign(point))

    def _move(self, value: float, gradient: Floats) -> None:
        gain = self.value - value
        self.point, self.value, self._gradient = self.trial, value, gradient
        slope = float(np.abs(self._subgradient(self.point, gradient)).max())
        self._is_level = slope <= self._least_slope
        is_calm = self._is_level and gain <= self._tolerance * value
        self._calm_steps = self._calm_steps + 1 if is_calm else 0
        if self._calm_steps == _CALM_STEPS or slope <= _NEGLIGIBLE * self._least_slope:
            self.outcome = "converged"
        else:
            self._choose_direction()

    def _choose_direction(self) -> None:
        subgradient = self._subgradient(self.point, self._gradient)
        is_held = (self.point == 0) & (self._l1 > 0)
        is_free = ~is_held | (subgradient != 0)
        free = slice(None) if is_free.all() else np.flatnonzero(is_free)
        direction = np.zeros(len(subgradient))
        direction[free] = _two_loop(
            -subgradient[free], [(s[free], y[free]) for s, y in self._pairs]
        )
        direction[is_held & (direction * subgradient > 0)] = 0
        self._direction = direction
        self._short, self._long, self._trials = 0.0, np.inf, 0
        self._try(1.0)

    def _zeros_at(self) -> Floats:
        """The step at which each penalised entry reaches zero."""
        is_closing = (np.sign(self.point) * self._direction < 0) & (self._l1 > 0)
        never = np.full(len(self.point), np.inf)
        return np.asarray(np.divide(-self.point, self._direction, out=never, where=is_closing))

    def _try(self, step: float) -> None:
        self._step = step
        self.trial = np.where(self._zeros_at() <= step, 0, self.point + step * self._direction)

    def _next_step(self, value: float, predicted: float) -> float:
        if self._long == np.inf:
            return 4 * self._step
        if self._short:
            return (self._short + self._long) / 2
        excess = value - self.value - predicted
        share = -predicted / (2 * excess) if 0 < excess < np.inf else 0.1
        step = self._step * min(max(share, 0.1), 0.5)
        # If every step stopped short of the first zero, that entry would never reach it.
        first = float(self._zeros_at().min())
        return first if step < first < self._step else step


def _two_loop(vector: Floats, pairs: list[tuple[Floats, Floats]]) -> Floats:
    """Multiply by the inverse Hessian, estimated from pairs of a step and its gradient change."""
    used = []
    for s, y in reversed(pairs):
        if (curvature := s @ y) > 1e-10 * np.sqrt((s @ s) * (y @ y)):
            share = (s @ vector) / curvature
            vector -= share * y
            used.append((s, y, curvature, share))
    if used:
        _, y, curvature, _ = used[0]
        vector *= curvature / (y @ y)
    for s, y, curvature, share in reversed(used):
        vector += (share - (y @ vector) / curvature) * s
    return vector
