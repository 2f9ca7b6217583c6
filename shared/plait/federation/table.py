"""The table that an algorithm sees as `task.data`."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import polars as pl

from plait.arrays import Mask
from plait.collective import Group
from plait.errors import DataError, UsageError
from plait.federation.design.agree_encoding import agree_on_encoding
from plait.federation.design.build import (
    DesignMatrix,
    apply_scaling,
    build_design,
    select_rows,
    standardize,
)
from plait.federation.design.encoding import Coded, Encoding, Unknown
from plait.federation.design.request import Options, Recipe, column_or_expression, write_recipe
from plait.federation.design.rows import Selection
from plait.federation.pooling.party import Party
from plait.federation.schema.columns import Columns
from plait.federation.schema.row_keys import compare_keys
from plait.formula.expression import Call, Expression, parse_expression
from plait.formula.terms import Formula, Variable
from plait.policy import Policy
from plait.readers import FileSource, Source
from plait.readers.edges import Edges, read_edges
from plait.spec.maps import FederationMap
from plait.spec.part import Axis


class FederatedTable:
    """A table of which this task holds some rows or, along the axis "columns", some columns.

    It is lazy: nothing is read until it is needed. But for `where`, `disclose` and those about
    edges, its members are collective: all ranks use them in the same order with the same arguments.
    """

    def __init__(self, group: Group, source: Source, policy: Policy, axis: Axis = "rows") -> None:
        self.site, self.policy, self.axis = source.site, policy, axis
        self.columns = Columns(group, source, policy, axis)
        self._party = Party(group, source.site, policy)
        self._source = source
        self._conditions: tuple[Expression, ...] = ()
        self._mask: Mask | None = None

    @property
    def names(self) -> list[str]:
        """The agreed names of the columns."""
        return self.columns.names

    @property
    def map(self) -> FederationMap:
        """The map of the whole table, before any `where`."""
        columns = self.columns
        if self.axis == "rows":
            return FederationMap.split(0, columns.rows, len(columns.names), columns.sites)
        seen: set[str] = set()
        widths = []
        for rank in range(len(columns.sites)):
            widths.append(len(set(columns.held(rank)) - seen))
            seen.update(columns.held(rank))
        return FederationMap.split(1, widths, columns.rows[0], columns.sites)

    @property
    def is_edge_list(self) -> bool:
        """Whether this part is read with `format: edges`, and so has `edges` but no columns."""
        return isinstance(self._source, FileSource) and self._source.part.read.format == "edges"

    def where(self, condition: str | None) -> "FederatedTable":
        """The rows of which `condition` is true, and not false or unknown. None keeps them all."""
        narrowed = copy(self)
        if condition is not None:
            narrowed._conditions += tuple(_clauses(parse_expression(condition, "`where`")))
            narrowed._mask = None
        return narrowed

    def disclose(self, what: str) -> None:
        """Declare that `what` will send values of single rows. The site's policy may refuse."""
        self._party.disclose_rows(what)

    def mask(self) -> Mask:
        """Which of this part's rows pass `where`."""
        if self._mask is None:
            selection = self._selection()
            selection.load([], self._conditions)
            selection.settle("keep", (), None)
            self._mask = selection.kept
        return self._mask.copy()

    def frame(self, names: Sequence[str]) -> pl.DataFrame:
        """This part's rows that pass `where`, as they were read."""
        kept, frame = self.mask(), self.columns.frame(list(names))
        return frame if kept.all() or not frame.width else frame.filter(pl.Series(kept))

    def edges(self, *, weighted: bool = True) -> Edges:
        """This part as an edge list. It is not collective, and takes no `where`."""
        if self._conditions:
            raise UsageError("`where` does not apply to an edge list")
        return read_edges(self._source, self.policy, weighted)

    def matrix(self, columns: str | Sequence[str] | None = None, **options: Any) -> DesignMatrix:
        """Agree on an encoding of some columns, or of a formula such as "y ~ a * b", and apply it.

        Without `columns`, it takes all that no option names. Text gets a column for each level.

        label, weights, offset: a column or an expression, given for the same rows as the matrix.
        classes: treat the label as a factor even if it is a number.
        key: along the axis "columns", a column that must be equal in all parts.
        missing: "error" (the default for a list), "drop" (for a formula), "keep" as NaN, or
            "impute" the pooled mean or most common level.
        categorical: columns of numbers to treat as factors.
        bins: for a column, its bins' inner edges, or a number of bins.
        binning: whether a number of bins are equal in "width" or in "count".
        drop_first: give a factor's first level no column.
        center, scale: subtract each column's pooled mean; divide by its standard deviation.
        sparse: whether `local` is a SciPy CSR array. By default it is for a sparse file's columns.
        """
        selection, chosen = self._selection(), Options(**options)
        recipe = write_recipe(selection, columns, chosen)
        self._load(selection, recipe)
        counts = select_rows(selection, recipe, recipe.companions)
        design = build_design(selection, recipe, agree_on_encoding(selection, recipe), counts)
        if chosen.center or chosen.scale:
            standardize(design, chosen.center, chosen.scale)
        return design

    def encode(
        self,
        encoding: Encoding,
        *,
        label: bool = True,
        weights: str | None = None,
        key: str | None = None,
        unknown: Unknown = "error",
    ) -> DesignMatrix:
        """Apply a stored encoding. Rows are dropped if they lack a value that it cannot fill."""

        def variable(coded: Coded, role: str) -> Variable:
            # `C(f)` and `f` are stored alike, and must stay two variables.
            parsed, factor = coded.expression, coded.levels is not None
            return Variable(parsed, parsed, coded.source, coded.name, factor, role)

        selection = self._selection()
        predictors = [variable(coded, str(at)) for at, coded in enumerate(encoding.variables)]
        formula = Formula(
            variable(encoding.label, "label") if label and encoding.label else None,
            encoding.intercept,
            tuple(tuple(predictors[at] for at, _ in term) for term in encoding.terms),
            tuple(variable(coded, "offset") for coded in encoding.offsets),
        )
        fills = encoding.sparse_fill or any(v.fill is not None for v in encoding.variables)
        options = Options(key=key, missing="impute" if fills else "drop")
        weight = column_or_expression(selection, weights, "weights")
        recipe = Recipe(formula, options, weight, plain=encoding.sparse_columns)
        self._load(selection, recipe)
        for name, kind in selection.types.items():
            if ((fitted := encoding.types.get(name, kind)) == "text") != (kind == "text"):
                raise DataError(f"{name!r} is a {kind} column here, and was {fitted} in the model")
        counts = select_rows(selection, recipe, recipe.companions)
        design = build_design(selection, recipe, encoding, counts, unknown)
        apply_scaling(design)
        return design

    def _selection(self) -> Selection:
        return Selection(self._party, self.columns, self.axis)

    def _load(self, selection: Selection, recipe: Recipe) -> None:
        if recipe.options.key is not None and self.axis == "columns":
            compare_keys(self._party, self.columns, recipe.options.key)
        selection.load([*recipe.predictors, *recipe.companions], self._conditions)


def _clauses(condition: Expression) -> Iterator[Expression]:
    """The sides of `and`, apart, since different parts may hold their columns."""
    if isinstance(condition, Call) and condition.function == "and":
        for side in condition.arguments:
            yield from _clauses(side)
    else:
        yield condition
