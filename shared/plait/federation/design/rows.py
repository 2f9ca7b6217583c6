"""Which rows of a table a matrix uses, and the values of its variables in those rows.

A row is filtered out unless `where` is true of it and its weight is not zero. Of the others, it is
incomplete if it lacks a value that is needed. When the table is split by columns, each variable
has an owner, the first rank that holds all its columns, and the ranks agree on the rows.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl
from scipy import sparse

from plait.arrays import Mask
from plait.errors import DataError, InputError
from plait.federation.design import comparisons
from plait.federation.pooling.gate import Gate
from plait.federation.schema.columns import Columns
from plait.formula.evaluate import Values, evaluate, is_missing, take, type_of, values_of
from plait.formula.expression import Expression, Name, names_in, rounding_matters_in
from plait.formula.terms import Variable
from plait.readers import ColumnType
from plait.readers.types.inference import Reading
from plait.spec.part import Axis

Missing = Literal["error", "drop", "impute", "keep"]
SITE = "site"
_UNDEFINED = "{} is not a finite number; `where` can skip rows"


class RowSelection:
    """Collective. `load` takes the variables, `settle` fixes the rows."""

    def __init__(self, gate: Gate, columns: Columns, axis: Axis) -> None:
        self.gate, self.columns, self.by_columns = gate, columns, axis == "columns"
        self.rank = gate.rank
        self.rows = columns.rows[self.rank]
        self.types: dict[str, ColumnType] = {}
        self.readings: dict[str, Reading] = {}
        self.kinds: dict[Variable, ColumnType] = {}
        self.values: dict[Variable, Values] = {}
        self.ids: pl.Series | None = None
        self._ids_name = ""
        self.plain: sparse.csr_array | None = None
        self.plain_owners: list[int] = []
        self.kept: Mask = np.ones(self.rows, bool)
        self.chosen = self.kept
        """The rows that are not filtered out. Those that are complete too are `kept`."""
        self._read: dict[str, Values] = {}
        self._holders: dict[str, set[int]] = {}
        if self.by_columns:
            for rank in range(gate.size):
                for name in columns.held(rank):
                    self._holders.setdefault(name, set()).add(rank)

    def is_site(self, name: str) -> bool:
        """`site` is the name of a row's site, unless the table has a column of that name."""
        return name == SITE and not self.by_columns and name not in self.columns

    def resolve(self, name: str) -> str:
        return name if self.is_site(name) else self.columns.resolve(name)

    def owner(self, expression: Expression) -> int:
        """The rank that evaluates an expression: this one, if the table is split by rows."""
        if not self.by_columns:
            return self.rank
        names = list(names_in(expression))
        ranks = set(range(self.gate.size))
        if ranks := ranks.intersection(*(self._holders[self.resolve(name)] for name in names)):
            return min(ranks)
        raise InputError(f"no one part holds all of {', '.join(map(repr, sorted(set(names))))}")

    def load(
        self,
        variables: Iterable[Variable],
        conditions: Sequence[Expression],
        dates: Collection[str] = (),
    ) -> None:
        """Read and evaluate, and filter the rows by `conditions`. `dates` are read as dates."""
        variables = list(dict.fromkeys(variables))
        expressions = [*(variable.expression for variable in variables), *conditions]
        names = list(dict.fromkeys(name for e in expressions for name in names_in(e)))
        stored = [name for name in names if not self.is_site(name)]
        self.readings = readings = self._choose_readings(stored, variables, expressions, dates)
        self.types = {n: readings[n].type if n in readings else "text" for n in names}
        self.kinds = {v: type_of(v.expression, self.types) for v in variables}
        if any(type_of(condition, self.types) != "boolean" for condition in conditions):
            raise InputError("`where` must be a condition, such as age >= 40")
        mine = [self.owner(expression) == self.rank for expression in expressions]
        respelled = [comparisons.respell_literals(e, readings) for e in expressions]
        self._read = dict(self._read_columns(readings))
        self._warn_of_comparisons(expressions)
        if len(stored) < len(names):
            self.gate.is_pooled = False  # A sum over one site's rows is that site's own.
            self._read[SITE] = pl.repeat(self.gate.site, self.rows, dtype=pl.String, eager=True)
        for at, expression in enumerate(respelled):
            if mine[at] and at < len(variables):
                self.values[variables[at]] = evaluate(expression, self._read, self.rows)
            elif mine[at]:
                self.kept &= np.asarray(evaluate(expression, self._read, self.rows)) == 1
        self._agree_on_rows()

    def is_stored(self, column: Variable) -> bool:
        return not (column.is_computed or self.is_site(column.label))

    def is_identifier(self, column: Variable) -> bool:
        """Whether this site's policy says that a column identifies people."""
        own = self.columns.own_name(column.label) if self.is_stored(column) else None
        real = self.columns.part.real_columns(own) if own else []
        return any(map(self.gate.policy.is_identifier, real))

    def load_ids(self, column: Variable) -> None:
        """Take a column that only groups rows. Unless it `is_stored`, `load` must have had it."""
        if self.is_stored(column):
            self.ids = self.columns.keys(column.label)
        else:
            self.ids = pl.Series(self.values[column])
        if self.ids.dtype.is_float():
            self.ids = self.ids.fill_nan(None) + 0.0
        self._ids_name = column.label

    def load_sparse(self, names: Sequence[str]) -> None:
        """Read columns of a sparse file, all at once."""
        self.plain = self.columns.sparse(list(names))
        self.plain_owners = [self.rank] * len(names)
        if self.by_columns:  # a column that several parts hold is taken from its owner alone
            self.plain_owners = [self.owner(Name(name)) for name in names]
            held = np.array([self.columns.holds(name) for name in names])
            self.plain = self.plain[:, np.array(self.plain_owners)[held] == self.rank]

    def settle(
        self, missing: Missing, needed: Collection[Variable], weights: Variable | None
    ) -> None:
        """Keep the rows that can be used, for the gate to `admit`. `needed` is never imputed."""
        if weights in self.values:
            self.kept &= np.asarray(self.values[weights]) != 0
        if weights:
            self._agree_on_rows()
        self.chosen = self.kept.copy()
        undefined = []
        for variable, values in self.values.items():
            gaps, faults = self._gaps(variable, values)
            if faults is not None:
                undefined.append((variable, faults))
            if gaps is not None:
                self._treat(gaps, variable.label, missing, variable in needed)
        if self.plain is not None and np.isnan(self.plain.data).any():
            entries = np.flatnonzero(np.isnan(self.plain.data))
            gaps = np.zeros(self.rows, bool)
            gaps[np.searchsorted(self.plain.indptr, entries, side="right") - 1] = True
            self._treat(gaps, "a feature", missing, needed=False)
        if self.ids is not None:
            self._treat(self.ids.is_null().to_numpy(), self._ids_name, missing, needed=True)
        present = self._present() if self.gate.check_rows else {}
        self._read = {}
        self._agree_on_rows()
        for variable, faults in undefined:
            self._refuse(faults, _UNDEFINED.format(variable.label))
        if weights in self.values:
            self._refuse(np.asarray(self.values[weights]) < 0, "a weight is negative")
        if self.gate.check_rows:
            self.gate.check_rows(self.kept, present)
        self.gate.people, self.gate.has_rows_in_use = self.columns.people()[self.kept], True
        if not self.kept.all():
            for variable, values in self.values.items():
                self.values[variable] = take(values, self.kept)
            self.plain = None if self.plain is None else self.plain[self.kept]
            self.ids = None if self.ids is None else self.ids.filter(self.kept)

    def _choose_readings(
        self,
        names: list[str],
        variables: Sequence[Variable],
        expressions: Sequence[Expression],
        dates: Collection[str],
    ) -> dict[str, Reading]:
        readings = self.columns.readings(names)
        exact = {name for e in expressions for name in rounding_matters_in(e)}
        exact |= {name for v in variables if v.factor for name in names_in(v.expression)}
        for name, reading in readings.items():
            if name in dates:
                readings[name] = Reading.of("date")
            elif reading.type == "number" and name not in exact:
                readings[name] = replace(reading, form="stored")
        return comparisons.with_dates(expressions, readings, self.columns.holds_dates)

    def _warn_of_comparisons(self, expressions: Sequence[Expression]) -> None:
        found = list(comparisons.find_comparisons(expressions, self.readings))
        doubts = self.columns.date_warnings
        comparisons.warn_of_comparisons(self.gate, found, self.readings, self._read, doubts)
        if self.is_site(SITE):
            for comparison in comparisons.find_comparisons(expressions, {SITE: Reading("text")}):
                for literal in () if comparison.is_ordered else comparison.literals:
                    if literal not in self.columns.sites:
                        self.gate.warn(comparisons.no_match_warning(SITE, literal))

    def _read_columns(self, readings: Mapping[str, Reading]) -> Iterator[tuple[str, Values]]:
        names = [name for name, reading in readings.items() if reading.form == "stored"]
        if self.columns.is_sparse and names:
            block = self.columns.sparse(names).tocsc()
            for at, name in enumerate(filter(self.columns.holds, names)):
                yield name, block[:, [at]].toarray().ravel()
            readings = {name: r for name, r in readings.items() if r.form != "stored"}
        for frame in self.columns.batches(readings):
            self.columns.part.stored.release()
            yield from ((series.name, values_of(series)) for series in frame)

    def defined(self, variable: Variable, kept: Mask) -> Values:
        """A loaded variable's values in some rows. It is refused if it fails in one of them."""
        _, faults = self._gaps(variable, self.values[variable])
        if faults is not None:
            self._refuse(faults & kept, _UNDEFINED.format(variable.label))
        return self.values[variable]

    def _present(self) -> dict[str, Mask]:
        """For each column that this rank's variables use, the rows that have a value."""
        names = dict.fromkeys(name for v in self.values for name in names_in(v.expression))
        return {
            real: ~is_missing(self._read[name])
            for name in names
            for real in self.columns.for_ledger(name)
        }

    def _gaps(self, variable: Variable, values: Values) -> tuple[Mask | None, Mask | None]:
        """Rows where a value is missing, and rows where the expression itself fails, as log(0)."""
        gaps = is_missing(values)
        if not variable.is_computed:
            return (gaps if gaps.any() else None), None
        inputs = [is_missing(self._read[name]) for name in set(names_in(variable.expression))]
        explained = gaps & np.any(inputs, axis=0)
        faults = (gaps if isinstance(values, pl.Series) else ~np.isfinite(values)) & ~explained
        return (explained if explained.any() else None), (faults if faults.any() else None)

    def _treat(self, gaps: Mask, label: str, missing: Missing, needed: bool) -> None:
        if missing == "error":
            self._refuse(gaps, f"{label} is missing; set `missing` to drop or impute")
        elif missing == "drop" or needed:
            self.kept &= ~gaps

    def _refuse(self, faults: Mask, problem: str) -> None:
        if len(rows := np.flatnonzero(faults & self.kept)):
            raise DataError(f"{self.columns.place(int(rows[0]))}: {problem}")

    def _agree_on_rows(self) -> None:
        if self.by_columns and self.gate.any(not self.kept.all()):
            self.gate.disclose("choosing rows of a table that is split by columns")
            self.kept = ~self.gate.any(~self.kept)
