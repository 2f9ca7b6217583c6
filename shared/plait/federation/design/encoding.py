"""An agreed rule that turns rows into a matrix of numbers.

An encoding is a plain value. The sites agree on it once; a model keeps its JSON form, and applies
it to new rows without a group. A matrix's columns are the intercept and those of each term, or
else the columns of a sparse file as they are.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.arrays import Block, Floats, assemble_terms, rescale
from plait.errors import DataError
from plait.federation.design.comparisons import respell_literals, with_dates
from plait.federation.harmonise.derivations import Derivations
from plait.federation.pooling.levels import level_name
from plait.formula.evaluate import Values, evaluate, is_missing, type_of, values_of
from plait.formula.expression import SAVED, Expression, Name, names_in, parse_expression
from plait.formula.splines import SplineKind, spline_columns
from plait.readers import ColumnType, Source, as_source, read_sparse, read_table
from plait.readers.names import Names
from plait.readers.single import holds_dates
from plait.readers.types.inference import Reading
from plait.spec.harmonising import Steps
from plait.spec.read import ReadOptions
from plait.spec.strict import StrictModel

Level = bool | float | str
Unknown = Literal["error", "ignore"]
Term = tuple[tuple[int, int], ...]
OTHER = "other"


class Coded(StrictModel):
    """One variable: the expression `source`, called `name`.

    A factor has `levels`, the reference first. With `edges`, a level is the number of a bin.
    `fill` stands in for a missing value. With `lumps`, a level that is not listed is `other`,
    and with `rest_is_missing` it is missing.
    A `spline` has a column for each of its `knots` but one. They include the outer two.
    """

    name: str
    source: str
    levels: tuple[Level, ...] | None = None
    edges: tuple[float, ...] | None = None
    fill: Level | None = None
    lumps: bool = False
    rest_is_missing: bool = False
    spline: SplineKind | None = None
    knots: tuple[float, ...] = ()

    @property
    def expression(self) -> Expression:
        return parse_expression(self.source, SAVED)

    def level_names(self) -> list[str]:
        if self.edges is not None:
            ends = ["-inf", *map(level_name, self.edges), "inf"]
            return [f"[{ends[int(n)]}, {ends[int(n) + 1]})" for n in self.levels or ()]
        return [level_name(level) for level in self.levels or ()]

    def encode(self, values: Values, unknown: Unknown = "error") -> Floats:
        """Numbers, or for a factor its levels' positions: -1 if unknown, NaN if missing."""
        if self.levels is None and self.fill is None:
            return np.asarray(values)
        missing = is_missing(values)
        if self.levels is None:
            numbers = np.asarray(values)
            return np.where(missing, float(self.fill or 0), numbers) if missing.any() else numbers
        codes = self._positions(values).astype(np.float64)
        if self.lumps:
            codes[codes < 0] = self.levels.index(OTHER)
        elif self.rest_is_missing:
            missing = missing | (codes < 0)
        codes[missing] = np.nan if self.fill is None else self.levels.index(self.fill)
        if unknown == "error" and (codes < 0).any():
            raise DataError(f"{self.name!r} has a level that the model has not seen")
        return codes

    def _positions(self, values: Values) -> NDArray[Any]:
        if isinstance(values, pl.Series):
            names = [str(level) for level in self.levels or ()]
            if _have_fixed_decimals(names):  # Older models of DECIMAL columns have such levels.
                values = values.replace({name.rstrip("0").rstrip("."): name for name in names})
            known = pl.Enum(names)
            codes = values.cast(known, strict=False).to_physical()
            return codes.cast(pl.Int64).fill_null(-1).to_numpy()
        if self.edges is not None:
            values = bin_numbers(values, self.edges)
        levels = np.array(
            [np.nan if v == OTHER else v for v in (*(self.levels or ()), OTHER)], float
        )
        order = np.argsort(levels)
        # Older models of 32-bit columns have levels such as 0.10000000149011612.
        if any(len(repr(level)) > 11 for level in levels.tolist()):
            is_fraction = (np.abs(values) < 2**23) & (values != np.rint(values))
            widened = np.where(is_fraction, values, 0).astype(np.float32)
            values = np.where(is_fraction & ~np.isin(values, levels), widened, values)
        found = order[np.searchsorted(levels[order], values)]
        return np.where(levels[found] == values, found, -1)


class Encoding(StrictModel):
    """How rows become a matrix. `model_dump(mode="json")` stores it, `model_validate` reads it.

    A term is a product of (position in `variables`, how many leading levels are left out).
    `center` and `scale` have one entry for each column of the matrix. `derive` has those of the
    dataset's derivations that the variables use, and `types` has the types of their inputs.
    If it `is_compact`, a factor has one column with its level's position, and a row that lacks a
    value has NaN there and still counts as complete.
    """

    types: dict[str, ColumnType]
    intercept: bool = False
    sparse_columns: tuple[str, ...] = ()
    sparse_fill: tuple[float, ...] | None = None
    variables: tuple[Coded, ...] = ()
    terms: tuple[Term, ...] = ()
    center: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    sparse: bool = False
    is_compact: bool = False
    label: Coded | None = None
    offsets: tuple[Coded, ...] = ()
    derive: Steps = ()
    date_format: str | dict[str, str] | None = None

    @property
    def names(self) -> list[str]:
        """The matrix's columns, such as `intercept`, `age`, `cp=2` and `age:cp=2`."""
        names = [*["intercept"] * self.intercept, *self.sparse_columns]
        for term in self.terms:
            parts = [self._spellings(*use) for use in reversed(term)]
            names += [":".join(reversed(choice)) for choice in product(*parts)]
        return names

    @property
    def derivations(self) -> Derivations:
        return Derivations(self.derive, "the model")

    def type_of(self, coded: Coded) -> ColumnType:
        """The type of a variable's values."""
        return type_of(self.derivations.expand(coded.expression), self.types)

    def widths(self) -> list[int]:
        """How many columns each term has."""
        return [prod(self._width(*use) for use in term) for term in self.terms]

    def source(self, rows: Any, read: ReadOptions | Mapping[str, Any] | None) -> Source:
        """New rows, read with the dataset's `date_format` unless `read` has one."""
        given = read.model_dump() if isinstance(read, ReadOptions) else dict(read or {})
        return as_source(
            rows, given | {"date_format": given.get("date_format") or self.date_format}
        )

    def apply(
        self,
        rows: Any,
        read: ReadOptions | Mapping[str, Any] | None = None,
        unknown: Unknown = "error",
    ) -> Block:
        """The matrix of new rows: a file's path, a frame, a dict of columns or a list of dicts.

        A row gets NaN where a value is missing and has no fill, or is not finite. With
        `unknown="ignore"`, a level that was not agreed sets none of its factor's columns.
        """
        source = self.source(rows, read)
        values, count = self._evaluate(self.variables, source)
        plain = None
        if self.sparse_columns:
            plain = read_sparse(source, self.sparse_columns)
            count = plain.shape[0]
        block = self.build(dict(enumerate(values)), plain, count, unknown)
        return rescale(block, self.center, self.scale)

    def offset(
        self, rows: Any, read: ReadOptions | Mapping[str, Any] | None = None
    ) -> Floats | float:
        """The sum of the model's offsets for new rows; 0 if it has none."""
        if not self.offsets:
            return 0.0
        total: Floats = np.sum(self._evaluate(self.offsets, self.source(rows, read))[0], axis=0)
        return total

    def build(
        self,
        values: dict[int, Values],
        plain: Block | None,
        rows: int,
        unknown: Unknown = "error",
    ) -> Block:
        """The unscaled matrix, from the values of the variables, which it uses up."""
        numbers = {at: self.variables[at].encode(values.pop(at), unknown) for at in list(values)}
        if plain is not None and self.sparse_fill is not None:
            gaps = np.isnan(plain.data)
            plain.data[gaps] = np.array(self.sparse_fill)[plain.indices[gaps]]
        levels = {at: len(v.levels) for at, v in enumerate(self.variables) if v.levels is not None}
        if self.is_compact:
            numbers |= {at: np.where(numbers[at] < 0, np.nan, numbers[at]) for at in levels}
            levels = {}
        terms: list[Term] = [*[()] * self.intercept, *self.terms]
        if plain is not None:
            return plain if self.sparse else plain.toarray(order="F")
        if not any(variable.spline for variable in self.variables):
            return assemble_terms(terms, numbers, levels, rows, self.sparse)
        split, order = self._split_splines(terms, numbers)
        block = assemble_terms(split, numbers, levels, rows, self.sparse)
        return block if (np.diff(order) > 0).all() else block[:, np.argsort(order)]

    def _split_splines(
        self, terms: list[Term], numbers: dict[int, Floats]
    ) -> tuple[list[Term], list[int]]:
        """Terms in which each column of a spline is a variable, which is added to `numbers`.

        Also where each of their columns belongs among the `names`.
        """
        columns, end = {}, len(self.variables)
        for at in list(numbers):
            if kind := (variable := self.variables[at]).spline:
                basis = spline_columns(kind, np.array(variable.knots), numbers.pop(at))
                numbers.update(enumerate(basis, end))
                columns[at], end = range(end, end + len(basis)), end + len(basis)
        split: list[Term] = []
        order: list[int] = []
        for term in terms:
            choices = [[(c, skipped) for c in columns.get(at, [at])] for at, skipped in term]
            split += [choice[::-1] for choice in product(*reversed(choices))]
            widths = [self._width(*use) for use in term]
            places = len(order) + np.arange(prod(widths)).reshape(widths, order="F")
            splines_last = sorted(range(len(term)), key=lambda axis: term[axis][0] in columns)
            order += np.transpose(places, splines_last).ravel(order="F").tolist()
        return split, order

    def _width(self, at: int, skipped: int) -> int:
        levels, knots = self.variables[at].levels, self.variables[at].knots
        if knots:
            return len(knots) - 1
        return 1 if levels is None or self.is_compact else max(len(levels) - skipped, 0)

    def _spellings(self, at: int, skipped: int) -> list[str]:
        variable = self.variables[at]
        if variable.knots:
            return [f"{variable.name}{number}" for number in range(1, len(variable.knots))]
        if variable.levels is None or self.is_compact:
            return [variable.name]
        return [f"{variable.name}={level}" for level in variable.level_names()[skipped:]]

    def _evaluate(self, variables: Iterable[Coded], source: Source) -> tuple[list[Values], int]:
        saved = usable = self.derivations
        if self.derive:
            held = Names([source.open().names])
            usable = saved.for_table(lambda name: held.find(name) is not None)
        expressions = [usable.expand(variable.expression) for variable in variables]
        types = {
            name: self.types.get(name) or type_of(saved.expand(Name(name)), self.types)
            for expression in expressions
            for name in names_in(expression)
        }
        if not types and self.sparse_columns:
            return [], 0
        readings = {name: Reading.of(type) for name, type in types.items()}
        readings = with_dates(expressions, readings, lambda names: holds_dates(source, names))
        expressions = [respell_literals(expression, readings) for expression in expressions]
        frame = read_table(source, readings or None)
        columns: Mapping[str, Values] = {name: values_of(frame[name]) for name in types}
        values = [evaluate(expression, columns, frame.height) for expression in expressions]
        finite = [
            v if isinstance(v, pl.Series) else np.where(np.isinf(v), np.nan, v) for v in values
        ]
        return finite, frame.height


def _have_fixed_decimals(levels: list[str]) -> bool:
    numbers = [re.fullmatch(r"-?\d+\.(\d\d+)", level) for level in levels]
    return all(numbers) and len({len(number[1]) for number in numbers if number}) == 1


def bin_numbers(values: Floats, edges: Iterable[float]) -> Floats:
    """Bin 0 lies below the first edge, and an edge belongs to the bin above it."""
    return np.where(np.isnan(values), np.nan, np.searchsorted(list(edges), values, side="right"))
