"""How the sites agree on a spline's knots.

Knots that the formula leaves open are quantiles of the pooled rows, as in R. An exact quantile is
some row's value. Where a policy forbids that, knots are placed near them, and a warning gives them.
"""

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats, Mask
from plait.errors import DataError, InputError
from plait.federation.design.rows import RowSelection
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.levels import level_name
from plait.federation.pooling.pooled_bins import Bins, bounded_quantiles, pool_bins
from plait.federation.pooling.quantiles import quantiles
from plait.formula.terms import Variable

_GAP_DIGITS = 3  # of the least distance between two knots
_SPAN_DIGITS = 10  # at most, of the distance between the outer ones


def agree_on_knots(selection: RowSelection, variable: Variable) -> tuple[float, ...]:
    """Collective. All of a spline's knots, the outer ones included."""
    spline, gate, name = variable.spline, selection.gate, variable.label
    assert spline is not None
    if (kind := selection.kinds[variable]) != "number":
        raise InputError(f"{name}: a spline needs numbers, not {kind}")
    given, boundary = spline.knots, spline.boundary
    if given and spline.kind == "rcs":
        return given
    if boundary and (given or spline.df == 1):
        return boundary[0], *(given or ()), boundary[1]

    values = np.asarray(selection.values.get(variable, []), dtype=np.float64)
    low, high = boundary or (-np.inf, np.inf)
    values = values[(low <= values) & (values <= high)]
    wanted = (
        [0.0, 1.0] if given else spline.probabilities[slice(1, -1) if boundary else slice(None)]
    )
    is_exact = not gate.any(not gate.policy.row_level)
    found = quantiles(gate, [values], wanted)[0] if is_exact else _near(gate, values, wanted)
    if boundary:
        found = np.array([low, *found, high])
    elif given and found[0] < given[0] and given[-1] < found[1]:
        found = np.array([found[0], *given, found[1]])
    elif given:
        raise DataError(f"{name}: the knots are not well inside the values; give a `boundary`")
    knots = tuple(np.unique(found).tolist())
    if np.isnan(found).any() or len(knots) < (2 if spline.kind == "ns" else 3):
        raise DataError(
            f"{name}: there are too few rows or different values to place knots; give the knots, "
            "or use the column as it is or as a factor"
        )
    spelled = f"knots={_listed(knots)}"
    if spline.kind == "ns":
        inner = f"knots={_listed(knots[1:-1])}" if knots[1:-1] else "df=1"
        spelled = f"{inner}, boundary={_listed((knots[0], knots[-1]))}"
    if len(knots) < len(found):
        gate.warn(f"{name}: many rows share a value, so some knots are one; it has {spelled}")
    if not is_exact:
        gate.warn(
            f"{name}: a policy forbids exact quantiles and extremes, so knots were placed near "
            f"them; to get this fit elsewhere, use {spelled}"
        )
    return knots


def _listed(knots: tuple[float, ...]) -> str:
    return f"[{', '.join(map(level_name, knots))}]"


def _near(gate: Gate, values: Floats, probabilities: list[float]) -> Floats:
    """Round numbers near the quantiles, and a few rows away from the extremes."""
    fewest = gate.fewest_rows()
    gate.check_size(len(values))
    if gate.is_pooled:
        margin = min(fewest / 2 / max(gate.sum(len(values)).item() - 1, 1), 0.5)
        inner = np.clip(probabilities, margin, 1 - margin).tolist()
        found = np.array([each.estimate for each in bounded_quantiles(gate, [values], inner)[0]])
    else:
        found = _quantiles_of_runs(gate, np.sort(values), probabilities, fewest)
    if not (span := np.ptp(found)) > 0:
        return found
    gap = np.diff(np.unique(found)).min()
    decimals = int(np.ceil(min(_GAP_DIGITS - np.log10(gap), _SPAN_DIGITS - np.log10(span)))) - 1
    return np.array([round(knot, decimals) + 0.0 for knot in found.tolist()])


def _quantiles_of_runs(
    gate: Gate, values: Floats, probabilities: list[float], fewest: int
) -> Floats:
    """A part that is judged alone cuts its sorted values into runs of `fewest` or more.

    It counts only what follows from the runs' means: values on the line through those.
    """
    if rows := len(values):
        runs = max(rows // fewest, 1)
        starts = np.arange(runs) * rows // runs
        sizes = np.diff(starts, append=rows)
        means = np.add.reduceat(values, starts) / sizes
        values = np.sort(np.interp(np.arange(rows), starts + (sizes - 1) / 2, means))

    def holders(bins: Bins) -> NDArray[np.intp]:
        positions = np.rint(np.multiply(probabilities, bins.below[-1] - 1))
        return np.asarray(bins.below.searchsorted(positions, side="right") - 1)

    def is_wanted(bins: Bins) -> Mask:
        lows, highs = (bins.edges[holders(bins) + side] for side in (0, 1))
        is_wide = np.diff(bins.edges) > (highs.max() - lows.min()) / 10 ** (_SPAN_DIGITS + 1)
        return np.asarray(np.isin(np.arange(len(is_wide)), holders(bins)) & is_wide)

    [bins] = pool_bins(gate, [values], 1, is_wanted)
    return np.asarray(bins.edges[holders(bins)] if bins.below[-1] else [np.nan])
