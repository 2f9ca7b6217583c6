"""The smallest-count rule, for what picks out a few of a part's rows without being a level.

Sums over a column that is the same in all but a row or two show those rows, as a rare level's do.
So do sums over a rare combination of levels. A formula can also pick out a row with several terms
together, or make it dwarf the others; both give that row a leverage of about 1.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from plait.arrays import Block, Floats, Mask, dense, is_sparse, strips
from plait.federation.design.encoding import Encoding
from plait.federation.design.request import MatrixRequest
from plait.federation.design.rows import RowSelection
from plait.federation.pooling.gate import Gate

# Beyond this, some sum gives a row's value to within about 3%.
_MOST_LEVERAGE = 0.999
_COLLINEAR = 1e-12


def has_rare_exceptions(values: Floats, fewest: int) -> bool:
    """Whether some values, but fewer than `fewest`, differ from the commonest. None is NaN."""
    if fewest <= 1 or not len(values):
        return False
    # With so few exceptions, the commonest of these is the commonest of all.
    first = np.unique_counts(values[: 2 * fewest])
    return 0 < int(np.count_nonzero(values != first.values[first.counts.argmax()])) < fewest


def check_variables(selection: RowSelection, request: MatrixRequest) -> None:
    """Refuse a variable of numbers that has rare exceptions."""
    for variable in (*request.predictors, *request.row_variables):
        if isinstance(values := selection.values.get(variable), np.ndarray):
            _check_column(selection.gate, variable.label, values)


def check_cells(selection: RowSelection, request: MatrixRequest, encoding: Encoding) -> None:
    """Refuse a rare combination of a term's levels, or a rare level of a stored encoding."""
    gate = selection.gate
    if gate.policy.min_level_count <= 1:
        return
    coded = dict(zip(request.predictors, encoding.variables, strict=True))
    terms = list(request.formula.terms)
    if (response := request.formula.response) and encoding.label:
        coded[response] = encoding.label
        terms.append((response,))
    held = {v for v in coded if coded[v].levels is not None and v in selection.values}
    for factors in filter(None, dict.fromkeys(tuple(v for v in t if v in held) for t in terms)):
        cells = np.zeros(len(selection.values[factors[0]]))
        for variable in factors:
            codes = coded[variable].encode(selection.values[variable], "ignore")
            cells = cells * (len(coded[variable].levels or ()) + 1) + codes
        counts = np.unique_counts(cells[~np.isnan(cells)]).counts.tolist()
        gate.policy.check_levels(gate.site, ":".join(v.label for v in factors), counts)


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
    if gate.policy.min_level_count <= 1 or not block.shape[0]:
        return
    by_column = block.tocsc() if is_sparse(block) and encoding.terms else block
    plain: list[int] = []
    begin = int(encoding.intercept)
    for term, width in zip(encoding.terms, encoding.widths(), strict=True):
        columns, begin = range(begin, begin + width), begin + width
        if len(term) > 1:
            name = ":".join(encoding.variables[at].name for at, _ in term)
            for column in columns:
                _check_column(gate, name, dense(by_column[:, [column]]).ravel())
        elif not request.predictors[term[0][0]].is_computed:
            plain += columns
    # The columns of a list are all plain, and may be too many to factorise.
    every = list(range(int(encoding.intercept), begin))
    every, plain = (every, plain) if request.is_formula else ([], [])

    def stand_out(columns: list[int], with_computed: bool) -> Mask:
        given = zip(request.row_variables, row_variables, strict=True)
        others = {v: values for v, values in given if with_computed or not v.is_computed}
        weights = others.pop(request.weights, None) if request.weights else None
        return ~(leverages(block, columns, list(others.values()), weights) <= _MOST_LEVERAGE)

    if every == plain and not any(variable.is_computed for variable in request.row_variables):
        return
    # A row that stands out in the file's own columns is not the formula's doing.
    if (rows := stand_out(every, True)).any() and (rows & ~stand_out(plain, False)).any():
        gate.policy.refuse_singling_out(gate.site, "what the job computes from the columns")


def leverages(
    block: Block, columns: list[int], others: list[Floats], weights: Floats | None
) -> Floats:
    """The hat matrix's diagonal, for a constant, some columns of `block` and some `others`."""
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
        center = np.sum([x.sum(axis=0) for _, x in joined()], axis=0) / rows
        r = np.zeros((0, 1 + width))
        for x in weighted():
            r = np.asarray(np.linalg.qr(np.vstack([r, x]), mode="r"))
        if not np.isfinite(norms := np.hypot.reduce(r, axis=0)).all():
            return np.full(rows, np.nan)
        norms[norms == 0] = 1
        _, sizes, axes = np.linalg.svd(r / norms, full_matrices=False)
        whitening = (axes / sizes[:, None] / norms)[sizes > _COLLINEAR].T
        return np.concatenate([np.sum((x @ whitening) ** 2, axis=1) for x in weighted()])


def _check_column(gate: Gate, name: str, values: Floats) -> None:
    fewest = gate.policy.min_level_count
    if fewest > 1 and has_rare_exceptions(values[~np.isnan(values)], fewest):
        gate.policy.refuse_singling_out(gate.site, repr(name))
