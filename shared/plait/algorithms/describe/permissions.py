"""What may be said of some columns, overall and by group, by this part's or the pooled counts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.algorithms.describe.suppression import suppress
from plait.algorithms.describe.withholding import (
    NOTHING,
    SMALL_COUNT,
    Permission,
    Tally,
    judge_column,
    judge_levels,
)
from plait.federation import MAX_LEVELS, FederatedTable

Permissions = tuple[Permission, dict[Any, Permission]]
"""The permission for a whole column, and for each group."""

_TOO_MANY = Permission({"levels": "max_levels"}, unnamed=True)


@dataclass(frozen=True)
class Judge:
    """`groups` has this part's rows in each group whose size may be told.

    Under pooled counts its methods are collective, and all ranks get the same permissions.
    """

    table: FederatedTable
    groups: Mapping[Any, NDArray[np.intp]]

    def permissions(self, columns: Sequence[pl.Series], has_levels: bool) -> list[Permissions]:
        if not columns:
            return []
        if has_levels and self.table.is_pooled:
            return self._pooled_levels(columns)
        tallies = [self._tallies(column, has_levels) for column in columns]
        found = []
        for whole, *groups, rest in self._pool(tallies) if self.table.is_pooled else tallies:
            by_group = dict(zip(self.groups, groups, strict=True))
            found.append(judge_column(self.table.limits, has_levels, whole, by_group, rest))
        return found

    def grouping(self, column: pl.Series) -> Permission:
        """Which levels of `by` may be named, and which of those counted."""
        if self.table.is_pooled:
            return self._pooled_levels([column])[0][0]
        return judge_levels(self.table.limits, self.table.people.by_level(column))

    def _sections(self, rows: int) -> list[Any]:
        """All rows, those of each group, and the rest."""
        is_rest = np.full(rows, bool(self.groups))
        for own in self.groups.values():
            is_rest[own] = False
        return [slice(rows), *self.groups.values(), np.flatnonzero(is_rest)]

    def _tallies(self, column: pl.Series, has_levels: bool) -> list[Tally]:
        people, fewest = self.table.people, self.table.limits.min_level_count
        sections = self._sections(len(column))
        return [Tally.of(column[rows], people[rows], has_levels, fewest) for rows in sections]

    def _pool(self, tallies: list[list[Tally]]) -> list[list[Tally]]:
        """Values are pooled, unnamed, only where no site has many and enough rows have some."""
        table, own = self.table, [tally for column in tallies for tally in column]
        sizes = table.sum([(tally.rows, tally.count) for tally in own]).tolist()
        is_varied = table.any([tally.values is None for tally in own])
        is_asked = ~is_varied & [count >= table.limits.min_rows for _, count in sizes]
        asked = [tally.values or Counter[Any]() for tally in compress(own, is_asked)]
        values = iter(table.tally(asked, named=False) if asked else [])
        of_people = table.limits.unit is not None
        pooled = (
            Tally(rows, count, None if varied else Counter(next(values) if ask else {}), of_people)
            for (rows, count), varied, ask in zip(sizes, is_varied, is_asked, strict=True)
        )
        return [[next(pooled) for _ in column] for column in tallies]

    def _pooled_levels(self, columns: Sequence[pl.Series]) -> list[Permissions]:
        table, people = self.table, self.table.people
        most = min(table.limits.max_levels or MAX_LEVELS, MAX_LEVELS)
        own = [people.by_level(column) for column in columns]
        has_too_many = table.any([len(counts) > most for counts in own])
        pooled = table.tally(
            [{} if over else c for c, over in zip(own, has_too_many, strict=True)], named=True
        )
        named = [sorted(v for v in counts if not isinstance(v, tuple)) for counts in pooled]
        tables = [
            self._table(column, levels) for column, levels in zip(columns, named, strict=True)
        ]
        totals = table.sum(np.concatenate([each.ravel() for each in tables]))
        sizes = np.split(totals, np.cumsum([each.size for each in tables]))
        return [
            self._judge_table(sums.reshape(each.shape), levels, over or len(counts) > most)
            for sums, each, levels, counts, over in zip(
                sizes, tables, named, pooled, has_too_many, strict=False
            )
        ]

    def _table(self, column: pl.Series, levels: list[Any]) -> NDArray[np.int64]:
        """The people in each group, in the rest and overall.

        The columns are the named levels, any other level, any value, and any row.
        """
        codes = np.full(len(column), len(levels))
        if levels:
            codes = column.replace_strict(
                levels, range(len(levels)), default=len(levels)
            ).to_numpy()
        is_present = column.is_not_null().to_numpy()
        labels = np.where(is_present, codes, len(levels) + 1).astype(np.int64)
        whole, *sections = self._sections(len(column))
        counts = []
        for rows in (*sections, whole):
            people, present = self.table.people[rows], is_present[rows]
            by_level = people.by_label(labels[rows], len(levels) + 2)[:-1]
            counts.append([*by_level, people.count(present), people.count(present | True)])
        return np.array(counts, np.int64)

    def _judge_table(
        self, counts: NDArray[np.int64], levels: list[Any], is_too_many: bool
    ) -> Permissions:
        if not self.groups:
            counts = counts[[-1, -1]]  # All rows are the rest.
        limits, sizes = self.table.limits, counts[:, :-1]
        is_small_group = np.array([not limits.allows_rows(rows) for rows in counts[:, -1]])
        is_secret, is_unpublished = np.zeros((2, *sizes.shape), bool)
        is_secret[:-1, :-1] = is_small_group[:-1, None]
        is_unpublished[-2] = is_unpublished[:, -2] = True
        if is_too_many:
            is_unpublished[:, :-1] = True
        withheld = suppress(sizes, is_unpublished, is_secret, limits.min_level_count)

        def permission(row: int) -> Permission:
            if withheld[row, -1]:
                return replace(
                    NOTHING, withheld=NOTHING.withheld | (_TOO_MANY.withheld if is_too_many else {})
                )
            if is_too_many:
                return _TOO_MANY
            if is_small_group[row] and row != -1:
                return Permission.only_counts("min_rows")
            cells = zip(levels, sizes[row].tolist(), withheld[row], strict=False)
            shown = {level: None if is_hidden else size for level, size, is_hidden in cells if size}
            return Permission({"levels": SMALL_COUNT} if withheld[row].any() else {}, shown)

        return permission(-1), {group: permission(row) for row, group in enumerate(self.groups)}
