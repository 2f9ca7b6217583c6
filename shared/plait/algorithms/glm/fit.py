"""Newton's method with step halving, one pass over the rows at a time.

A pass measures the point `beta + step`. If it is worse than `beta`, or impossible, the step is
halved. Otherwise it becomes `beta` and gives the next step. The fit ends at a point whose own step
is negligible, so the covariance is that of the final estimate. A step's size is its decrement,
score' inv(X'WX) score: the fall in deviance that it promises, which can be measured far below the
rounding of the deviance itself. Rank 0 decides for all, so that unlike CPUs cannot disagree.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.glm.factors import Factor, factorize, independent_columns, newton_step
from plait.algorithms.glm.sums import Problem, Sums
from plait.arrays import Floats

Outcome = Literal["converged", "separated", "stuck", "exhausted", "no start"]

_EPSILON = float(np.finfo(float).eps)
_NEGLIGIBLE = 1e-20  # a step of 1e-10 standard errors
_FLAT = 1e-10
_CREEP = 1e-6  # a fall in deviance that is not worth another run at the edge of the range
_BLOCKED = 4
_MAX_HALVINGS = 50


@dataclass
class Progress:
    """All that one pass hands to the next. Coefficients are those of the centred columns."""

    beta: Floats
    step: Floats
    kept: NDArray[np.bool_]
    norms: Floats  # of the columns, at the start
    deviance: float = np.inf
    decrement: float = np.inf
    descent: float = np.inf  # score @ step
    pearson: float = np.nan
    iterations: int = 0
    halvings: int = 0
    needs_qr: bool = False
    blocked: int = 0  # rises with each iteration that meets an impossible mean, else falls
    is_blocked: bool = False
    outcome: Outcome | None = None


class Fit:
    """Call `advance` on all ranks until there is an outcome. Rank 0 then has the `factor`."""

    def __init__(self, problem: Problem, max_iter: int) -> None:
        self.problem, self.max_iter = problem, max_iter
        width = problem.x.shape[1]
        self.progress = Progress(
            problem.flat_start(), np.zeros(width), np.ones(width, bool), np.zeros(width)
        )
        self.factor: Factor | None = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.progress)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state)

    def advance(self) -> None:
        problem, now, group = self.problem, self.progress, self.problem.group
        point = now.beta + now.step if now.iterations else None
        watched = now.step if self._may_be_separated() else None
        sums = problem.measure(point, now.needs_qr, watched)
        with np.errstate(all="ignore"):
            factor = factorize(sums, now.kept) if group.rank == 0 else None
            is_on_trial = not sums.is_factor and sums.is_finite
            if is_on_trial and not group.broadcast(factor and factor.suits_gram):
                sums, factor = problem.measure(point, True, watched), None
            if group.rank == 0:
                if point is None and sums.is_factor:
                    now.kept, factor = independent_columns(sums.information, problem.center), None
                self.factor = factor or factorize(sums, now.kept)
                self._decide(sums, self.factor)
        self.load_state_dict(group.broadcast(self.state_dict()))

    def _decide(self, sums: Sums, factor: Factor) -> None:
        now = self.progress
        step, decrement = newton_step(sums, factor, now.kept)
        is_sound = sums.is_finite and bool(np.isfinite(step).all())
        if not now.iterations:
            # The first step leads from zero. Should it go too far, halving falls back on `beta`.
            now.norms[now.kept], now.needs_qr = factor.norms, not factor.suits_gram
            now.step, now.iterations = step - now.beta, 1
            now.outcome = None if is_sound else "no start"
            return
        noise = self._noise(sums, factor)
        if not is_sound or (now.halvings <= _MAX_HALVINGS and self._overshot(sums, noise)):
            now.outcome = "no start" if now.halvings > _MAX_HALVINGS else None
            now.halvings += 1
            now.is_blocked |= not is_sound
            now.step = now.step / 2 * (now.halvings <= _MAX_HALVINGS)
            return
        now.blocked = min(now.blocked + 1, _BLOCKED) if now.is_blocked else max(now.blocked - 1, 0)
        now.is_blocked = False
        now.outcome = self._outcome(sums, decrement, noise)
        now.beta, now.decrement = now.beta + now.step, decrement
        now.deviance, now.pearson = float(sums.deviance), float(sums.pearson)
        now.descent = float(sums.score @ step)
        now.needs_qr = not factor.suits_gram
        # Along the edge of the range every step needs about as many halvings as the last.
        now.halvings = max(now.halvings - 1, 0) if now.blocked > 1 and not now.outcome else 0
        now.step = step / 2**now.halvings
        now.iterations += now.outcome is None

    def _overshot(self, sums: Sums, noise: float) -> bool:
        """Whether the deviance rose, or now climbs half as steeply as it had fallen."""
        now = self.progress
        if now.decrement <= noise:
            return False
        slack = 1e-9 * abs(now.deviance) + np.sqrt(abs(now.deviance) * noise) + noise + self._flat()
        promised = now.descent / 2**now.halvings
        return bool(sums.deviance > now.deviance + slack or sums.score @ now.step < -promised / 2)

    def _outcome(self, sums: Sums, decrement: float, noise: float) -> Outcome | None:
        now, problem = self.progress, self.problem
        unit = problem.weight / problem.rows
        is_slow = decrement > now.decrement / 10
        # The likelihood no longer changes, yet the steps still move some rows, and hardly shrink.
        if is_slow and sums.moved > 1e-4 * unit:
            return "separated"
        dispersion = sums.deviance / problem.rows if problem.family.has_dispersion else unit
        if decrement <= max(_NEGLIGIBLE * dispersion, 1e-6 * noise):
            return "converged"
        if now.decrement / 2 < decrement <= noise:
            return "converged"
        if now.halvings > _MAX_HALVINGS:
            return "converged" if decrement <= 1e-14 * dispersion else "stuck"
        if now.blocked == _BLOCKED and now.deviance - sums.deviance <= _CREEP * dispersion:
            return "stuck"
        return "exhausted" if now.iterations >= self.max_iter else None

    def _noise(self, sums: Sums, factor: Factor) -> float:
        """A generous bound on the decrement that rounding alone can produce."""
        now = self.progress
        terms = np.abs(now.beta + now.step)[now.kept] @ factor.norms
        return float((4 * _EPSILON) ** 2 * (terms**2 + factor.condition**2 * abs(sums.deviance)))

    def _flat(self) -> float:
        problem = self.problem
        return 0.0 if problem.family.has_dispersion else _FLAT * problem.weight / problem.rows

    def _may_be_separated(self) -> bool:
        return self.problem.link.has_tail and self.progress.decrement < self._flat()
