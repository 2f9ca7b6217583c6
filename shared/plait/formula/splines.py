"""Cubic splines that are linear beyond their outer knots, as terms of a formula.

`ns` has the columns of R's `splines::ns`, and `rcs` those of `rms::rcs`. With the same knots they
fit the same curves. `ns` calls its two outer knots the boundary.
"""

from dataclasses import dataclass
from math import isfinite
from typing import Literal

import numpy as np

from plait.arrays import Floats
from plait.formula.expression import Scanner, read_constant, read_list

SplineKind = Literal["ns", "rcs"]
MAX_KNOTS = 50
_RCS_KNOTS = 5


@dataclass(frozen=True)
class Spline:
    """A spline as it is written. It has `df` columns. Knots that are not given are quantiles."""

    kind: SplineKind
    df: int
    knots: tuple[float, ...] | None = None
    boundary: tuple[float, ...] | None = None

    @property
    def probabilities(self) -> list[float]:
        """Where its knots go by default, the outer ones included. Those of `rcs` are Harrell's."""
        outer = 0 if self.kind == "ns" else 0.1 if self.df == 2 else 0.05 if self.df < 6 else 0.025
        return list(np.linspace(outer, 1 - outer, self.df + 1).tolist())


def read_spline(tokens: Scanner, kind: SplineKind) -> Spline:
    """Read what follows a spline's first argument, up to the closing bracket."""
    given: dict[str, float | tuple[float, ...]] = {}
    while tokens.accept(","):
        name = "df" if kind == "ns" else "knots"
        if given or tokens.peek(1).text == "=":
            name = (
                tokens.accept("df", "knots", *["boundary", "Boundary.knots"] * (kind == "ns")) or ""
            )
            if not name:
                raise tokens.unexpected("df= or knots=" + " or boundary=" * (kind == "ns"))
            tokens.expect("=")
        if (name := name.replace("Boundary.knots", "boundary")) in given:
            raise tokens.error(f"`{name}` is given twice")
        given[name] = _read_numbers(tokens)
    df, knots, boundary = map(given.get, ("df", "knots", "boundary"))
    if kind == "rcs" and not given:
        knots = float(_RCS_KNOTS)
    if (df is None) == (knots is None):
        raise tokens.error(f"{kind}() takes either `df` or `knots`, as in {kind}(age, df=4)")
    if isinstance(knots, float):
        df, knots = (None, (knots,)) if kind == "ns" else (knots - 1, None)
    if knots is not None:
        df = float(len(knots) + (1 if kind == "ns" else -1))
    fewest = 1 if kind == "ns" else 2
    if not (isinstance(df, float) and df.is_integer() and fewest <= df < MAX_KNOTS):
        raise tokens.error(
            f"{kind}() needs a whole `df` from {fewest} to {MAX_KNOTS - 1}, which is "
            f"{fewest + 1} to {MAX_KNOTS} knots with the outer ones"
        )
    if boundary is not None:
        if isinstance(boundary, float) or len(boundary) != 2:
            raise tokens.error("`boundary` takes two numbers, as in boundary=[30, 80]")
        if knots and not boundary[0] < knots[0] <= knots[-1] < boundary[1]:
            raise tokens.error("the knots must lie inside the `boundary`")
    return Spline(kind, int(df), knots, boundary)


def spline_columns(kind: SplineKind, knots: Floats, x: Floats) -> list[Floats]:
    """A column for each knot but one. `knots` includes the outer two. NaN stays NaN."""
    return _natural(knots, x) if kind == "ns" else _restricted(knots, x)


def _read_numbers(tokens: Scanner) -> float | tuple[float, ...]:
    first = tokens.peek()
    is_list = first.text in ("c", "[", "(")
    values = [each.value for each in (read_list(tokens) if is_list else [read_constant(tokens)])]
    numbers = [value for value in values if type(value) is float and isfinite(value)]
    if len(numbers) < len(values) or numbers != sorted(set(numbers)):
        raise tokens.error("expected a number, or rising numbers such as [40, 65]", first)
    return tuple(numbers) if is_list else numbers[0]


def _natural(knots: Floats, x: Floats) -> list[Floats]:
    from scipy.interpolate import BSpline  # It is slow to import.

    padded, ends = np.pad(knots, 3, mode="edge"), knots[[0, -1]]
    # Of the B-splines but the first, take the combinations with no curvature at the ends.
    splines = np.eye(len(knots) + 2)[:, 1:]
    curvatures = BSpline(padded, splines, 3)(ends, 2).T
    for _ in ends:  # Householder's reflections, with the signs that R's QR factorisation takes
        normal = curvatures[:, 0] / np.linalg.norm(curvatures[:, 0])
        normal[0] += 1 if normal[0] >= 0 else -1
        reflection = np.eye(len(normal)) - 2 * np.outer(normal, normal) / (normal @ normal)
        splines, curvatures = (splines @ reflection)[:, 1:], (reflection @ curvatures)[1:, 1:]
    basis, inside = BSpline(padded, splines, 3), np.clip(x, *ends)
    values, beyond = basis(inside), x - inside
    return [
        column + beyond * np.where(beyond < 0, *slopes)
        for column, slopes in zip(values.T, basis(ends, 1).T, strict=True)
    ]


def _restricted(knots: Floats, x: Floats) -> list[Floats]:
    span, (before, last) = knots[-1] - knots[0], knots[-2:]

    def cube(knot: float) -> Floats:
        return np.asarray((np.maximum(x - knot, 0) / span) ** 3 * span)

    upper, top = cube(before) / (last - before), cube(last) / (last - before)
    return [x, *(cube(k) - upper * (last - k) + top * (before - k) for k in knots[:-2])]
