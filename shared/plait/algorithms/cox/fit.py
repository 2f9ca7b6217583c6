"""Maximises a partial likelihood, with one pass over the rows in each step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait import Task
from plait.algorithms.common.information import InverseFactor, factorize
from plait.algorithms.common.newton import Derivatives, Newton
from plait.algorithms.common.wald import covariance_from
from plait.algorithms.cox.likelihood import Evaluation, PartialLikelihood
from plait.arrays import Floats, Mask
from plait.errors import DataError

# Shares of a column's sum of squares.
_ALIASED, _CONFOUNDED = 1e-11, 1e-12
# A coefficient is on its way to infinity if its variance has grown this much since the start. The
# lower figure is for a fit that could go no further, as when exp(x @ beta) overflows.
_MONOTONE_GROWTH, _GROWTH_IF_STUCK = 1e6, 1e2
_FLAT_DECREMENT = 1e-9


class CoxFit:
    """Call `advance` on all ranks until it gives what `conclude` makes of the finished fit.

    Only the columns in `wanted` get a coefficient. Rank 0 decides each step, since other CPUs could
    round their way to another.
    """

    at: Evaluation
    factor: InverseFactor

    def __init__(
        self,
        task: Task,
        model: PartialLikelihood,
        wanted: Mask,
        mean_weight: float,
        max_iter: int,
        conclude: Callable[["CoxFit"], Any],
    ) -> None:
        self._task, self._conclude, self._mean_weight = task, conclude, mean_weight
        self.model, self.newton = model, Newton(np.zeros(len(wanted)), max_iter, mean_weight)
        self.newton.kept = wanted.copy()
        self.null_deviance, self._first_variances = np.nan, np.zeros(len(wanted))
        self.infinite, self.confounded = np.zeros((2, len(wanted)), bool)

    def state_dict(self) -> dict[str, Any]:
        names = ("null_deviance", "_first_variances", "infinite", "confounded")
        return {"newton": self.newton.state_dict()} | {name: vars(self)[name] for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.newton.load_state_dict(state.pop("newton"))
        vars(self).update(state)

    def advance(self) -> Any:
        data, newton, width = self._task.data, self.newton, len(self.newton.beta)
        at = Evaluation(self.model, newton.trial)
        score, squares, of_means = at.derivatives()
        deviance = np.array([-2 * at.log_likelihood])
        own = [deviance, score, squares.diagonal(), (squares - of_means).ravel()]
        totals = np.split(data.sum(np.concatenate(own)), [1, 1 + width, 1 + 2 * width])
        sums, information = Derivatives(totals[0][0], totals[1]), totals[3].reshape(width, width)
        if not (newton.iterations or (sums.is_finite and np.isfinite(information).all())):
            raise DataError(
                "a term, a weight or an offset is too large to compute with; rescale it"
            )
        if self._task.rank == 0:
            if not newton.iterations:
                self._start(sums, information, totals[2])
            self._update(sums, factorize(information, newton.kept))
        self.load_state_dict(data.broadcast("the next coefficients to try", self.state_dict()))
        if not newton.outcome:
            self._task.report(log_likelihood=-newton.deviance / 2)
            return None
        self.at, self.factor = at, factorize(information, newton.kept)
        return self._conclude(self)

    def _start(self, sums: Derivatives, information: Floats, squares: Floats) -> None:
        """Drop the columns that earlier ones or the strata explain, by Gaussian elimination."""
        wanted, rest = self.newton.kept.copy(), information.copy()
        kept = self.newton.kept
        for column in np.flatnonzero(wanted):
            if rest[column, column] > _ALIASED * squares[column]:
                later = slice(column + 1, None)
                rest[later, later] -= np.outer(
                    rest[later, column] / rest[column, column], rest[column, later]
                )
            else:
                kept[column] = False
        covariance = covariance_from(factorize(information, kept).inverse, kept)
        self.null_deviance, self._first_variances = sums.deviance, covariance.diagonal().copy()
        aliased = wanted & ~kept
        weights = covariance[np.ix_(kept, kept)] @ information[np.ix_(kept, aliased)]
        explained = weights**2 * information.diagonal()[kept, None]
        self.confounded[kept] = (explained > _CONFOUNDED * squares[aliased]).any(axis=1)

    def _update(self, sums: Derivatives, factor: InverseFactor) -> None:
        newton = self.newton
        if not newton.update(sums, factor):
            return
        growth = covariance_from(factor.inverse, newton.kept).diagonal() / self._first_variances
        is_stuck = newton.outcome == "stuck"
        if newton.outcome or newton.decrement < _FLAT_DECREMENT * self._mean_weight:
            self.infinite = growth > (_GROWTH_IF_STUCK if is_stuck else _MONOTONE_GROWTH)
            if self.infinite.any():
                newton.outcome = "separated"
