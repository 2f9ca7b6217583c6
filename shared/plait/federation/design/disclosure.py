"""The smallest-count rule, for what picks out a few of a part's rows without being a level.

Sums over a column that is the same in all but a row or two show those rows, as a rare level's do.
So do sums over a rare combination of levels. A formula can also pick out a row with several terms
together, or make it dwarf the others; both give that row a leverage of about 1.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress

import numpy as np
import polars as pl

from plait.arrays import Block, Floats, Mask, dense, is_sparse, strips, triangular
from plait.federation.design.encoding import Coded, Encoding
from plait.federation.design.request import MatrixRequest
from plait.federation.design.rows import RowSelection
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.people import People
from plait.formula.terms import Variable

# Beyond this, some sum gives a row's value to within about 3%.
MAX_LEVERAGE = 0.999
_COLLINEAR = 1e-12
_MAX_PLAIN_COLUMNS = 1_000


Column = tuple[str, Callable[[], Floats]]
"""A name, and a function that gives the values. They are made when needed, to save memory."""


def check_variables(selection: RowSelection, request: MatrixRequest) -> None:
    """Refuse a variable of numbers that has rare exceptions. A factor is judged by its levels."""
    columns: list[Column] = [
        (variable.label, partial(np.asarray, values))
        for variable in (*request.predictors, *request.row_variables)
        if isinstance(values := selection.values.get(variable), np.ndarray)
        and not variable.lump_min
    ]
    check_exceptions(selection.gate, columns)


def check_cells(
    selection: RowSelection, request: MatrixRequest, encoding: Encoding, are_levels_checked: bool
) -> None:
    """Refuse a rare combination of a term's levels, or a rare level of a stored encoding.

    `are_levels_checked` if the encoding's levels have just been pooled from these rows.
    """
    gate = selection.gate
    if gate.limits.min_level_count <= 1:
        return
    coded = dict(zip(request.predictors, encoding.variables, strict=True))
    _check_knots(selection, coded)
    terms = list(request.formula.terms)
    if (response := request.formula.response) and encoding.label:
        coded[response] = encoding.label
        terms.append((response,))
    held = {v for v in coded if coded[v].levels is not None and v in selection.values}
    counts = {}
    for factors in filter(None, dict.fromkeys(tuple(v for v in t if v in held) for t in terms)):
        is_as_pooled = coded[factors[0]].fill is None and not factors[0].lump_min
        if are_levels_checked and gate.is_pooled and len(factors) == 1 and is_as_pooled:
            continue  # Pooling has judged the same counts, and doing it again costs a round.
        cells, size = np.zeros(len(selection.values[factors[0]])), 1
        for variable in factors:
            codes = coded[variable].encode(selection.values[variable], "ignore") + 1
            width = len(coded[variable].levels or ()) + 1
            cells, size = cells * width + codes, size * width
        is_known = ~np.isnan(cells)
        labels = cells[is_known].astype(np.int64)
        if not gate.is_pooled:  # Only the cells that occur matter, and there may be very many.
            found, labels = np.unique(labels, return_inverse=True)
            size = len(found)
        counts[":".join(v.label for v in factors)] = gate.people[is_known].by_label(labels, size)
    gate.check_counts(counts)


def check_block(
    gate: Gate,
    request: MatrixRequest,
    encoding: Encoding,
    block: Block,
    row_variables: Sequence[Floats],
) -> None:
    """Refuse a product with rare exceptions, and terms that together single out a row.

    `encoding` is that of this part's `block`, and `row_variables` are the values of the request's.
    """
    if gate.limits.min_level_count <= 1 or not (block.shape[0] or gate.is_pooled):
        return
    by_column = block.tocsc() if is_sparse(block) and encoding.terms else block
    splines = {at for at, variable in enumerate(encoding.variables) if variable.spline}
    plain: list[int] = []
    products: list[Column] = []
    begin = int(encoding.intercept)
    for term, width in zip(encoding.terms, encoding.widths(), strict=True):
        columns, begin = range(begin, begin + width), begin + width
        if len(term) > 1:
            name = ":".join(encoding.variables[at].name for at, _ in term)
            products += [(name, partial(column_of, by_column, column)) for column in columns]
        elif not (request.predictors[term[0][0]].is_computed or term[0][0] in splines):
            plain += columns
    check_exceptions(gate, products)
    # The plain columns of a list may be too many to factorise.
    every = list(range(int(encoding.intercept), begin))
    if not (request.is_formula or splines or any(v.is_derived for v in request.predictors)):
        every, plain = [], []
    elif not request.is_formula and len(plain) > _MAX_PLAIN_COLUMNS:
        every, plain = sorted({*every} - {*plain}), []

    def stand_out(columns: list[int], with_computed: bool, among: Gate | None) -> Mask:
        given = zip(request.row_variables, row_variables, strict=True)
        others = {v: values for v, values in given if with_computed or not v.is_computed}
        weights = others.pop(request.weights, None) if request.weights else None
        return ~(leverages(block, columns, list(others.values()), weights, among) <= MAX_LEVERAGE)

    if every == plain and not any(variable.is_computed for variable in request.row_variables):
        return
    # Other parts' rows only lower a row's leverage, so mostly this part's own settle it.
    rows, among = stand_out(every, True, None), None
    if gate.is_pooled and gate.any(rows.any()):
        rows, among = stand_out(every, True, gate), gate
    # A row that stands out in the file's own columns is not the formula's doing.
    if gate.any(rows.any()) if among else rows.any():
        rows &= ~stand_out(plain, False, among)
        if rows.any() and gate.policy.min_level_count > 1:
            what = "what the job computes from the columns"
            gate.policy.refuse_singling_out(gate.site, what, pooled=gate.is_pooled)


def leverages(
    block: Block,
    columns: list[int],
    others: list[Floats],
    weights: Floats | None,
    gate: Gate | None = None,
) -> Floats:
    """The hat matrix's diagonal, for a constant, some columns of `block` and some `others`.

    With a `gate` it is collective, and the hat matrix is that of all parts' rows.
    """
    rows, width = block.shape[0], len(columns) + len(others)

    def joined() -> Iterator[tuple[slice, Floats]]:
        for strip in strips(rows, width):
            own = [dense(block[strip][:, columns])] if columns else []
            given = [np.ones(strip.stop - strip.start), *own, *(other[strip] for other in others)]
            yield strip, np.nan_to_num(np.column_stack(given))

    def weighted() -> Iterator[Floats]:
        for strip, x in joined():
            x[:, 1:] -= center[1:]
            yield x if weights is None else x * np.sqrt(weights[strip, None])

    with np.errstate(all="ignore"):
        totals = sum((x.sum(axis=0) for _, x in joined()), np.zeros(1 + width))
        totals = gate.sum(totals) if gate else totals
        center, r = totals / totals[0], np.zeros((0, 1 + width))
        for x in weighted():
            r = triangular(np.vstack([r, x]))
        r = gate.factor(r) if gate else r
        if not np.isfinite(norms := np.hypot.reduce(r, axis=0)).all():
            return np.full(rows, np.nan)
        norms[norms == 0] = 1
        _, sizes, axes = np.linalg.svd(r / norms, full_matrices=False)
        whitening = (axes / sizes[:, None] / norms)[sizes > _COLLINEAR].T
        return np.concatenate([[], *(np.sum((x @ whitening) ** 2, axis=1) for x in weighted())])


def _check_knots(selection: RowSelection, variables: dict[Variable, Coded]) -> None:
    """Refuse a spline whose columns can add up to one that is zero in all but a few rows.

    Such a sum spans at least five knots, or three at either end.
    """
    gate, names, counts = selection.gate, [], []
    for variable, coded in variables.items():
        if coded.spline and variable in selection.values:
            x = coded.encode(selection.values[variable])
            edges = [-np.inf] * 2 + [*coded.knots] + [np.inf] * 2
            for low, high in zip(edges, edges[4:], strict=False):
                names.append(coded.name)
                counts.append(gate.people.count((low < x) & (x < high)))
    for name, count in zip(names, gate.judged(counts), strict=True):
        if not gate.policy.allows_count(count):
            gate.policy.refuse_singling_out(gate.site, name, pooled=gate.is_pooled)


def column_of(block: Block, column: int) -> Floats:
    return dense(block[:, [column]]).ravel()


def check_exceptions(gate: Gate, columns: Sequence[Column]) -> None:
    """Refuse a column in which some people, but too few, differ from the commonest value."""
    fewest, people = gate.limits.min_level_count, gate.people
    if fewest <= 1 or not columns:
        return
    own = [_commonest(values(), people, fewest) for _, values in columns]
    if gate.is_pooled:
        # Enough exceptions at one site settle it. Else the sites name values that enough share.
        is_in_doubt = ~gate.any([counts is None for counts in own])
        columns, own = list(compress(columns, is_in_doubt)), list(compress(own, is_in_doubt))
        if not columns:
            return
        shared = {
            str(at): {v: n for v, n in (counts or {}).items() if n >= fewest}
            for at, counts in enumerate(own)
        }
        own = [
            pooled or counts
            for pooled, counts in zip(gate.union(shared, shared).values(), own, strict=True)
        ]

    def exceptions(values: Callable[[], Floats], counts: dict[float, int] | None) -> int:
        if not counts:
            return 0
        column = values()
        return people.count((column != max(counts, key=counts.__getitem__)) & ~np.isnan(column))

    found = [exceptions(values, counts) for (_, values), counts in zip(columns, own, strict=True)]
    for (name, _), count in zip(columns, gate.judged(found), strict=True):
        if not gate.policy.allows_count(count):
            gate.policy.refuse_singling_out(gate.site, repr(name), pooled=gate.is_pooled)


def _commonest(values: Floats, people: People, fewest: int) -> dict[float, int] | None:
    """The commonest value and how many people have it, or None if `fewest` people have others."""
    # The first rows mostly show that the values vary, which spares counting them all.
    for rows in (slice(100 * fewest), slice(None)):
        counts = people[rows].by_level(pl.Series(values[rows] + 0.0, nan_to_null=True))
        if not counts:
            continue
        commonest = max(sorted(counts), key=counts.__getitem__)
        if people[rows].count((values[rows] != commonest) & ~np.isnan(values[rows])) >= fewest:
            return None
    return {commonest: counts[commonest]} if counts else {}
