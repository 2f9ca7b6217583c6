"""Checks of a finished fit. Each failed check becomes a warning that says what to do."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from plait.algorithms.glm.fit import GlmFit, Likelihood
from plait.algorithms.glm.params import GlmParams
from plait.arrays import Floats, Mask
from plait.federation import Encoding

_ROUNDING = 4 * np.finfo(float).eps
# Overdispersion is reported if it is both large and unlikely to be chance.
_MAX_DISPERSION, _DISPERSION_P_VALUE = 1.5, 0.01


def pool_flags(params: GlmParams, fit: GlmFit) -> Mask:
    """Collective. Whether any row has each of the four properties that `Diagnostics` warns of."""
    model, y, weights = fit.likelihood, fit.likelihood.y, fit.likelihood.weights
    is_binary = (y == 0) | (y == 1)
    counts, repeats = np.zeros((2, 1), bool)
    if params.family == "binomial":
        counts, repeats = ~is_binary & _is_fraction(y * weights), _is_fraction(weights)
    elif params.family in (
        "poisson",
        "negative_binomial",
    ):  # a rate may have any exposure as its weight
        counts, repeats = _is_fraction(y), _is_fraction(weights) & _is_fraction(y * weights)
    is_bounded = params.family != "gaussian" and params.chosen_link in ("identity", "sqrt")
    is_bounded |= params.is_binomial and params.chosen_link == "log"
    at_boundary = is_bounded and _touches_boundary(model, fit.newton.beta)
    flags = np.array([not is_binary.all(), counts.any(), repeats.any(), at_boundary])
    return model.task.data.any(flags)


class Diagnostics:
    """Facts about the pooled rows and the fit. Every rank must create it, since it communicates."""

    def __init__(self, params: GlmParams, fit: GlmFit, flags: Mask) -> None:
        self._params, self._fit, model = params, fit, fit.likelihood
        y, weights = model.y + model.y_center, model.weights
        self.df = model.rows - int(fit.newton.kept.sum())
        self.null_deviance = model.null_deviance()
        self._is_count, self._fractional_counts, self._fractional_weights, self._at_boundary = flags
        # The sum of squared residuals that rounding the response can cause by itself.
        self._noise = 0.0
        if params.has_dispersion:
            sizes = y if params.is_quasi else (y / model.family.spread(y, 1 - y)) ** 2
            size = model.task.data.sum(weights @ sizes)
            self._noise = float(_ROUNDING**2 * size) if np.isfinite(size) else 0.0

    @property
    def is_exact(self) -> bool:
        """Whether the dispersion is estimated from residuals that are only rounding error."""
        fit = self._fit
        size = np.abs(fit.newton.beta[fit.newton.kept]) @ fit.factor.norms
        noise = self._noise + (2 * _ROUNDING * size) ** 2
        return self._params.has_dispersion and bool(fit.pearson <= noise < np.inf)

    @property
    def r_squared(self) -> float:
        """NaN if the null model leaves nothing to explain."""
        is_constant = self.null_deviance <= self._noise
        return np.nan if is_constant else 1 - self._fit.newton.deviance / self.null_deviance

    def warnings(self, names: list[str]) -> Iterator[str]:
        model = self._fit.likelihood
        yield from self._fit.newton.warnings(names, self._fit.last_step())
        if self._at_boundary:
            yield "a fitted mean lies on the edge of its range, so the errors are unreliable"
        if not self._params.has_dispersion:
            yield from self._about_counts()
        elif not self.df:
            yield "there are as many parameters as rows, so there are no standard errors"
        elif self.is_exact:
            yield "the model fits every row exactly, to rounding, so there are no tests and no AIC"
        if model.is_linear and self.null_deviance <= self._noise:
            yield "the response does not vary, to rounding, so there is no R-squared"

    def _about_counts(self) -> Iterator[str]:
        """These families' own standard errors are right only if the data are true counts."""
        model, family = self._fit.likelihood, self._params.family
        if self._params.chosen_se != "model":
            return
        if self._fractional_counts:
            yield f"some counts are not whole numbers, as a {family} model expects"
        if self._fractional_weights:
            yield (
                f"some weights are not whole numbers: a {family} model counts a weight as that "
                "many observations, so with sampling or inverse-probability weights the standard "
                "errors, p-values and intervals are wrong; set `se: HC1`"
            )
        # A 0/1 response cannot show overdispersion.
        if family == "negative_binomial" or not (self._is_count and self.df):
            return
        df = expected = float(self.df)
        if family == "poisson" and not self._fractional_counts:  # the weights repeat rows
            df = df if self._fractional_weights else df + model.weight - model.rows
            expected = df * model.weight / model.rows if self._fractional_weights else df
        dispersion = self._fit.pearson / expected
        if dispersion > _MAX_DISPERSION and chdtrc(df, dispersion * df) < _DISPERSION_P_VALUE:
            yield (
                f"overdispersion: the Pearson dispersion is {dispersion:.3g}, and a {family} model "
                f"assumes 1, so the standard errors are about {np.sqrt(dispersion):.2g} times "
                f"too small; look for a missing term or offset, or use the family quasi{family}"
            )


def single_levels(encoding: Encoding) -> Iterator[str]:
    for v in encoding.variables:
        if len(v.levels or ()) == 1:
            yield f"{v.name!r} has only one level in the rows used, so nothing to contrast"


def _is_fraction(values: Floats) -> Mask:
    """Allows for the digits that a file loses when it stores a proportion."""
    blocks = np.array_split(values, len(values) // 65_536 + 1)  # to keep temporaries small
    return np.concatenate(
        [np.abs(block - np.round(block)) > 1e-3 * np.minimum(np.abs(block), 1) for block in blocks]
    )


def _touches_boundary(model: Likelihood, beta: Floats) -> bool:
    """Whether some fitted mean here has all but reached a limit of what the family allows."""
    eta = model.linear_predictor(beta)
    margin = 1e-7 * np.abs(model.link.forward(model.mean_y))
    nudged = [model.family.spread(*model.link.inverse(eta + d)[:2]) for d in (-margin, margin)]
    return not (np.array(nudged) > 0).all()
