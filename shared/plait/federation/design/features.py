"""A table's features as one column each, for models that need no indicators and no imputation.

They are read a few at a time, so an algorithm that keeps them in a smaller form never holds the
whole part as floats. A factor is given as positions in its pooled levels. A level that is too rare
counts as missing, and is neither named nor refused.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from plait.arrays import Block, Floats
from plait.errors import DataError, InputError
from plait.federation.design.agree_encoding import agree_on_encoding
from plait.federation.design.build import DesignMatrix, RowCounts, build_design
from plait.federation.design.disclosure import check_variables
from plait.federation.design.encoding import Coded, Encoding, Unknown
from plait.federation.design.factors import column_of_levels, warn_of_unshared_levels
from plait.federation.design.request import MatrixRequest
from plait.federation.design.rows import RowSelection
from plait.federation.pooling.levels import count_levels, quantity_warning
from plait.formula.expression import names_in
from plait.formula.terms import Variable

_BATCH_CELLS = 1 << 21
# Each batch costs the algorithm some round trips.
_MAX_BATCHES = 10

SelectRows = Callable[[RowSelection, MatrixRequest], list[RowCounts]]


class Feature(NamedTuple):
    """`values` has NaN for what is missing. `counts` has the pooled rows of each level."""

    coded: Coded
    values: Floats
    counts: list[int]


class FeatureReader:
    """What `FederatedTable.features` gives. Its methods are collective.

    `rows` is a matrix without columns, which has the label and the weights. Its encoding lacks
    only the `variables`. For a sparse file, `sparse` has all the features, and there is no batch.
    """

    rows: DesignMatrix
    sparse: Block | None

    def __init__(
        self, selection: RowSelection, request: MatrixRequest, select_rows: SelectRows
    ) -> None:
        """`selection` has loaded what goes with each row, and no feature."""
        self._gate, self._columns, self._request = selection.gate, selection.columns, request
        if splines := [variable.label for variable in request.predictors if variable.spline]:
            raise InputError(f"this model takes no spline such as {splines[0]}; list its column")
        used = dict.fromkeys(name for v in request.predictors for name in names_in(v.expression))
        stored = [name for name in used if not selection.is_site(name)]
        types = {name: reading.type for name, reading in self._columns.readings(stored).items()}
        if len(stored) < len(used):
            self._gate.is_pooled = False  # A sum over one site's rows is that site's own.
        counts, self.sparse = _settle(selection, request, select_rows)
        bare = without_features(request)
        encoding = agree_on_encoding(selection, bare)
        self.rows = build_design(selection, bare, encoding, counts, are_levels_checked=True)
        update = {
            "types": {name: types.get(name, "text") for name in used} | encoding.types,
            "sparse_columns": tuple(request.plain),
            "sparse": bool(request.plain),
            "is_compact": True,
        }
        self.rows.encoding = encoding.model_copy(update=update)

    def __len__(self) -> int:
        return len(self._request.plain or self._request.predictors)

    def batches(self, min_count: int) -> Iterator[list[Feature]]:
        """The features in order. A level with fewer than `min_count` pooled rows is missing."""
        variables = self._request.predictors
        step = max(_BATCH_CELLS // max(self._columns.rows), -(-len(variables) // _MAX_BATCHES), 1)
        for begin in range(0, len(variables), step):
            yield self._read(variables[begin : begin + step], min_count)

    def _read(self, variables: Sequence[Variable], min_count: int) -> list[Feature]:
        selection = RowSelection(self._gate, self._columns, "rows")
        selection.kept = self.rows.kept.copy()
        selection.load(variables, [])
        selection.settle("keep", (), None)
        derived = tuple((variable,) for variable in variables if variable.is_derived)
        formula = replace(self._request.formula, response=None, terms=derived)
        check_variables(selection, replace(self._request, formula=formula, weights=None))
        factors = [v for v in variables if v.factor or selection.kinds[v] == "text"]
        levels = self._pool_levels(selection, factors, min_count) if factors else {}
        features = []
        for variable in variables:
            counts, has_rest = levels.get(variable, ({}, False))
            coded = Coded(
                name=variable.label,
                source=variable.source,
                levels=tuple(counts) if variable in levels else None,
                rest_is_missing=has_rest,
            )
            values = np.array(coded.encode(selection.values.pop(variable)))
            features.append(Feature(coded, values, list(counts.values())))
        return features

    def _pool_levels(
        self, selection: RowSelection, factors: Sequence[Variable], min_count: int
    ) -> dict[Variable, tuple[dict[Any, int], bool]]:
        """Each factor's common levels with their counts, and whether it has any others."""
        gate = self._gate
        columns = {v.label: column_of_levels(selection, v, None) for v in factors}
        own = {name: count_levels(column) for name, column in columns.items()}
        people = {name: gate.people.by_level(c) if len(c) else {} for name, c in columns.items()}
        sent = {
            name: {
                level: count
                for level, count in counts.items()
                if gate.is_pooled or gate.policy.allows_count(people[name][level])
            }
            for name, counts in own.items()
        }
        pooled = gate.union(sent, people, {v.label: max(min_count, v.lump_min) for v in factors})
        has_rest = gate.any([bool(own[name].keys() - pooled[name].keys()) for name in own])
        text = [v.label for v in factors if selection.kinds[v] == "text"]
        if len(set(self._columns.sites)) > 1:
            shared = {name: pooled[name] for name in text if not selection.is_site(name)}
            warn_of_unshared_levels(gate, self._columns.sites, sent, shared)
        for name in filter(selection.readings.__contains__, text):
            warning = quantity_warning(name, list(pooled[name]))
            if warning and not selection.readings[name].is_declared:
                gate.warn(warning)
        flags = zip(factors, has_rest.tolist(), strict=True)
        return {variable: (pooled[variable.label], flag) for variable, flag in flags}


def without_features(request: MatrixRequest) -> MatrixRequest:
    """The request for only what goes with each row."""
    options = replace(request.options, missing="keep", sparse=False)
    return replace(request, formula=replace(request.formula, terms=()), plain=(), options=options)


def build_compact(
    selection: RowSelection,
    request: MatrixRequest,
    encoding: Encoding,
    select_rows: SelectRows,
    unknown: Unknown,
) -> DesignMatrix:
    """Collective. The matrix of a loaded selection under an encoding that `is_compact`.

    Its columns are only for a model to predict from, so the policy does not judge their levels.
    """
    counts, plain = _settle(selection, request, select_rows)
    empty = {"variables": (), "terms": (), "sparse_columns": (), "sparse": False}
    bare = encoding.model_copy(update=empty)
    rows = build_design(selection, without_features(request), bare, counts, unknown)
    values = {at: selection.values.pop(variable) for at, variable in enumerate(request.predictors)}
    try:
        local = encoding.build(values, plain, counts[selection.rank].used, unknown)
    except DataError as error:
        raise DataError(f"site {selection.gate.site!r}: {error}") from None
    return rows.with_columns(local, encoding)


def _settle(
    selection: RowSelection, request: MatrixRequest, select_rows: SelectRows
) -> tuple[list[RowCounts], Block | None]:
    """Fix the rows, whichever features they lack. Also gives the columns of a sparse file."""
    if selection.by_columns:
        raise InputError("this model needs whole rows, so a dataset that is split by rows")
    counts = select_rows(selection, replace(without_features(request), plain=request.plain))
    plain, selection.plain = selection.plain, None
    return counts, plain
