"""How the sites agree on an encoding: levels, bins, and what stands in for missing values.

Only the selected rows count, so a level that `where` or a missing value removes everywhere gets no
column. Every step is collective, and every rank ends with the same encoding.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from plait.arrays import Floats
from plait.errors import DataError, InputError
from plait.federation.design.encoding import Coded, Encoding, Level
from plait.federation.design.factors import pool_factors
from plait.federation.design.knots import agree_on_knots
from plait.federation.design.request import MatrixRequest
from plait.federation.design.rows import RowSelection
from plait.federation.pooling.levels import level_name
from plait.federation.pooling.quantiles import quantiles
from plait.formula.functions import lower_edge
from plait.formula.terms import Variable, full_codings
from plait.spec.strict import suggest

MAX_FORMULA_COLUMNS = 5_000
MAX_BINS = 10_000


def agree_on_encoding(selection: RowSelection, request: MatrixRequest) -> Encoding:
    formula, options, predictors = request.formula, request.options, request.predictors
    kinds, response = selection.kinds, formula.response
    for variable in (request.weights, *formula.offsets):
        if variable and kinds[variable] == "text":
            raise InputError(
                f"a weight or an offset must be a number, and {variable.label!r} is text"
            )
    knots = {v: agree_on_knots(selection, v) for v in predictors if v.spline}
    discrete = ("text", "boolean") if request.is_formula else ("text",)
    factors = [v for v in predictors if v.factor or kinds[v] in discrete]
    if response and (response.factor or kinds[response] == "text"):
        factors.append(response)
    bins = {selection.resolve(name): how for name, how in options.bins.items()}
    edges = {
        v: _edges(selection, v, bins[selection.resolve(v.label)], options.binning)
        for v in (predictors if bins else ())
        if not v.spline and selection.resolve(v.label) in bins
    }
    counts, lumped = pool_factors(selection, factors, edges)
    impute = request.missing == "impute"
    means = _means(selection, [v for v in predictors if v not in counts]) if impute else {}

    def coded(variable: Variable, fill: bool = False) -> Coded:
        known: dict[str, Any] = {"name": variable.label, "source": variable.source}
        if variable.spline:
            known |= {"spline": variable.spline.kind, "knots": knots[variable]}
        if variable not in counts:
            return Coded(**known, fill=means[variable] if fill else None)
        pooled = counts[variable]
        if fill and not pooled:
            raise DataError(f"{variable.label!r} has no values from which to impute")
        mode = max(pooled, key=pooled.__getitem__) if fill else None
        levels = in_order(variable, list(pooled))
        return Coded(
            **known, levels=levels, edges=edges.get(variable), fill=mode, lumps=variable in lumped
        )

    if request.is_formula:
        codings = full_codings(formula, counts)
    else:
        codings = [(not options.drop_first,)] * len(formula.terms)
    position = {variable: at for at, variable in enumerate(predictors)}
    encoding = Encoding(
        types=selection.types,
        intercept=formula.intercept,
        sparse_columns=tuple(request.plain),
        sparse_fill=_sparse_means(selection, request.plain) if impute and request.plain else None,
        variables=tuple(coded(variable, impute) for variable in predictors),
        terms=tuple(
            tuple((position[v], int(v in counts and not f)) for v, f in zip(t, c, strict=True))
            for t, c in zip(formula.terms, codings, strict=True)
        ),
        sparse=selection.columns.is_sparse and not request.is_formula
        if options.sparse is None
        else options.sparse,
        label=coded(response) if response else None,
        offsets=tuple(map(coded, formula.offsets)),
    )
    if request.is_formula and (width := sum(encoding.widths())) > MAX_FORMULA_COLUMNS:
        raise InputError(
            f"the formula gives {width:,} columns; the limit is {MAX_FORMULA_COLUMNS:,}"
        )
    return encoding


def in_order(variable: Variable, levels: list[Level]) -> tuple[Level, ...]:
    """A factor's sorted levels, with its reference first."""
    if variable.is_computed and None not in map(lower_edge, levels):
        levels = sorted(levels, key=lambda level: lower_edge(level) or 0.0)  # the bins of cut()
    wanted = variable.reference
    if wanted is None:
        return tuple(levels)
    for level in levels:
        if level == wanted or level_name(level) == level_name(wanted):
            return (level, *(other for other in levels if other != level))
    raise InputError(
        f"{variable.label!r} has no level {level_name(wanted)!r} in the rows used; "
        + suggest(level_name(wanted), map(level_name, levels))
    )


def _edges(
    selection: RowSelection, variable: Variable, how: int | Sequence[float], binning: str
) -> tuple[float, ...]:
    """The given inner edges, or those of so many bins of equal width or count."""
    name = variable.label
    if selection.kinds[variable] != "number":
        raise InputError(f"only numbers can be binned, and {name!r} is {selection.kinds[variable]}")
    if not isinstance(how, int):
        if not (len(how) and np.isfinite(how).all() and all(a < b for a, b in pairwise(how))):
            raise InputError(f"the edges of the bins of {name!r} must be finite and rising")
        return tuple(map(float, how))
    if not 2 <= how <= MAX_BINS:
        raise InputError(f"{name!r} needs between 2 and {MAX_BINS:,} bins")
    selection.gate.disclose("bins from extremes or quantiles")
    values = np.asarray(selection.values.get(variable, []), dtype=np.float64)
    if binning == "count":
        found = quantiles(selection.gate, [values], [n / how for n in range(1, how)])[0]
        return tuple(np.unique(found[np.isfinite(found)]).tolist())
    ends = [np.fmax.reduce(signed, initial=-np.inf) for signed in (-values, values)]
    low, high = selection.gate.maximum(ends) * [-1, 1]
    return tuple(np.unique(np.linspace(low, high, how + 1)[1:-1]).tolist()) if low < high else ()


def _means(selection: RowSelection, variables: list[Variable]) -> dict[Variable, float]:
    sums = np.zeros((2, len(variables)))
    for at, variable in enumerate(variables):
        values = np.asarray(selection.values.get(variable, []), dtype=np.float64)
        sums[:, at] = np.nansum(values), np.count_nonzero(~np.isnan(values))
    means = _pooled_means(selection, sums, [variable.label for variable in variables])
    return dict(zip(variables, means, strict=True))


def _sparse_means(selection: RowSelection, names: Sequence[str]) -> tuple[float, ...]:
    block, sums = selection.plain, np.zeros((2, len(names)))
    assert block is not None
    mine = np.array(selection.plain_owners) == selection.rank
    gaps, width = np.isnan(block.data), block.shape[1]
    sums[0, mine] = np.bincount(block.indices[~gaps], block.data[~gaps], width)
    sums[1, mine] = block.shape[0] - np.bincount(block.indices[gaps], minlength=width)
    return _pooled_means(selection, sums, names)


def _pooled_means(selection: RowSelection, sums: Floats, names: Sequence[str]) -> tuple[float, ...]:
    """`sums` holds each column's sum and its number of values in this part."""
    selection.gate.check_size(sums[1].astype(int))
    totals, counts = selection.gate.sum(sums)
    if not counts.all():
        raise DataError(f"{names[int(counts.argmin())]!r} has no values from which to impute")
    return tuple((totals / counts).tolist())
