"""One pass over the rows: the deviance, the score and the information at some coefficients.

Rows are taken a strip at a time, so that the only copy of the matrix is the strip in the cache.
With an intercept, the other columns are centred on the way, which removes most ill-conditioning.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr

from plait.algorithms.glm.families import FAMILIES, LINKS, Family, Link
from plait.arrays import Floats, strips
from plait.collective import Group


@dataclass(frozen=True)
class Sums:
    """Sums over all sites. `information` is X'WX, or if `is_factor` an R for which R'R is that.

    `surplus` is the observed information less that; it has no rows under a canonical link.
    `moved` is the weighted sum of the squared changes that the watched step makes to X @ beta.
    """

    deviance: float
    pearson: float
    moved: float
    score: Floats
    information: Floats
    is_factor: bool
    surplus: Floats

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.deviance, *self.score]).all())


class Problem:
    """A model and this task's rows of it. Making one is collective, as are its passes."""

    def __init__(
        self,
        group: Group,
        model: tuple[Family, Link],
        x: Floats,
        y: Floats,
        weights: Floats | None,
        offset: Floats | None,
        intercept: bool,
    ) -> None:
        self.group, self.x, self.y, self.intercept = group, x, y, intercept
        self.family, self.link = model
        self.is_canonical = self.link is LINKS[self.family.links[0]]
        self.weights = np.ones(len(y)) if weights is None else weights
        self.offset = np.broadcast_to(0.0, len(y)) if offset is None else offset
        own = [len(y), self.weights.sum(), self.weights @ y, self.weights @ self.offset]
        totals = group.all_reduce(np.concatenate([own, self.weights @ x]))
        self.rows, self.weight = int(totals[0]), float(totals[1])
        self.average, self.average_offset = map(float, totals[2:4] / self.weight)
        self.center: Floats = totals[4:] / self.weight * intercept
        self.center[:1] = 0
        self.is_linear = model == (FAMILIES["gaussian"], LINKS["identity"])
        # A linear model's response is centred too, or one far from zero would round the residuals.
        self.level = self.average if self.is_linear and intercept else 0.0
        if self.level:
            self.y, self.average = y - self.level, 0.0

    def without_terms(self) -> "Problem":
        """The null model, which keeps the intercept and the offset."""
        x, model = self.x[:, : int(self.intercept)], (self.family, self.link)
        return Problem(self.group, model, x, self.y, self.weights, self.offset, self.intercept)

    def flat_start(self) -> Floats:
        """Coefficients that give every row about the average response."""
        beta = np.zeros(self.x.shape[1])
        with np.errstate(all="ignore"):
            beta[: int(self.intercept)] = self.link.forward(self.average) - self.average_offset
        return np.nan_to_num(beta, nan=0, posinf=300, neginf=-300)

    def measure(self, beta: Floats | None, factor: bool, watched: Floats | None = None) -> Sums:
        """The sums at `beta`. Without it, the score is such that one step from zero is a start."""
        width = self.x.shape[1]
        scalars, score = np.zeros(3), np.zeros(width)
        information = np.zeros((0 if factor else width, width))
        surplus = np.zeros((0 if self.is_canonical or beta is None else width, width))
        with np.errstate(all="ignore"):
            for strip in strips(*self.x.shape):
                x, weights = np.subtract(self.x[strip], self.center, order="F"), self.weights[strip]
                root, pearson, deviance, extra = self._rows(
                    strip, None if beta is None else x @ beta
                )
                moved = 0 if watched is None else weights @ (x @ watched) ** 2
                scalars += np.array([weights @ deviance, pearson @ pearson, moved])
                x *= root[:, None]
                score += pearson @ x
                if factor:
                    information = triangular(np.vstack([information, x]))
                else:
                    information += x.T @ x
                if extra is not None:
                    surplus += x.T @ (x * extra[:, None])
        added = [scalars, score, surplus, information[:0] if factor else information]
        totals = self.group.all_reduce(np.concatenate([part.ravel() for part in added]))
        ends = np.cumsum([part.size for part in added])
        scalars, score, surplus, gram = (
            totals[end - part.size : end].reshape(part.shape)
            for part, end in zip(added, ends, strict=True)
        )
        if factor:
            gram = triangular(np.vstack(self.group.all_gather(_square(information))))
        return Sums(scalars[0], scalars[1], scalars[2], score, gram, factor, surplus)

    def touches_boundary(self, beta: Floats) -> bool:
        """Whether some fitted mean has all but reached a limit of what the family allows."""
        eta = self.x @ beta - self.center @ beta + self.offset
        margin = 1e-7 * np.abs(self.link.forward(self.average))
        with np.errstate(all="ignore"):
            nudged = [
                self.family.spread(*self.link.inverse(eta + d)[:2]) for d in (-margin, margin)
            ]
        return bool(self.group.all_reduce(np.array([np.sum(~(np.array(nudged) > 0))]))[0])

    def _rows(
        self, strip: slice, linear: Floats | None
    ) -> tuple[Floats, Floats, Floats, Floats | None]:
        """Each row's signed root of its working weight, Pearson residual, deviance and surplus."""
        y, family, offset = self.y[strip], self.family, self.offset[strip]
        eta = (
            self.link.forward(family.start(y, self.average)) if linear is None else linear + offset
        )
        mean, rest, slope = self.link.inverse(eta)
        spread = family.spread(mean, rest)
        precision = np.sqrt(self.weights[strip]) / np.where(spread > 0, spread, np.nan)
        residual = family.residual(y, mean, rest)
        surplus = None
        if linear is None:
            residual = residual + slope * (eta - offset)
        elif not self.is_canonical:
            surplus = residual * (family.growth(mean, rest) - self.link.bend(eta) / slope)
        return slope * precision, residual * precision, family.deviance(y, mean, rest), surplus


def triangular(matrix: Floats) -> Floats:
    """The R of a QR factorisation, with no more rows than columns."""
    if not matrix.size:
        return matrix[: matrix.shape[1]]
    return np.asarray(qr(matrix, mode="raw", check_finite=False)[1], dtype=np.float64)


def _square(factor: Floats) -> Floats:
    return np.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))
