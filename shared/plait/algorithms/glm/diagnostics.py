"""Checks of a finished fit. Each failed check becomes a warning that says what to do."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from scipy.special import chdtrc

from plait.algorithms.glm.fit import Fit
from plait.algorithms.glm.params import GlmParams
from plait.arrays import Floats, Mask
from plait.federation import DesignMatrix
from plait.spec.strict import listed

_ROUNDING = 4 * np.finfo(float).eps
# Overdispersion is reported if it is both large and unlikely to be chance.
_MAX_DISPERSION, _DISPERSION_P_VALUE = 1.5, 0.01


class Diagnostics:
    """Facts about the pooled rows and the fit. Every rank must create it, since it communicates."""

    def __init__(self, params: GlmParams, design: DesignMatrix, fit: Fit) -> None:
        assert design.label is not None
        self._params, self._design, self._fit = params, design, fit
        problem, now, y = fit.problem, fit.progress, design.label
        family, weights = problem.family, problem.weights

        is_binary = (y == 0) | (y == 1)
        if params.family == "binomial":
            odd_counts, odd_weights = ~is_binary & _is_fraction(y * weights), _is_fraction(weights)
        else:  # A rate may have any exposure as its weight.
            odd_counts = _is_fraction(y)
            odd_weights = _is_fraction(weights) & _is_fraction(y * weights)
        flags = [not is_binary.all(), odd_counts.any(), odd_weights.any()]
        size = weights @ (y / family.spread(y, 1 - y)) ** 2 if family.has_dispersion else 0
        *flags, size = problem.group.all_reduce(np.array([*flags, size], float))
        self.is_binary, self._odd_counts, self._odd_weights = not flags[0], flags[1], flags[2]

        is_bounded = params.family != "gaussian" and params.chosen_link in ("identity", "sqrt")
        is_bounded |= (params.family, params.chosen_link) == ("binomial", "log")
        self._at_boundary = is_bounded and problem.touches_boundary(now.beta)

        self.df = problem.rows - int(now.kept.sum())
        # The sum of squared residuals that rounding the response can cause by itself.
        self._noise = float(_ROUNDING**2 * size) if np.isfinite(size) else 0.0

    @property
    def is_exact(self) -> bool:
        """Whether the dispersion is estimated from residuals that are only rounding error."""
        fit, now = self._fit, self._fit.progress
        assert fit.factor is not None
        terms = np.abs(now.beta[now.kept]) @ fit.factor.norms
        noise = self._noise + (2 * _ROUNDING * terms) ** 2
        return fit.problem.family.has_dispersion and bool(now.pearson <= noise < np.inf)

    def r_squared(self, null_deviance: float) -> float:
        """NaN if the null model leaves nothing to explain."""
        if null_deviance <= self._noise:
            return np.nan
        return 1 - self._fit.progress.deviance / null_deviance

    def warnings(self, null_deviance: float) -> Iterator[str]:
        yield from self._about_terms()
        yield from self._design.warnings
        if self._at_boundary:
            yield "a fitted mean lies on the edge of its range, so the errors are unreliable"
        problem = self._fit.problem
        if not problem.family.has_dispersion:
            yield from self._about_counts()
            return
        if not self.df:
            yield "there are as many parameters as rows, so there are no standard errors"
        elif self.is_exact:
            yield "the model fits every row exactly, to rounding, so there are no tests and no AIC"
        if problem.is_linear and null_deviance <= self._noise:
            yield "the response does not vary, to rounding, so there is no R-squared"

    def _about_terms(self) -> Iterator[str]:
        now, names = self._fit.progress, self._design.names
        if not now.kept.all():
            aliased = listed(list(compress(names, ~now.kept)))
            yield f"aliased, being collinear with earlier terms, and so not estimated: {aliased}"
        if now.outcome == "separated":
            step = now.step.copy()
            step[0] -= self._fit.problem.center @ step
            pull = np.abs(step) * now.norms
            growing = listed(list(compress(names, pull > 1e-4 * pull.max())))
            yield (
                "separation: some rows are predicted perfectly, so no finite estimate exists and "
                f"the numbers mean nothing for: {growing}"
            )
        elif now.outcome == "exhausted":
            yield f"the fit did not converge in {now.iterations} iterations; see `max_iter`"
        elif now.outcome == "stuck":
            yield "the fit did not converge: no possible step improves it further"
        for v in self._design.encoding.variables:
            if len(v.levels or ()) == 1:
                yield f"{v.name!r} has only one level in the rows used, so nothing to contrast"

    def _about_counts(self) -> Iterator[str]:
        """The standard errors of these families are right only if the data are true counts."""
        problem, family = self._fit.problem, self._params.family
        if self._odd_counts:
            yield f"some counts are not whole numbers, as a {family} model expects"
        if self._odd_weights:
            yield (
                f"some weights are not whole numbers: a {family} model counts a weight as that "
                "many observations, so with sampling or inverse-probability weights the standard "
                "errors, p-values and intervals are wrong"
            )
        if self.is_binary or not self.df:  # a 0/1 response cannot show overdispersion
            return
        df = expected = float(self.df)
        if family == "poisson" and not self._odd_counts:  # the weights repeat rows
            df = df if self._odd_weights else df + problem.weight - problem.rows
            expected = df * problem.weight / problem.rows if self._odd_weights else df
        dispersion = self._fit.progress.pearson / expected
        if dispersion > _MAX_DISPERSION and chdtrc(df, dispersion * df) < _DISPERSION_P_VALUE:
            yield (
                f"overdispersion: the Pearson dispersion is {dispersion:.3g}, and a {family} model "
                f"assumes 1, so the standard errors are about {np.sqrt(dispersion):.2g} times "
                "too small; look for a missing term or offset, or widen the intervals by that much"
            )


def _is_fraction(values: Floats) -> Mask:
    """Allows for the digits that a file loses when it stores a proportion."""
    return np.abs(values - np.round(values)) > 1e-3 * np.minimum(np.abs(values), 1)
