"""One part's summary of one column, overall and in each group: all that leaves the site.

A summary lists what it withholds with the rule that says so. An empty one adds nothing to the pool.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray

from plait.algorithms.describe.withholding import (
    Rows,
    release_groups,
    release_levels,
    rule_against_moments,
)
from plait.federation.pooling.levels import count_levels
from plait.policy import Policy
from plait.readers.limits import MAX_LEVELS

SMALL_COUNT = "min_level_count"


class Summary(TypedDict, total=False):
    """`moments` are a rough mean, and the sums of deviations from it and of their squares."""

    count: int
    missing: int
    moments: list[float]
    extremes: list[float]
    levels: list[tuple[Any, int | None]]
    has_unnamed_levels: bool
    has_too_many_levels: bool
    withheld: dict[str, str]


@dataclass(frozen=True)
class Grouping:
    """This part's rows by the value of `by`. `sizes` and `has_unnamed` are what it may tell."""

    rows: Mapping[Any, Rows]
    sizes: Mapping[Any, int | None]
    has_unnamed: bool


def group_rows(policy: Policy, by: pl.Series) -> Grouping:
    """Rows without a value belong to no group."""
    frame = (
        by.alias("level").to_frame().with_row_index().drop_nulls().group_by("level").agg("index")
    )
    rows = {
        level: index.to_numpy().astype(np.intp)
        for level, index in zip(frame["level"], frame["index"], strict=True)
    }
    return Grouping(rows, *release_levels(policy, {level: len(rows[level]) for level in rows}))


def withhold_all(rule: str) -> Summary:
    """The summary of a group about which a part says nothing, not even whether it has it."""
    return Summary(withheld=dict.fromkeys(["counts", "moments", "extremes", "levels"], rule))


def summarise(
    policy: Policy, column: pl.Series, has_levels: bool, grouping: Grouping
) -> tuple[Summary, dict[Any, Summary]]:
    """The summary of all rows, and that of each group which may be named."""
    kind = _Levels(policy, column) if has_levels else _Numbers(policy, column)
    is_present = column.is_not_null().to_numpy()

    def may_count(rows: Rows) -> bool:
        return policy.allows_count(int(is_present[rows].sum()))

    def counts(rows: Rows) -> Summary:
        count = int(is_present[rows].sum())
        return Summary(count=count, missing=len(rows) - count, withheld={})

    everything = np.arange(len(column))
    overall = withhold_all(SMALL_COUNT)
    if may_count(everything):
        overall = kind.add_to(counts(everything), everything)

    def release(among: Any, own: Callable[[Rows], bool], rest: Callable[[Rows], bool]) -> set[Any]:
        return release_groups(grouping.rows, among, len(column), own, rest) if among else set()

    sized = [level for level, size in grouping.sizes.items() if size is not None]
    counted = release(sized, may_count, may_count)
    detailed = release(counted, kind.is_safe, kind.is_safe_remainder)
    groups = {level: withhold_all(SMALL_COUNT) for level in grouping.sizes}
    for level in counted:
        rows = grouping.rows[level]
        groups[level] = counts(rows)
        if level in detailed or not groups[level]["count"]:
            kind.add_to(groups[level], rows)
        else:
            rule = kind.rule(rows)
            groups[level]["withheld"] = dict.fromkeys(["moments", "extremes", "levels"], rule)
    return overall, groups


class _Numbers:
    def __init__(self, policy: Policy, column: pl.Series) -> None:
        self._policy = policy
        self._all = column.to_numpy()

    def _values(self, rows: Rows) -> NDArray[np.float64]:
        values: NDArray[np.float64] = self._all[rows]
        return values[~np.isnan(values)]

    def is_safe(self, rows: Rows) -> bool:
        return rule_against_moments(self._policy, self._values(rows)) is None

    is_safe_remainder = is_safe

    def rule(self, rows: Rows) -> str:
        fallback = "min_rows" if self._policy.min_rows > 1 else SMALL_COUNT
        return rule_against_moments(self._policy, self._values(rows)) or fallback

    def add_to(self, summary: Summary, rows: Rows) -> Summary:
        values = self._values(rows)
        if rule := rule_against_moments(self._policy, values):
            summary["withheld"] = {"moments": rule, "extremes": rule}
        elif len(values):
            mean = float(values.mean())
            deviations = values - mean
            summary["moments"] = [mean, float(deviations.sum()), float((deviations**2).sum())]
            if self._policy.row_level:
                summary["extremes"] = [float(values.min()), float(values.max())]
            else:
                summary["withheld"] = {"extremes": "row_level"}
        return summary


class _Levels:
    def __init__(self, policy: Policy, column: pl.Series) -> None:
        self._policy = policy
        self._column = column
        self._is_too_many = column.drop_nulls().n_unique() > MAX_LEVELS
        self._overall = {} if self._is_too_many else release_levels(policy, count_levels(column))[0]

    def _counts(self, rows: Rows) -> dict[Any, int]:
        return {} if self._is_too_many else count_levels(self._column.gather(rows))

    def is_safe(self, rows: Rows) -> bool:
        return all(map(self._policy.allows_count, self._counts(rows).values()))

    def is_safe_remainder(self, rows: Rows) -> bool:
        """Of the levels whose overall counts are withheld, subtraction shows only the sum."""
        shown: Counter[Any] = Counter()
        for level, count in self._counts(rows).items():
            shown[None if self._overall.get(level) is None else level] += count
        return all(map(self._policy.allows_count, shown.values()))

    def rule(self, rows: Rows) -> str:
        return SMALL_COUNT

    def add_to(self, summary: Summary, rows: Rows) -> Summary:
        released, has_unnamed = release_levels(self._policy, self._counts(rows))
        summary["levels"] = list(released.items())
        summary["has_unnamed_levels"] = has_unnamed
        summary["has_too_many_levels"] = self._is_too_many
        return summary
