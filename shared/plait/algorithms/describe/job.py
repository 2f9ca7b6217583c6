"""Counts, moments, quantiles and level counts: overall, by site or by a column."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field, model_validator

from plait import Task, algorithm
from plait.algorithms.describe.comparisons import MAX_COMPARED, compare, rank_test
from plait.algorithms.describe.figures import Cell, add_counts, add_levels, add_numbers
from plait.algorithms.describe.first_table import QUARTILES, first_table, write_first_table
from plait.algorithms.describe.permissions import Judge
from plait.algorithms.describe.withholding import NOTHING, SMALL_COUNT, Permission
from plait.errors import DataError, InputError
from plait.federation import MAX_COLUMNS, MAX_LEVELS, level_name, lookalike_warning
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
    compare: bool = Field(False, description="Compare the groups of `by`, and write `table1`.")
    table1: bool = Field(False, description="Write a paper's first table, even without `compare`.")
    medians: list[str] = Field(
        default=[], description="Numeric columns that the table gives as medians and quartiles."
    )

    @model_validator(mode="after")
    def _has_what_the_table_needs(self) -> Self:
        if self.compare and self.by is None:
            raise ValueError("`compare` needs the groups to compare; set `by`")
        if self.medians and not (self.compare or self.table1):
            raise ValueError("`medians` is for the first table; set `compare` or `table1`")
        return self

    @property
    def probabilities(self) -> list[float]:
        added = sorted(set(QUARTILES) - set(self.quantiles)) if self.medians else []
        return [*self.quantiles, *added]


@algorithm("describe", params=DescribeParams, secure=True)
def describe(task: Task, params: DescribeParams) -> dict[str, Any]:
    """Counts, means, quantiles and level counts, overall and by group."""
    description = _Description(task, params)
    names = description.choose_columns()
    medians = description.choose_medians(names)
    description.singling_out = description.table.singling_out(names)
    # Every rank cuts the same batches, since each batch takes rounds of its own.
    step = _BATCH_VALUES // max(*task.data.columns.rows, 1)
    step = max(min(step, _BATCH_CELLS // (len(description.sizes) + 1)), 1)
    for start in range(0, len(names), step):
        description.add(names[start : start + step])
    people = description.table.people
    if params.compare and description.table.any(people.most_rows(1) > 1):
        task.data.warn(
            "some people have several rows, and the tests take rows as independent, so their "
            "p-values are too small; choose one row for each person with `where`"
        )
    result = description.result()
    if params.compare:
        result["comparisons"] = {name: description.compare(name, name in medians) for name in names}
    if (params.compare or params.table1) and task.rank == 0:
        result["table1"] = first_table(result, medians)
        write_first_table(task, result["table1"])
    return result


def _counts_alone(given: Permission) -> Permission:
    return Permission(Permission.only_counts(SMALL_COUNT).withheld | given.withheld, unnamed=True)


class _Description:
    """The result as it is built. Every method is collective.

    `sizes` has each group's pooled number of rows, and `rows` this part's rows in each group.
    """

    def __init__(self, task: Task, params: DescribeParams) -> None:
        self.task, self.params, self.table = task, params, task.data.where(params.where)
        self.columns = task.data.columns
        self.suppressed: list[dict[str, Any]] = []
        self.figures: dict[str | None, dict[str, Any]] = {None: {}}
        self.is_by_site = params.by == "site" and "site" not in self.columns
        self.by = None if self.is_by_site or params.by is None else self.columns.resolve(params.by)
        # The mean of `by` would give away the size of a withheld group.
        self.categorical = {self.by, *map(self.columns.resolve, params.categorical)}
        if params.by is not None and task.data.axis == "columns":
            raise InputError("`by` needs a dataset that is split by rows")
        if self.is_by_site:
            self.table.judge_per_site()
        # A derived column may end pooled counts, which must be known before anything is judged.
        wanted = [*(params.columns or self.columns.names), *filter(None, [self.by])]
        derived = [n for n in wanted if self.columns.is_derived(n) and not self.columns.lack(n)]
        self.columns.types(derived)
        count = int(self.table.mask().sum())
        self.singling_out: list[str] = []
        self.total = count if task.data.axis == "columns" else int(self.table.sum(count))
        self.rows: dict[Any, NDArray[np.intp]] = {}
        self.sizes: dict[Any, int | None] = {}
        self.grouping = Permission()
        if self.is_by_site:
            sites = list(dict.fromkeys(self.columns.sites))
            sizes = self.table.sum([count * (site == self.table.site) for site in sites])
            self.sizes = dict(zip(sites, sizes.tolist(), strict=True))
            self.rows = {self.table.site: np.arange(count)}
        elif self.by is not None:
            self._find_groups(self.by)
        if params.compare and len(self.sizes) > MAX_COMPARED:
            raise DataError(f"`compare` takes up to {MAX_COMPARED} groups, and `by` gives more")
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
        self.grouping = Judge(self.table, {}).grouping(column)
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

    def choose_medians(self, names: list[str]) -> list[str]:
        """Those of the described columns that `medians` names."""
        described = {self.columns.resolve(name): name for name in names}
        for name in map(self.columns.resolve, self.params.medians):
            is_listed = name in described and name not in self.categorical
            if not is_listed or self.columns.types([name])[name] != "number":
                raise InputError(f"`medians`: {name!r} is not among the numeric `columns`")
        return [described[self.columns.resolve(name)] for name in self.params.medians]

    def compare(self, name: str, by_ranks: bool) -> dict[str, Any]:
        figures = {group: self.figures[level_name(group)][name] for group in self.sizes}
        found = compare(list(figures.values()))
        held = [group for group, each in figures.items() if each["count"] != 0]
        if by_ranks and len(held) > 1 and all(figures[g]["mean"] is not None for g in held):
            column = self._load([name]).to_series().cast(pl.Float64)
            own = [column[self.rows.get(g, _NO_ROWS)].drop_nulls().to_numpy() for g in held]
            found |= rank_test(self.table, own, sum(figures[g]["count"] for g in held))
        return found

    def add(self, names: Sequence[str]) -> None:
        """Describe some more columns."""
        frame, types = self._load(names), self.columns.types(names)
        numeric = [
            name
            for name, type in types.items()
            if type == "number" and self.columns.resolve(name) not in self.categorical
        ]
        for name, type in types.items():
            for figures in self.figures.values():
                figures[name] = {"type": type, "count": None, "missing": None}
        with_levels = list(self._cells(frame, [n for n in types if n not in numeric], True))
        with_numbers = list(self._cells(frame, numeric, False))
        self._pool_levels(with_levels, _LEVEL_FIGURES)
        self._share_permissions(with_numbers, _NUMBER_FIGURES)
        add_counts(self.table, with_levels + with_numbers)
        add_numbers(self.table, with_numbers, self.params.probabilities)
        for entry in self.suppressed if self.table.is_pooled else []:
            figures = self.figures[entry["group"]].get(entry["column"], {})
            if "quantiles" in entry["figures"] and None not in figures["quantiles"].values():
                entry["figures"].remove("quantiles")

    def _is_owner(self, name: str) -> bool:
        """A column that several parts hold side by side is described by the first."""
        if self.table.axis == "rows":
            return True
        agreed = self.columns.resolve(name)
        holders = (rank for rank in range(self.task.size) if agreed in self.columns.held(rank))
        return next(holders, None) == self.task.rank

    def _cells(self, frame: pl.DataFrame, names: list[str], has_levels: bool) -> Iterator[Cell]:
        """This part's values overall and in each group, and what may be said of them."""
        columns = [frame[n] if self._is_owner(n) else pl.Series(dtype=pl.Float64) for n in names]
        sized = [group for group, size in self.grouping.levels.items() if size is not None]
        judge = Judge(self.table, {group: self.rows.get(group, _NO_ROWS) for group in sized})
        found = judge.permissions(columns, has_levels)
        for name, column, (overall, permissions) in zip(names, columns, found, strict=True):
            if name in self.singling_out:
                overall = _counts_alone(overall)
                permissions = {group: _counts_alone(each) for group, each in permissions.items()}
            yield Cell(name, None, column, overall, self.figures[None][name])
            if self.is_by_site:
                permissions = {self.table.site: overall}
            may_hold_any = self.grouping.unnamed or self.table.is_pooled
            for group in self.sizes:
                permission = permissions.get(group, NOTHING if may_hold_any else Permission())
                own, figures = (
                    column[self.rows.get(group, _NO_ROWS)],
                    self.figures[level_name(group)],
                )
                yield Cell(name, level_name(group), own, permission, figures[name])

    def _share_permissions(self, cells: list[Cell], figures: dict[str, list[str]]) -> None:
        """Tell each other what is withheld, and list that in the result."""
        own = [cell.permission.withheld for cell in cells]
        sites, parts = self._gather(own) if cells else ([], [])
        for cell, *withheld in zip(cells, *parts, strict=True):
            for site, rules in zip(sites, withheld, strict=True):
                cell.withheld.update(rules)
                self._suppress(cell, site, rules, figures)

    def _gather(self, own: list[Any]) -> tuple[Sequence[str | None], list[list[Any]]]:
        """Who has decided what. A decision on pooled counts names no site."""
        if self.table.is_pooled:
            return [None], [own]
        return self.columns.sites, self.table.reveal("which figures are withheld", own)

    def _suppress(
        self, cell: Cell, site: str | None, rules: dict[str, str], figures: dict[str, list[str]]
    ) -> None:
        for rule in dict.fromkeys(rules.values()):
            if names := [n for what in figures if rules.get(what) == rule for n in figures[what]]:
                place = {"group": cell.group, "column": cell.column}
                self.suppressed.append(place | {"figures": names, "site": site, "rule": rule})

    def _pool_levels(
        self, cells: list[Cell], figures: dict[str, list[str]]
    ) -> dict[str, list[Any]]:
        """Give the cells their levels, and return each column's. With too many it has none."""
        self._share_permissions(cells, figures)
        whole = {cell.column: cell for cell in cells if cell.group is None}
        if not whole:
            return {}
        own = [cell.permission for cell in whole.values()]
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
        names = {name: dict.fromkeys(whole[name].permission.levels, 0) for name in listed}
        pooled = names if self.table.is_pooled else self.table.union(names)
        levels = {name: list(found) for name, found in pooled.items()}
        sites, parts = self._gather(
            [self.table.limits.allows_levels(len(v)) for v in levels.values()]
        )
        for name, *allowed in zip(list(levels), *parts, strict=True):
            if not all(allowed):
                site = sites[allowed.index(False)]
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
