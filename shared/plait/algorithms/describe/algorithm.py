"""Counts, moments, exact quantiles and level counts: overall, by site or by a column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import polars as pl
from pydantic import Field

from plait.algorithms.common.params import Where
from plait.algorithms.describe.pooling import Figures, pool, pool_counts, withheld_figures
from plait.algorithms.describe.summary import (
    SMALL_COUNT,
    Grouping,
    Summary,
    group_rows,
    summarise,
    withhold_all,
)
from plait.errors import DataError, InputError
from plait.federation.pooling.levels import level_name, lookalike_warning
from plait.federation.pooling.quantiles import quantiles
from plait.readers.limits import MAX_COLUMNS, MAX_LEVELS
from plait.spec.strict import StrictModel
from plait.task import Task, algorithm

MAX_GROUPS = 1_000
_BATCH_CELLS = 2 << 20
_BATCH_SUMMARIES = 2_000


class DescribeParams(StrictModel):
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
    study = _Study(task, params)
    names = study.choose_columns()
    # Every rank cuts the same batches, since each batch takes rounds of its own.
    step = _BATCH_CELLS // max(*task.data.columns.rows, 1)
    step = max(min(step, _BATCH_SUMMARIES // (len(study.groups) + 1)), 1)
    for start in range(0, len(names), step):
        study.add(names[start : start + step])
    return study.result()


@dataclass
class _Section:
    """The rows of one group, or all rows. `own` is this part's positions, if it has any."""

    level: Any
    own: Any
    rows: int | None
    columns: dict[str, Figures] = field(default_factory=dict)

    @property
    def name(self) -> str | None:
        return None if self.level is None else level_name(self.level)


class _Study:
    """Collective throughout."""

    def __init__(self, task: Task, params: DescribeParams) -> None:
        self.task, self.params = task, params
        self.columns, self.policy = task.data.columns, task.data.policy
        self.sites = self.columns.sites
        self.warnings: list[str] = []
        self.suppressed: list[dict[str, Any]] = []
        self.is_by_site = params.by == "site" and "site" not in self.columns
        self.by = None if self.is_by_site or params.by is None else self.columns.resolve(params.by)
        self.categorical = {self.columns.resolve(name) for name in params.categorical}
        if self.by is not None:  # Its mean would give away the size of a withheld group.
            self.categorical.add(self.by)
        self.is_split_by_columns = task.data.axis == "columns"
        if params.by is not None and self.is_split_by_columns:
            raise InputError("`by` needs a dataset that is split by rows")
        self.table = task.data.where(params.where)
        rows = int(self.table.mask().sum())
        self.grouping = Grouping({}, {}, False) if self.by is None else self._group_rows(self.by)
        sizes = [[level, size] for level, size in self.grouping.sizes.items()]
        told = task.group.all_gather([rows, sizes, self.grouping.has_unnamed])
        self.has_unnamed = [has_unnamed for _, _, has_unnamed in told]
        total = rows if self.is_split_by_columns else sum(part[0] for part in told)
        self.overall = _Section(None, slice(None), total)
        self.groups = self._site_groups(told) if self.is_by_site else self._column_groups(told)

    def _load(self, names: Sequence[str]) -> pl.DataFrame:
        frame, types = self.table.frame(names), self.columns.types(names)
        return pl.DataFrame(
            [c.cast(pl.Boolean) if types[c.name] == "boolean" else c for c in frame]
        )

    def _group_rows(self, by: str) -> Grouping:
        column = self._load([by]).to_series()
        self._check_groups(column.drop_nulls().n_unique())
        return group_rows(self.policy, column)

    def _check_groups(self, groups: int) -> None:
        if groups > MAX_GROUPS:
            raise DataError(f"`by`: {self.by!r} has more than the limit of {MAX_GROUPS:,} values")

    def _site_groups(self, told: list[Any]) -> list[_Section]:
        groups = []
        for site in dict.fromkeys(self.sites):
            rows = sum(part[0] for part, own in zip(told, self.sites, strict=True) if own == site)
            groups.append(_Section(site, slice(None if site == self.task.data.site else 0), rows))
        return groups

    def _column_groups(self, told: list[Any]) -> list[_Section]:
        sizes = pool_counts([(dict(sizes), has_unnamed) for _, sizes, has_unnamed in told])
        self._check_groups(len(sizes))
        for site, has_unnamed in zip(self.sites, self.has_unnamed, strict=True):
            if has_unnamed:
                self._suppress(None, self.by, site, {SMALL_COUNT: ["groups", "rows_by_group"]})
        if self.by is not None and (warning := lookalike_warning(self.by, sizes)):
            self.warnings.append(warning)
        own = self.grouping.rows
        return [_Section(level, own.get(level, slice(0)), rows) for level, rows in sizes.items()]

    def choose_columns(self) -> list[str]:
        """The columns to describe, with their types agreed."""
        names = self.params.columns
        if names is None:
            lacks = {name: self.columns.lack(name) for name in self.columns.names}
            self.warnings += [f"left out: {lack}" for lack in lacks.values() if lack]
            names = [name for name, lack in lacks.items() if not lack and name != self.by]
        if len(names) > MAX_COLUMNS:
            raise InputError(f"name the `columns`: describe takes {MAX_COLUMNS:,} at most")
        return list(self.columns.types(names))

    def add(self, names: Sequence[str]) -> None:
        """Describe some more columns."""
        frame, types = self._load(names), self.columns.types(names)
        has_levels = {
            name: type != "number" or self.columns.resolve(name) in self.categorical
            for name, type in types.items()
        }
        owned = [name for name in names if self._is_owner(name)]
        mine: list[Any] = [[{}, []] for _ in names]
        for at, name in enumerate(names):
            if name in owned:
                overall, groups = summarise(
                    self.policy, frame[name], has_levels[name], self.grouping
                )
                mine[at] = [overall, [[level, summary] for level, summary in groups.items()]]
        told = self.task.group.all_gather(mine)
        ranked, values = [], []
        for at, name in enumerate(names):
            column = frame[name].to_numpy() if name in owned and not has_levels[name] else None
            for section, summaries in self._by_section([theirs[at] for theirs in told]):
                figures = {"type": types[name]} | pool(summaries, has_levels[name])
                section.columns[name] = figures
                for site, summary in zip(self.sites, summaries, strict=True):
                    withheld = withheld_figures(summary, has_levels[name])
                    self._suppress(section.name, name, site, withheld)
                if not has_levels[name]:
                    figures["quantiles"] = dict.fromkeys(map(level_name, self.params.quantiles))
                    # A minimum is known only if every part with values lets single values leave.
                    if figures["min"] is not None:
                        ranked.append(figures)
                        values.append(np.empty(0) if column is None else column[section.own])
            if has_levels[name]:
                self._warn_of_levels(name)
        found = quantiles(self.task.data.gate, values, self.params.quantiles)
        for figures, row in zip(ranked, found.tolist(), strict=True):
            figures["quantiles"] = dict(
                zip(map(level_name, self.params.quantiles), row, strict=True)
            )

    def _is_owner(self, name: str) -> bool:
        """A column that several parts hold side by side is described by the first."""
        if not self.is_split_by_columns:
            return True
        agreed = self.columns.resolve(name)
        holders = (rank for rank in range(self.task.size) if agreed in self.columns.held(rank))
        return next(holders, None) == self.task.rank

    def _by_section(self, told: list[Any]) -> Iterator[tuple[_Section, list[Summary]]]:
        overall = [summary for summary, _ in told]
        yield self.overall, overall
        groups = [dict(groups) for _, groups in told]
        absent = [
            withhold_all(SMALL_COUNT) if may_have else Summary() for may_have in self.has_unnamed
        ]
        for section in self.groups:
            if self.is_by_site:
                sites = zip(overall, self.sites, strict=True)
                yield section, [own if site == section.level else Summary() for own, site in sites]
            else:
                parts = zip(groups, absent, strict=True)
                yield section, [own.get(section.level, otherwise) for own, otherwise in parts]

    def _warn_of_levels(self, name: str) -> None:
        levels = self.overall.columns[name]["levels"]
        if levels is None:
            self.warnings.append(f"column {name!r} has more than {MAX_LEVELS:,} levels")
            for section in self.groups:
                section.columns[name]["levels"] = None
        elif warning := lookalike_warning(name, levels):
            self.warnings.append(warning)

    def _suppress(
        self, group: str | None, column: str | None, site: str, by_rule: dict[str, list[str]]
    ) -> None:
        self.suppressed += [
            {"group": group, "column": column, "figures": figures, "site": site, "rule": rule}
            for rule, figures in by_rule.items()
        ]

    def result(self) -> dict[str, Any]:
        """The result document."""
        return {
            "rows": self.overall.rows,
            "columns": self.overall.columns,
            "by": "site" if self.is_by_site else self.by,
            "groups": {section.name: section.columns for section in self.groups},
            "rows_by_group": {section.name: section.rows for section in self.groups},
            "suppressed": list({repr(entry): entry for entry in self.suppressed}.values()),
            "warnings": self.warnings,
        }
