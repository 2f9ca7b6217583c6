"""Counts, moments, exact quantiles and level counts: overall, by site or by a column."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Annotated, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from plait import Task, algorithm
from plait.algorithms.describe.figures import Cell, add_counts, add_levels, add_numbers
from plait.algorithms.describe.withholding import (
    NOTHING,
    VALUES_THAT_MOMENTS_REVEAL,
    Tally,
    Verdict,
    judge_column,
    judge_levels,
)
from plait.errors import DataError, InputError
from plait.federation import MAX_COLUMNS, MAX_LEVELS, count_levels, level_name, lookalike_warning
from plait.fields import Params, Where

MAX_GROUPS = 1_000
_BATCH_VALUES = 2 << 20
_BATCH_CELLS = 2_000
_NUMBER_FIGURES = {
    "counts": ["count", "missing"],
    "moments": ["mean", "std"],
    "extremes": ["min", "max", "quantiles"],
}
_LEVEL_FIGURES = {"counts": ["count", "missing"], "levels": ["levels"]}
_NO_ROWS = np.empty(0, np.intp)


class DescribeParams(Params):
    columns: list[str] | None = Field(
        default=None, min_length=1, description="By default, all but `by` that every part has."
    )
    quantiles: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default=[0.25, 0.5, 0.75], max_length=101, description="Probabilities from 0 to 1."
    )
    by: str | None = Field(default=None, description="A column, or `site`.")
    categorical: list[str] = Field(
        default=[], description="Numeric columns whose values are to be counted as levels."
    )
    where: Where = None


@algorithm("describe", params=DescribeParams)
def describe(task: Task, params: DescribeParams) -> dict[str, Any]:
    """Counts, means, exact quantiles and level counts, overall and by group."""
    description = _Description(task, params)
    names = description.choose_columns()
    # Every rank cuts the same batches, since each batch takes rounds of its own.
    step = _BATCH_VALUES // max(*task.data.columns.rows, 1)
    step = max(min(step, _BATCH_CELLS // (len(description.sizes) + 1)), 1)
    for start in range(0, len(names), step):
        description.add(names[start : start + step])
    return description.result()


class _Description:
    """The result as it is built. Every method is collective.

    `sizes` has each group's pooled number of rows, and `rows` this part's rows in each group.
    """

    def __init__(self, task: Task, params: DescribeParams) -> None:
        self.task, self.params, self.table = task, params, task.data.where(params.where)
        self.columns, self.policy = task.data.columns, task.data.policy
        self.suppressed: list[dict[str, Any]] = []
        self.figures: dict[str | None, dict[str, Any]] = {None: {}}
        self.is_by_site = params.by == "site" and "site" not in self.columns
        self.by = None if self.is_by_site or params.by is None else self.columns.resolve(params.by)
        # The mean of `by` would give away the size of a withheld group.
        self.categorical = {self.by, *map(self.columns.resolve, params.categorical)}
        if params.by is not None and task.data.axis == "columns":
            raise InputError("`by` needs a dataset that is split by rows")
        count = int(self.table.mask().sum())
        self.total = count if task.data.axis == "columns" else int(self.table.sum(count))
        self.rows: dict[Any, NDArray[np.intp]] = {}
        self.sizes: dict[Any, int | None] = {}
        self.grouping = Verdict()
        if self.is_by_site:
            sites = list(dict.fromkeys(self.columns.sites))
            sizes = self.table.sum([count * (site == self.table.site) for site in sites])
            self.sizes = dict(zip(sites, sizes.tolist(), strict=True))
            self.rows = {self.table.site: np.arange(count)}
        elif self.by is not None:
            self._find_groups(self.by)
        self.figures |= {level_name(group): {} for group in self.sizes}

    def _load(self, names: Sequence[str]) -> pl.DataFrame:
        frame, types = self.table.frame(names), self.columns.types(names)
        return pl.DataFrame(
            [c.cast(pl.Boolean) if types[c.name] == "boolean" else c for c in frame]
        )

    def _find_groups(self, by: str) -> None:
        """Rows without a value belong to no group."""
        column = self._load([by]).to_series().alias("level")
        found = column.to_frame().with_row_index().drop_nulls().group_by("level").agg("index")
        self.grouping = judge_levels(self.policy, count_levels(column))
        self._check_groups(len(self.grouping.levels))
        cell = Cell(by, None, column, self.grouping, {})
        levels = self._pool_levels([cell], {"levels": ["groups", "rows_by_group"]})[by]
        self._check_groups(len(levels))
        self.sizes = {level: cell.figures["levels"][level_name(level)] for level in levels}
        self.rows = {level: rows.to_numpy() for level, rows in zip(*found, strict=True)}

    def _check_groups(self, groups: int) -> None:
        if groups > MAX_GROUPS:
            raise DataError(f"`by`: {self.by!r} has more than the limit of {MAX_GROUPS:,} values")

    def choose_columns(self) -> list[str]:
        """The columns to describe, with their types agreed."""
        names = self.params.columns
        if names is None:
            lacks = {name: self.columns.lack(name) for name in self.columns.names}
            for lack in filter(None, lacks.values()):
                self.table.warn(f"left out: {lack}")
            names = [name for name, lack in lacks.items() if not lack and name != self.by]
        if len(names) > MAX_COLUMNS:
            raise InputError(f"name the `columns`: describe takes {MAX_COLUMNS:,} at most")
        return list(self.columns.types(names))

    def add(self, names: Sequence[str]) -> None:
        """Describe some more columns."""
        frame, types = self._load(names), self.columns.types(names)
        with_levels: list[Cell] = []
        with_numbers: list[Cell] = []
        for name, type in types.items():
            has_levels = type != "number" or self.columns.resolve(name) in self.categorical
            own = frame[name] if self._is_owner(name) else pl.Series(dtype=pl.Float64)
            for group, values, verdict in self._judge(own, has_levels):
                figures = self.figures[group][name] = {"type": type, "count": 0, "missing": 0}
                cell = Cell(name, group, values, verdict, figures)
                (with_levels if has_levels else with_numbers).append(cell)
        self._pool_levels(with_levels, _LEVEL_FIGURES)
        self._share_verdicts(with_numbers, _NUMBER_FIGURES)
        add_counts(self.table, with_levels + with_numbers)
        add_numbers(self.table, with_numbers, self.params.quantiles)

    def _is_owner(self, name: str) -> bool:
        """A column that several parts hold side by side is described by the first."""
        if self.table.axis == "rows":
            return True
        agreed = self.columns.resolve(name)
        holders = (rank for rank in range(self.task.size) if agreed in self.columns.held(rank))
        return next(holders, None) == self.task.rank

    def _judge(
        self, column: pl.Series, has_levels: bool
    ) -> Iterator[tuple[str | None, pl.Series, Verdict]]:
        """This part's values overall and in each group, and what it may say of them."""
        sized = [group for group, size in self.grouping.levels.items() if size is not None]
        is_rest = np.full(len(column), bool(sized))
        for group in sized:
            is_rest[self.rows[group]] = False
        whole, rest, *tallies = (
            _tally(values, has_levels, self.policy.min_level_count)
            for values in (column, column.filter(is_rest), *(column[self.rows[g]] for g in sized))
        )
        groups = dict(zip(sized, tallies, strict=True))
        overall, verdicts = judge_column(self.policy, has_levels, whole, groups, rest)
        if self.is_by_site:
            verdicts = {self.table.site: overall}
        yield None, column, overall
        for group in self.sizes:
            verdict = verdicts.get(group, NOTHING if self.grouping.unnamed else Verdict())
            yield level_name(group), column[self.rows.get(group, _NO_ROWS)], verdict

    def _share_verdicts(self, cells: list[Cell], figures: dict[str, list[str]]) -> None:
        """Tell each other what is withheld, and list that in the result."""
        own = [cell.verdict.withheld for cell in cells]
        parts = self.table.reveal("which figures are withheld", own) if cells else []
        for cell, *withheld in zip(cells, *parts, strict=True):
            for site, rules in zip(self.columns.sites, withheld, strict=True):
                cell.withheld.update(rules)
                self._suppress(cell, site, rules, figures)

    def _suppress(
        self, cell: Cell, site: str, rules: dict[str, str], figures: dict[str, list[str]]
    ) -> None:
        for rule in dict.fromkeys(rules.values()):
            if names := [n for what in figures if rules.get(what) == rule for n in figures[what]]:
                place = {"group": cell.group, "column": cell.column}
                self.suppressed.append(place | {"figures": names, "site": site, "rule": rule})

    def _pool_levels(
        self, cells: list[Cell], figures: dict[str, list[str]]
    ) -> dict[str, list[Any]]:
        """Give the cells their levels, and return each column's. With too many it has none."""
        self._share_verdicts(cells, figures)
        whole = {cell.column: cell for cell in cells if cell.group is None}
        if not whole:
            return {}
        own = [cell.verdict for cell in whole.values()]
        is_withheld, is_over_limit = self.table.any(
            [
                ["max_levels" in v.withheld.values() for v in own],
                [len(v.levels) > MAX_LEVELS for v in own],
            ]
        )
        for name in compress(whole, is_over_limit):
            self.table.warn(f"column {name!r} has more than {MAX_LEVELS:,} levels")
        listed = compress(whole, ~(is_withheld | is_over_limit))
        # Only the names are pooled here. Which counts may follow depends on all the parts.
        names = {name: dict.fromkeys(whole[name].verdict.levels, 0) for name in listed}
        levels = {name: list(found) for name, found in self.table.union(names).items()}
        verdicts = [self.policy.allows_levels(len(found)) for found in levels.values()]
        parts = self.table.reveal("which figures are withheld", verdicts)
        for name, *allowed in zip(list(levels), *parts, strict=True):
            if not all(allowed):
                site = self.columns.sites[allowed.index(False)]
                self._suppress(whole[name], site, {"levels": "max_levels"}, figures)
                del levels[name]
            elif warning := lookalike_warning(name, levels[name]):
                self.table.warn(warning)
        for cell in cells:
            cell.figures["levels"] = {} if cell.column in levels else None
        add_levels(self.table, [cell for cell in cells if cell.column in levels], levels)
        return {name: levels.get(name, []) for name in whole}

    def result(self) -> dict[str, Any]:
        return {
            "rows": self.total,
            "columns": self.figures[None],
            "by": "site" if self.is_by_site else self.by,
            "groups": {name: found for name, found in self.figures.items() if name is not None},
            "rows_by_group": {level_name(group): size for group, size in self.sizes.items()},
            "suppressed": list({repr(entry): entry for entry in self.suppressed}.values()),
            "warnings": self.table.warnings,
        }


def _tally(column: pl.Series, has_levels: bool, fewest: int) -> Tally:
    if not has_levels:
        # The first values mostly show that there are many, which spares counting them all.
        first = count_levels(column.drop_nulls().head(10 * fewest))
        is_varied = sum(sorted(first.values())[:-1]) >= fewest
        if fewest <= 1 or (is_varied and len(first) > VALUES_THAT_MOMENTS_REVEAL):
            return Tally(len(column), column.count(), None)
    return Tally(len(column), column.count(), Counter(count_levels(column)))
