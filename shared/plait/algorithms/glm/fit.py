"""Fits a generalised linear model, with one pass over the rows in each Newton iteration.

A pass sums the deviance, the score and the information. It takes the rows a strip at a time, so the
only copy of the matrix is the strip in the CPU's cache. With an intercept, the other columns are
centred on the way, which removes most ill-conditioning. Coefficients are then those of the centred
columns until `GlmFit.estimates` converts them.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from plait import Task
from plait.algorithms.common.information import (
    InverseFactor,
    factorize,
    independent_columns,
)
from plait.algorithms.common.newton import Derivatives, Newton
from plait.algorithms.common.wald import covariance_from
from plait.algorithms.glm.families import FAMILIES, Family, LinkFunction
from plait.arrays import Floats, Mask, strips, triangular
from plait.errors import MismatchError

T = TypeVar("T")

_NULL_ITERATIONS = 100
# With fewer rows, compiling takes longer than it saves. With other widths, BLAS is as quick.
_MIN_ROWS_TO_COMPILE, _WIDTHS_TO_COMPILE = 100_000, range(8, 129)


@dataclass
class Likelihood:
    """A model and this task's rows. All ranks create it, and call its methods, together."""

    task: Task
    family: Family
    link: LinkFunction
    x: Floats
    y: Floats
    weights: Floats
    offset: Floats
    has_intercept: bool
    has_offset: bool

    def __post_init__(self) -> None:
        weights = self.weights
        own = [len(weights), weights.sum(), weights @ self.y, weights @ self.offset]
        constant = self.family.constant(self.y, weights)
        totals = self.task.data.sum(np.concatenate([own, weights @ self.x, [constant]]))
        totals, self.constant = totals[:-1], float(totals[-1])
        self.known_null_deviance: float | None = None
        self.rows, self.weight = int(totals[0]), float(totals[1])
        self.mean_y, self.mean_offset = map(float, totals[2:4] / self.weight)
        self.center: Floats = totals[4:] / self.weight * self.has_intercept
        self.center[:1] = 0
        self.is_canonical = self.family.is_canonical(self.link)
        self.is_linear = self.is_canonical and self.family is FAMILIES["gaussian"]
        # A linear model's response is centred too, or one far from zero would round the residuals.
        self.y_center = self.mean_y if self.is_linear and self.has_intercept else 0.0
        if self.y_center:
            self.y, self.mean_y = self.y - self.y_center, 0.0

    def start(self) -> Floats:
        """Coefficients that give every row about the mean response."""
        beta = np.zeros(self.x.shape[1])
        beta[: int(self.has_intercept)] = self.link.forward(self.mean_y) - self.mean_offset
        return np.nan_to_num(beta, nan=0, posinf=300, neginf=-300)

    def evaluate(
        self, beta: Floats | None, use_qr: bool = False, suspect_step: Floats | None = None
    ) -> tuple[Derivatives, Floats, float]:
        """The pooled derivatives, information and Pearson statistic at `beta`.

        The information is X'WX or, with `use_qr`, its triangular factor. Without `beta`, each
        row's mean is taken from its own response, and one step from zero gives a first guess.
        """
        parts, r = self._own_sums(beta, use_qr, suspect_step)
        scalars, score, correction, gram = parts
        # Where the null model needs no fit, its deviance shares the first pass's round trips.
        has_null = beta is None and not self.y_center and not self._null_needs_fit
        null = self._own_null_deviance() if has_null else np.zeros(0)
        parts.append(null)
        totals = self.task.data.sum(np.concatenate([part.ravel() for part in parts]))
        pieces = np.split(totals, np.cumsum([part.size for part in parts[:-1]]))
        for part, piece in zip(parts, pieces, strict=True):
            part[...] = piece.reshape(part.shape)
        if has_null:
            self.known_null_deviance = float(null[0])
        deviance, pearson, movement = scalars
        dispersion = deviance / self.rows if self.family.has_dispersion else None
        has_correction = not (self.is_canonical or beta is None)
        sums = Derivatives(
            deviance, score, movement, correction if has_correction else None, dispersion
        )
        return sums, self.task.data.factor(r) if use_qr else gram, float(pearson)

    def _own_sums(
        self, beta: Floats | None, use_qr: bool = False, suspect_step: Floats | None = None
    ) -> tuple[list[Floats], Floats]:
        """This task's terms of what `evaluate` adds up, and its triangular factor."""
        width, has_correction = self.x.shape[1], not (self.is_canonical or beta is None)
        scalars, score, r = np.zeros(3), np.zeros(width), np.zeros((0, width))
        gram = np.zeros((0 if use_qr else width, width))
        correction = np.zeros((width if has_correction else 0, width))
        is_tall = len(self.x) >= _MIN_ROWS_TO_COMPILE and width in _WIDTHS_TO_COMPILE
        if is_tall and self.x.flags.f_contiguous and not (use_qr or has_correction):
            return self._compiled_sums(beta, suspect_step), r
        for strip in strips(*self.x.shape):
            x, weights = np.subtract(self.x[strip], self.center, order="F"), self.weights[strip]
            root, residual, losses, excess = self._rows(strip, None if beta is None else x @ beta)
            moved = 0 if suspect_step is None else weights @ (x @ suspect_step) ** 2
            scalars += np.array([weights @ losses, residual @ residual, moved])
            x *= root[:, None]
            score += residual @ x
            if use_qr:
                r = triangular(np.vstack([r, x]))
            else:
                gram += x.T @ x
            if excess is not None:
                correction += x.T @ (x * excess[:, None])
        return [scalars, score, correction, gram], r

    def _compiled_sums(self, beta: Floats | None, suspect_step: Floats | None) -> list[Floats]:
        """The same terms in half the time, where neither QR nor a correction is needed."""
        from plait.algorithms.glm import kernels  # Numba is slow to import.

        columns, (rows, width) = self.x.T, self.x.shape
        scalars, products = np.zeros(3), np.zeros((width + 1, width + 1))
        for begin in range(0, rows, kernels.STRIP_ROWS):
            strip = slice(begin, min(begin + kernels.STRIP_ROWS, rows))
            times = partial(kernels.times, columns, begin, strip.stop, self.center)
            root, residual, losses, _ = self._rows(strip, None if beta is None else times(beta))
            weights = self.weights[strip]
            moved = 0 if suspect_step is None else weights @ times(suspect_step) ** 2
            scalars += np.array([weights @ losses, residual @ residual, moved])
            products += kernels.cross_products(columns, begin, self.center, root, residual)
        gram = np.tril(products[:-1, :-1])
        return [scalars, products[-1, :-1], np.zeros((0, width)), gram + np.tril(gram, -1).T]

    @property
    def _null_needs_fit(self) -> bool:
        return self.has_intercept and self.has_offset

    def _own_null_deviance(self) -> Floats:
        null, width = copy(self), int(self.has_intercept)
        null.x, null.center = self.x[:, :width], self.center[:width]
        return null._own_sums(null.start())[0][0][:1]

    def null_deviance(self) -> float:
        """The deviance of the model that has only the intercept and the offset."""
        if self.known_null_deviance is not None:
            return self.known_null_deviance
        null = replace(self, x=self.x[:, : int(self.has_intercept)])
        if not self._null_needs_fit:
            return float(null.evaluate(null.start())[0].deviance)
        fit = GlmFit(null, _NULL_ITERATIONS)
        while fit.advance(lambda: self.task.data.any([False])) is None:
            pass
        return fit.newton.deviance if fit.newton.outcome == "converged" else np.nan

    def weighted_rows(self, beta: Floats, kept: Mask) -> Iterator[tuple[Floats, Floats]]:
        """Strips of the centred rows, times their working weights' roots, with their residuals.

        The product of the two is each row's score.
        """
        for strip in strips(*self.x.shape):
            x = self.x[strip] - self.center
            root, residual, _, _ = self._rows(strip, x @ beta)
            yield x[:, kept] * root[:, None], residual

    def linear_predictor(self, beta: Floats) -> Floats:
        return np.asarray(self.x @ beta - self.center @ beta + self.offset)

    def _rows(
        self, strip: slice, linear: Floats | None
    ) -> tuple[Floats, Floats, Floats, Floats | None]:
        """For each row: the signed root of its working weight, its Pearson residual, its deviance,
        and the share by which its observed information exceeds the expected."""
        y, family, offset = self.y[strip], self.family, self.offset[strip]
        eta = self.link.forward(family.start(y, self.mean_y)) if linear is None else linear + offset
        mean, rest, slope = self.link.inverse(eta)
        spread = family.spread(mean, rest)
        precision = np.sqrt(self.weights[strip]) / np.where(spread > 0, spread, np.nan)
        residual, excess = family.residual(y, mean, rest), None
        if linear is None:
            residual = residual + slope * (eta - offset)
        elif not self.is_canonical:
            curvature = self.link.curvature(eta) / slope
            excess = residual * (family.log_variance_slope(mean, rest) - curvature)
        return slope * precision, residual * precision, family.deviance(y, mean, rest), excess


class GlmFit:
    """Call `advance` on all ranks until it gives an answer. Rank 0 then has the `factor`.

    Rank 0's decisions count, since different CPUs could round their way to different ones. To save
    a round trip in each pass, every rank works them out too, and a digest of its state goes with
    its next call. Should the digests differ, that call is void, and rank 0 broadcasts from then on.
    """

    factor: InverseFactor

    def __init__(self, likelihood: Likelihood, max_iter: int) -> None:
        self.likelihood = likelihood
        mean_weight, family = likelihood.weight / likelihood.rows, likelihood.family
        self.newton = Newton(likelihood.start(), max_iter, mean_weight, family.has_dispersion)
        self.pearson, self._needs_qr, self._must_repeat = np.nan, False, False
        self._do_ranks_agree, self._is_warm = True, False

    def start_at(self, beta: Floats, kept: Mask) -> None:
        """Begin at the estimates of a like model, in place of a first guess."""
        self.newton.beta, self.newton.kept, self._is_warm = beta, kept, True

    def _decisions(self) -> dict[str, Any]:
        return self.newton.state_dict() | {
            "pearson": self.pearson,
            "needs_qr": self._needs_qr,
            "must_repeat": self._must_repeat,
            "null_deviance": self.likelihood.known_null_deviance,
        }

    def state_dict(self) -> dict[str, Any]:
        return self._decisions() | ({"factor": vars(self.factor)} if self.newton.outcome else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pearson, self._needs_qr = state.pop("pearson"), state.pop("needs_qr")
        self._must_repeat = state.pop("must_repeat", False)
        self.likelihood.known_null_deviance = state.pop("null_deviance", None)
        if factor := state.pop("factor", None):
            self.factor = InverseFactor(**factor)
        self.newton.load_state_dict(state)

    def advance(self, conclude: Callable[[], T]) -> T | None:
        """Make one pass or, once `newton` has an outcome, return what `conclude` gives.

        `conclude` must make a collective call, which confirms that all ranks have that outcome.
        """
        data = self.likelihood.task.data
        if self._do_ranks_agree:
            data.assume_same(self._decisions())
            try:
                return self._pass_or(conclude)
            except MismatchError:
                self._do_ranks_agree = False
        self.load_state_dict(data.broadcast("the next coefficients to try", self._decisions()))
        return self._pass_or(conclude)

    def _pass_or(self, conclude: Callable[[], T]) -> T | None:
        newton, likelihood = self.newton, self.likelihood
        if newton.outcome:
            return conclude()
        use_qr = self._needs_qr or self._must_repeat
        suspect_step = newton.suspect_step if likelihood.link.has_asymptote else None
        trial = newton.trial if newton.iterations or self._is_warm else None
        # If the Gram matrix turns out too inaccurate, the pass is repeated with QR.
        self._must_repeat = not self._update(
            *likelihood.evaluate(trial, use_qr, suspect_step), use_qr
        )
        return None

    def _update(self, sums: Derivatives, information: Floats, pearson: float, use_qr: bool) -> bool:
        newton = self.newton
        if use_qr and not (newton.iterations or self._is_warm):
            newton.kept = independent_columns(information, self.likelihood.center)
        self.factor = factor = factorize(information, newton.kept, use_qr)
        if sums.is_finite and not (use_qr or factor.is_well_conditioned):
            return False
        if not (newton.iterations or self._is_warm):
            newton.guess(sums, factor)
        elif not newton.update(sums, factor):
            return True
        self.pearson, self._needs_qr = pearson, not factor.is_well_conditioned
        return True

    def estimates(self) -> Floats:
        """The coefficients of the original, uncentred columns; NaN if aliased."""
        likelihood, newton, center = self.likelihood, self.newton, self.likelihood.center
        # In a linear model the last step corrects rounding, and does not change the covariance.
        estimates = newton.beta + newton.step * likelihood.is_linear
        estimates[0] += likelihood.y_center - center @ estimates
        return np.where(newton.kept, estimates, np.nan)

    def covariance(self, root: Floats) -> Floats:
        """That of the `estimates`, from a root of the centred columns' covariance."""
        root = root.copy()
        root[:1] -= self.likelihood.center[self.newton.kept] @ root
        return covariance_from(root, self.newton.kept)

    def last_step(self) -> Floats:
        """In the original columns."""
        step = self.newton.step.copy()
        step[0] -= self.likelihood.center @ step
        return step
