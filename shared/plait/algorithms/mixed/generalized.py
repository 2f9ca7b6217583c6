"""Maximises a generalised mixed model's likelihood by Newton's method.

The model without groups is fitted first. It gives the start, shows separation, and is the answer if
the groups' variance turns out to be zero. The likelihood is even in sigma, so that zero is an
ordinary stationary point and needs no bound.
"""

from itertools import compress
from typing import Any

import numpy as np

from plait.algorithms.common.information import InverseFactor, factorize
from plait.algorithms.common.newton import Derivatives, Newton
from plait.algorithms.mixed.fit import Estimates
from plait.algorithms.mixed.likelihood import Likelihood
from plait.arrays import Floats
from plait.errors import DataError
from plait.fields import listed

_FIRST_SIGMA = 0.7
_ZERO_SIGMA = 1e-7
_MAX_STEP = 3.0  # in the linear predictor of a typical row
_PLAIN_ITERATIONS = 100
_VANISHED = 1e-11  # the least information as a share of the most


class GeneralizedFit:
    """Collective. `plain` holds the finished fit without groups."""

    def __init__(self, likelihood: Likelihood, names: list[str], max_iter: int) -> None:
        self._likelihood, self._names, self._max_iter = likelihood, names, max_iter
        self._sample = sample = likelihood.sample
        level = likelihood.family.link(sample.mean_y) - sample.mean_offset
        start = np.zeros(sample.x.shape[1])
        start[0] = level / sample.restore(np.eye(len(start)))[0, 0] if sample.has_intercept else 0
        self.newton = self._newton(start, _PLAIN_ITERATIONS)
        self.plain: dict[str, Any] | None = None
        self.root: Floats = np.zeros((0, 0))

    def _newton(self, start: Floats, max_iter: int) -> Newton:
        return Newton(start, max_iter, self._sample.weight / self._sample.rows)

    @property
    def is_done(self) -> bool:
        return self.newton.outcome is not None

    def state_dict(self) -> dict[str, Any]:
        return {"newton": self.newton.state_dict(), "plain": self.plain, "root": self.root}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.plain, self.root = state["plain"], state["root"]
        if self.plain:
            self.newton = self._newton(np.zeros(0), self._max_iter)
        self.newton.load_state_dict(state["newton"])

    def advance(self) -> None:
        newton, model, width = self.newton, self._likelihood, len(self.newton.beta)
        value, score, hessian = (model.with_groups if self.plain else model.without_groups)(
            newton.trial
        )
        totals = self._sample.table.sum(np.concatenate([[value], score, hessian.ravel()]))
        information = -totals[1 + width :].reshape(width, width)
        step = newton.suspect_step  # The columns are orthonormal, so its length is its movement.
        movement = 0.0 if step is None else self._sample.weight * float(step @ step)
        sums = Derivatives(-2 * totals[0], totals[1 : 1 + width], movement)
        factor, is_concave = _positive_factor(information)
        if newton.update(sums, factor):
            self.root = factor.inverse if is_concave else np.full_like(information, np.nan)
            if not self.plain:
                self._refuse_separation(information)
            # Far from the maximum the curvature can be near zero, and the step far too long.
            longest = max(_MAX_STEP, float(np.linalg.norm(newton.beta)))
            if (excess := np.linalg.norm(newton.step) / longest) > 1:
                newton.step, newton.descent = newton.step / excess, float(newton.descent / excess)
        if newton.outcome == "no start":
            raise DataError("the likelihood overflows; rescale the offset, or take its logarithm")
        if newton.outcome and not self.plain:
            if newton.outcome != "converged":
                raise DataError(
                    "the model does not converge even without its groups; fit it with `glm` to "
                    "see which terms are at fault"
                )
            self.plain = {"beta": newton.beta, "root": self.root, "deviance": newton.deviance}
            self.newton = self._newton(np.append(newton.beta, _FIRST_SIGMA), self._max_iter)

    def _refuse_separation(self, information: Floats) -> None:
        sizes, axes = np.linalg.eigh(information)
        if self.newton.outcome == "separated" or sizes[0] < _VANISHED * sizes[-1]:
            step = self.newton.step if self.newton.outcome == "separated" else axes[:, 0]
            growing = listed(list(compress(self._names, self._sample.growing(step))))
            raise DataError(
                "separation: some rows are predicted perfectly, so no finite estimate exists for: "
                f"{growing}; leave such a term out, or merge its levels"
            )

    def estimates(self) -> Estimates:
        newton, plain, sample = self.newton, self.plain, self._sample
        assert plain is not None
        converged, sigma = newton.outcome == "converged", abs(float(newton.beta[-1]))
        beta, root, deviance = newton.beta[:-1], self.root[:-1], newton.deviance
        if converged and (sigma < _ZERO_SIGMA or deviance >= plain["deviance"]):
            beta, root, deviance, sigma = plain["beta"], plain["root"], plain["deviance"], 0.0
        coefficients, root = sample.restore(beta), sample.restore(root)
        return Estimates(
            coefficients,
            root,
            sigma**2,
            None,
            deviance,
            plain["deviance"],
            newton.iterations,
            converged,
        )


def _positive_factor(information: Floats) -> tuple[InverseFactor, bool]:
    """The factor, and whether it is the true one. Negative curvature is turned positive."""
    everything = np.ones(len(information), bool)
    factor = factorize(information, everything)
    if np.isfinite(factor.inverse).all() or not np.isfinite(information).all():
        return factor, True
    sizes, axes = np.linalg.eigh(information)
    sizes = np.maximum(abs(sizes), _VANISHED * abs(sizes).max())
    return factorize((axes * sizes) @ axes.T, everything), False
