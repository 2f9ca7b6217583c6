"""The matrix of a table's selected rows under an encoding, with what goes with each row."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl

from plait.arrays import Block, Floats, Mask, rescale
from plait.errors import DataError, InputError, PolicyError, UsageError
from plait.federation.design.clusters import Clusters
from plait.federation.design.disclosure import check_block, check_cells, check_variables
from plait.federation.design.encoding import Coded, Encoding, Unknown
from plait.federation.design.holdout import check_levels, check_sizes
from plait.federation.design.request import MatrixRequest
from plait.federation.design.rows import RowSelection
from plait.federation.matrix.matrix import FederatedMatrix
from plait.federation.pooling.levels import lookalike_warning, quantity_warning
from plait.formula.terms import Variable
from plait.spec.maps import FederationMap, Piece


@dataclass(frozen=True)
class RowCounts:
    """What became of a part's rows. Filtered rows fail `where` or have no weight.

    A count of rows left out is None where the site's policy finds it too small to tell. `is_small`
    is set if `used` is too small to stand in a result.
    """

    site: str
    used: int
    incomplete: int | None
    filtered: int | None
    is_small: bool = False


@dataclass(frozen=True)
class Subgroup:
    """The rows with one level of `by`. `rows` marks those of `local`, and `size` counts all parts'.

    `is_pooled` is set if the policies have judged it by its pooled counts.
    """

    name: str
    rows: Mask
    size: int
    clusters: Clusters | None
    is_pooled: bool


class DesignMatrix(FederatedMatrix):
    """What `FederatedTable.matrix` gives.

    `label`, `weights` and `offset` have an entry for each row of `local`, or are None. A label
    that is a factor is given as positions in `encoding.label.levels`. `kept` marks the rows of
    this part that are used, and `counts` has an entry for each rank. The options `cluster` and
    `by` give `clusters` and `subgroups`. `extras` and `strata` have a column for each that was
    asked for.
    """

    encoding: Encoding
    label: Floats | None
    weights: Floats | None
    offset: Floats | None
    kept: Mask
    counts: list[RowCounts]
    extras: list[Floats]
    strata: list[pl.Series]
    clusters: Clusters | None = None
    by: str | None = None
    is_by_site: bool = False
    subgroups: tuple[Subgroup, ...] = ()

    @property
    def names(self) -> list[str]:
        return self.encoding.names

    @property
    def warnings(self) -> list[str]:
        """What a result should pass on to its reader, such as "Male" beside "male"."""
        coded = [*self.encoding.variables, *filter(None, [self.encoding.label])]
        alike = (lookalike_warning(v.name, v.level_names()) for v in coded)
        return [*filter(None, alike), *self._pieces.gate.warnings]

    def with_columns(self, local: Block, encoding: Encoding) -> "DesignMatrix":
        """The same rows under another encoding."""
        other = copy(self)
        other._pieces, other.encoding = self._pieces.with_block(local), encoding
        return other

    def check_holdout(
        self, what: str, training: Mask, held_out: Mask, parameters: int = 0, is_site: bool = False
    ) -> None:
        """Collective. Let the policy judge a fit to some rows of `local`, and a score on others.

        Set `is_site` if the held-out rows are one site's.
        """
        gate = self._pieces.gate
        assert self.label is not None
        judges_both = is_site or not gate.is_pooled or gate.any(gate.policy.min_difference > 0)
        try:
            check_sizes(gate, self.kept, training, held_out, parameters)
            for rows in (training, held_out) if judges_both else (training,):
                check_levels(gate, self.encoding, self.local, self.label, rows)
        except PolicyError as error:
            raise PolicyError(f"with {what} held out, {error}") from None


def select_rows(
    selection: RowSelection, request: MatrixRequest, needed: list[Variable]
) -> list[RowCounts]:
    """Collective. Fix the rows of a loaded selection, and count them at each rank."""
    if request.plain:
        selection.load_sparse(request.plain)
    selection.settle(request.missing, set(needed), request.weights)
    gate, used = selection.gate, int(selection.kept.sum())
    people = selection.columns.people()
    told = [
        int(left_out.sum()) if gate.policy.allows_count(people.count(left_out)) else None
        for left_out in (selection.chosen & ~selection.kept, ~selection.chosen)
    ]
    own = [used, *told, not gate.policy.allows_rows(gate.people.fewest_in(used))]
    parts = gate.admit("the numbers of rows used and left out", used, own)
    check_variables(selection, request)
    counts = [RowCounts(s, *part) for s, part in zip(selection.columns.sites, parts, strict=True)]
    if not any(count.used for count in counts):
        parts = counts[:1] if selection.by_columns else counts
        filtered, incomplete = (
            "some" if None in numbers else f"{sum(filter(None, numbers)):,}"
            for numbers in ([c.filtered for c in parts], [c.incomplete for c in parts])
        )
        raise DataError(
            f"no rows are left: {filtered} are filtered out by `where` or a weight of zero, "
            f"and {incomplete} have missing values"
        )
    contributing = {count.site for count in counts if count.used}
    for count in counts:
        if count.site not in contributing and count.incomplete != 0:
            gate.warn(f"site {count.site!r} has no rows left, as each of them lacks some value")
    return counts


def build_design(
    selection: RowSelection,
    request: MatrixRequest,
    encoding: Encoding,
    counts: list[RowCounts],
    unknown: Unknown = "error",
    *,
    are_levels_checked: bool = False,
) -> DesignMatrix:
    """Collective. The matrix of the selected rows, not yet centred or scaled."""
    gate, formula, rows = selection.gate, request.formula, counts[selection.rank].used
    if selection.by_columns:
        layout, mine = _split_columns(selection, request, encoding, rows)
    else:
        width = encoding.intercept + len(encoding.sparse_columns) + sum(encoding.widths())
        layout = FederationMap.split(0, [c.used for c in counts], width, selection.columns.sites)
        mine = encoding
    held = sum(end - begin for begin, end in layout.intervals(selection.rank, 1))
    gate.check_size(rows, held, sum(count.used for count in counts))
    check_cells(selection, request, encoding, are_levels_checked)
    used = [
        *zip(request.predictors, encoding.variables, strict=True),
        (formula.response, encoding.label),
    ]
    for variable, coded in used:
        if variable and coded and not (variable.factor or variable.is_computed):
            reading = selection.readings.get(variable.label)
            warning = quantity_warning(coded.name, coded.levels or ())
            if warning and reading and not reading.is_declared:
                gate.warn(warning)

    with _at(gate.site):
        label = _row_values(selection, formula.response, encoding.label)
    weights = _row_values(selection, request.weights)
    offsets = [_row_values(selection, variable) for variable in formula.offsets]
    for variable in request.extras:
        if selection.kinds[variable] not in ("number", "boolean"):
            raise InputError(
                f"{variable.label!r} must be a number or a condition, and is "
                f"{selection.kinds[variable]}; compare it with ==, or for dates use days_between()"
            )
    extras = [np.array(selection.values[variable], np.float64) for variable in request.extras]
    strata = [
        values if isinstance(values, pl.Series) else pl.Series(values + 0.0)
        for values in map(selection.values.__getitem__, request.strata)
    ]
    values = {
        at: selection.values.pop(variable)
        for at, variable in enumerate(request.predictors)
        if variable in selection.values
    }
    with _at(gate.site):
        local = mine.build(values, selection.plain, rows, unknown)
    row_variables = [values for values in (label, weights, *offsets, *extras) if values is not None]
    check_block(gate, request, mine, local, row_variables)
    design = DesignMatrix(gate, local, layout, split=int(selection.by_columns))
    design.encoding, design.kept, design.counts = encoding, selection.kept, counts
    design.label, design.weights, design.extras, design.strata = label, weights, extras, strata
    design.offset = np.sum(np.array(offsets), axis=0) if offsets else None
    return design


def standardize(design: DesignMatrix, center: bool, scale: bool) -> None:
    """Collective. Agree on the columns' means and standard deviations, and apply them."""
    if center and design.encoding.sparse:
        raise UsageError("centring would make a sparse matrix dense; use `scale` alone")
    found = design.moments(design.weights)
    mean, spread = found.mean.copy(), np.sqrt(found.variance())
    if not np.isfinite(spread).all():
        name = design.names[int(np.isfinite(spread).argmin())]
        raise DataError(f"cannot centre or scale {name!r}, which has missing or huge values")
    spread[spread <= 4 * np.finfo(float).eps * np.abs(mean)] = 1  # constant, to rounding
    mean[: int(design.encoding.intercept)] = 0
    update = {
        "center": tuple(mean.tolist()) if center else None,
        "scale": tuple(spread.tolist()) if scale else None,
    }
    design.encoding = design.encoding.model_copy(update=update)
    apply_scaling(design)


def apply_scaling(design: DesignMatrix) -> None:
    mine = design.positions(1)
    center, scale = (
        None if whole is None else np.array(whole)[mine]
        for whole in (design.encoding.center, design.encoding.scale)
    )
    rescale(design.local, center, scale)


@contextmanager
def _at(site: str) -> Iterator[None]:
    """An encoding knows no site, so its errors get one here."""
    try:
        yield
    except DataError as error:
        raise DataError(f"site {site!r}: {error}") from None


def _row_values(
    selection: RowSelection, variable: Variable | None, coded: Coded | None = None
) -> Floats | None:
    """A value for each row. Its owner shares it with the ranks that hold other columns."""
    if variable is None:
        return None
    values = selection.values.get(variable)
    if values is not None:
        values = coded.encode(values) if coded else np.asarray(values)
    if selection.by_columns:
        what = f"sharing {variable.label!r} in a column-split fit"
        owner = selection.owner(variable.expression)
        values = selection.gate.broadcast(what, values, owner, row_level=True)
    return np.array(values)


def _split_columns(
    selection: RowSelection, request: MatrixRequest, encoding: Encoding, rows: int
) -> tuple[FederationMap, Encoding]:
    """The map of the columns, in the order asked for, and the encoding of this rank's own."""
    owners = []
    for term in request.formula.terms:
        ranks = {selection.owner(variable.expression) for variable in term}
        if len(ranks) > 1:
            raise InputError(f"{':'.join(v.label for v in term)} joins columns of different parts")
        owners.append(ranks.pop())
    by_column = [0] * encoding.intercept + selection.plain_owners
    by_column += np.repeat(np.array(owners, int), encoding.widths()).tolist()
    sites, pieces, begin = selection.columns.sites, [], 0
    runs = [(rank, len(list(run))) for rank, run in groupby(by_column)]
    for rank, length in runs + [(rank, 0) for rank in range(len(sites)) if rank not in by_column]:
        span = begin, begin + length
        pieces.append(Piece(rows=(0, rows), columns=span, site=sites[rank], rank=rank))
        begin += length
    rank, fills = selection.rank, encoding.sparse_fill
    mine = {
        "intercept": encoding.intercept and rank == 0,
        "terms": [
            term for term, owner in zip(encoding.terms, owners, strict=True) if owner == rank
        ],
        "sparse_fill": fills and np.array(fills)[np.array(selection.plain_owners) == rank],
    }
    return FederationMap.along(1, pieces), encoding.model_copy(update=mine)
