"""What `FederatedTable.matrix` was asked for, as a formula and its options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from plait.errors import InputError, UsageError
from plait.federation.design.rows import Missing, RowSelection
from plait.formula.expression import names_in
from plait.formula.terms import Formula, Variable, parse_factor, parse_feature, parse_formula


@dataclass(frozen=True, kw_only=True)
class MatrixOptions:
    """The keywords of `FederatedTable.matrix`, which describes them."""

    label: str | None = None
    classes: bool = False
    weights: str | None = None
    offset: str | None = None
    key: str | None = None
    cluster: str | None = None
    by: str | None = None
    extras: Sequence[str] = ()
    strata: Sequence[str] = ()
    missing: Missing | None = None
    categorical: Sequence[str] = ()
    bins: Mapping[str, int | Sequence[float]] = field(default_factory=dict)
    binning: Literal["width", "count"] = "width"
    drop_first: bool = False
    center: bool = False
    scale: bool = False
    sparse: bool | None = None


@dataclass(frozen=True)
class MatrixRequest:
    """A list of columns becomes a formula too, but for `plain` columns of a sparse file."""

    formula: Formula
    options: MatrixOptions
    weights: Variable | None
    is_formula: bool = False
    plain: Sequence[str] = ()
    cluster: Variable | None = None
    by: Variable | None = None
    extras: tuple[Variable, ...] = ()
    strata: tuple[Variable, ...] = ()

    @property
    def predictors(self) -> list[Variable]:
        return list(dict.fromkeys(variable for term in self.formula.terms for variable in term))

    @property
    def row_variables(self) -> list[Variable]:
        """What goes with each row beside the matrix: the label, weight, offsets and extras."""
        beside = self.formula.response, self.weights, *self.formula.offsets, *self.extras
        return [variable for variable in beside if variable]

    @property
    def groupings(self) -> list[Variable]:
        """The variables that only divide the rows: `by` and the strata."""
        return [variable for variable in (self.by, *self.strata) if variable]

    def with_variables(self, change: Callable[[Variable], Variable]) -> "MatrixRequest":
        formula = self.formula
        changed = {
            variable: change(variable) for variable in (*self.predictors, *self.row_variables)
        }
        formula = Formula(
            formula.response and changed[formula.response],
            formula.intercept,
            tuple(tuple(changed[variable] for variable in term) for term in formula.terms),
            tuple(changed[offset] for offset in formula.offsets),
        )
        return replace(
            self,
            formula=formula,
            weights=self.weights and changed[self.weights],
            cluster=self.cluster and change(self.cluster),
            by=self.by and change(self.by),
            extras=tuple(changed[extra] for extra in self.extras),
            strata=tuple(map(change, self.strata)),
        )

    @property
    def missing(self) -> Missing:
        # Two matrices of one table must not quietly end up with different rows. A formula brings
        # its response along, so it can drop them as statisticians expect.
        return self.options.missing or ("drop" if self.is_formula else "error")


def column_or_expression(selection: RowSelection, text: str | None, what: str) -> Variable | None:
    """A column, whatever characters its name holds, or else an expression."""
    if text is None:
        return None
    if text in selection.columns:
        return Variable.column(text)
    try:
        return Variable.parse(text, what)
    except InputError:
        if not set(text) & set("()<>=*+`"):
            selection.resolve(text)  # it looks like a name, so say that there is no such column
        raise


def _grouping(selection: RowSelection, text: str | None) -> Variable | None:
    if text is None:
        return None
    factor = None if text in selection.columns else parse_factor(text, selection.resolve)
    variable = factor or column_or_expression(selection, text, "`by`")
    return variable and replace(variable, factor=True)


def parse_request(
    selection: RowSelection, wanted: str | Sequence[str] | None, options: MatrixOptions
) -> MatrixRequest:
    if options.missing not in (None, *get_args(Missing)):
        raise UsageError(f"`missing` must be one of {', '.join(get_args(Missing))}")
    label = column_or_expression(selection, options.label, "label")
    weights = column_or_expression(selection, options.weights, "weights")
    offset = column_or_expression(selection, options.offset, "offset")
    key = None if options.key is None else Variable.column(options.key)
    cluster = None if options.cluster is None else Variable.column(options.cluster)
    by = _grouping(selection, options.by)
    if (cluster or by) and selection.by_columns:
        raise InputError("`cluster` and `by` need a dataset that is split by rows")
    reserved = [variable for variable in (label, weights, offset, key, cluster, by) if variable]
    extras, strata = (
        tuple(filter(None, (column_or_expression(selection, text, "expression") for text in texts)))
        for texts in (options.extras, options.strata)
    )
    if (extras or strata) and selection.by_columns:
        raise InputError("`extras` and `strata` need a dataset that is split by rows")
    strata = tuple(replace(variable, factor=True) for variable in strata)
    reserved += [*extras, *strata]
    taken = {selection.resolve(name) for v in reserved for name in names_in(v.expression)}
    others = [name for name in selection.columns.names if name not in taken]

    plain: Sequence[str] = ()
    is_formula = isinstance(wanted, str) and "~" in wanted
    if isinstance(wanted, str) and is_formula:
        formula = parse_formula(wanted, others, selection.resolve)
        if formula.response and label:
            raise UsageError("give a formula with a response, or a label, but not both")
        label = formula.response or label
    else:
        names = others if wanted is None else [wanted] if isinstance(wanted, str) else list(wanted)
        if not names:
            raise InputError("a matrix needs at least one column")
        factors = {selection.resolve(name) for name in (*options.categorical, *options.bins)}
        unknown = (name for name in names if "(" in name and name not in selection.columns)
        calls = {name: parse_feature(name, selection.resolve) for name in unknown}
        columns = selection.columns
        is_derived = columns.has_derived and any(map(columns.is_derived, names))
        if columns.is_sparse and not (factors or calls or is_derived):
            plain, names = names, []
        terms = [
            (calls.get(name) or Variable.column(name, selection.resolve(name) in factors),)
            for name in names
        ]
        formula = Formula(None, False, tuple(terms))
    if is_formula and (options.categorical or options.bins or options.drop_first):
        raise UsageError("`categorical`, `bins` and `drop_first` go with a list of columns")
    if label and options.classes:
        label = replace(label, factor=True)
    offsets = (*formula.offsets, *([offset] if offset else []))
    formula = replace(formula, response=label, offsets=offsets)
    return MatrixRequest(formula, options, weights, is_formula, plain, cluster, by, extras, strata)
