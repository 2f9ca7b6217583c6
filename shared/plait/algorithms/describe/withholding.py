"""What may be said of some rows, so that no small count follows from the rest by subtraction.

Where the total and the other figures would give a withheld figure away, a second one is withheld
with it. The rows are a part's own, or under pooled counts all. Nothing here communicates.
"""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from plait.federation import People
from plait.policy import Policy

SMALL_COUNT = "min_level_count"
# A count, a mean and a variance are three equations, which fix the counts of up to three values.
_VALUES_THAT_MOMENTS_REVEAL = 3


@dataclass(frozen=True)
class Tally:
    """One column in some `rows`, of which `count` have a value.

    `values` counts each of them. It is None for numbers so varied that no rule concerns them.
    With `of_people` all these are numbers of people, of whom two groups may have some in common.
    """

    rows: int = 0
    count: int = 0
    values: Counter[Any] | None = field(default_factory=Counter)
    of_people: bool = False

    @classmethod
    def of(cls, column: pl.Series, people: People, has_levels: bool, fewest: int) -> "Tally":
        def is_varied(rows: slice) -> bool:
            counts = people[rows].by_level(column[rows])
            if len(counts) <= _VALUES_THAT_MOMENTS_REVEAL:
                return False
            differs = column[rows] != max(counts, key=counts.__getitem__)
            return people[rows].count(differs.fill_null(False).to_numpy()) >= fewest

        # The first rows mostly show that numbers vary, which spares counting them all.
        is_uncounted = not has_levels and (
            fewest <= 1 or any(map(is_varied, (slice(20 * fewest), slice(None))))
        )
        return cls(
            people.count(np.ones(len(column), bool)),
            people.count(column.is_not_null().to_numpy()),
            None if is_uncounted else Counter(people.by_level(column)),
            people.codes is not None,
        )

    def __add__(self, other: "Tally") -> "Tally":
        """For people it is a lower bound."""
        of_people = self.of_people or other.of_people
        add: Any = max if of_people else operator.add
        values = None
        if self.values is not None and other.values is not None:
            values = self.values | other.values if of_people else self.values + other.values
        return Tally(add(self.rows, other.rows), add(self.count, other.count), values, of_people)


@dataclass(frozen=True)
class Permission:
    """What may be said of one column in one group, or overall.

    `withheld` maps "counts", "moments", "extremes" or "levels" to the rule that holds them back.
    `levels` may be named, with None if they may not be counted. With `unnamed` there may be others.
    """

    withheld: dict[str, str] = field(default_factory=dict)
    levels: Mapping[Any, int | None] = field(default_factory=dict)
    unnamed: bool = False

    @classmethod
    def only_counts(cls, rule: str) -> "Permission":
        return cls(dict.fromkeys(["moments", "extremes", "levels"], rule), unnamed=True)


NOTHING = Permission(
    {"counts": SMALL_COUNT, **Permission.only_counts(SMALL_COUNT).withheld}, {}, True
)


def judge_levels(policy: Policy, counts: Mapping[Any, int]) -> Permission:
    """Rare levels go unnamed, and the next smallest lose their counts to hide them."""
    if not policy.allows_levels(len(counts)):
        return Permission({"levels": "max_levels"}, unnamed=True)
    named = {level: counts[level] for level in sorted(counts) if policy.allows_count(counts[level])}
    if not (hidden := sum(counts.values()) - sum(named.values())):
        return Permission({}, named)
    shown: dict[Any, int | None] = dict(named)
    for level in sorted(named, key=named.__getitem__):
        shown[level] = None
        hidden += named[level]
        if hidden >= 2 * policy.min_level_count:
            break
    return Permission({"levels": SMALL_COUNT}, shown, unnamed=True)


def judge_numbers(policy: Policy, tally: Tally) -> Permission:
    if rule := _rule_against_moments(policy, tally):
        return Permission({"moments": rule, "extremes": rule})
    return Permission({"extremes": "row_level"} if tally.count and not policy.row_level else {})


def judge_column(
    policy: Policy, has_levels: bool, whole: Tally, groups: Mapping[Any, Tally], rest: Tally
) -> tuple[Permission, dict[Any, Permission]]:
    """The permissions for a whole column and for each of its `groups`. `rest` is in no group."""

    def judge(tally: Tally) -> Permission:
        if has_levels:
            return judge_levels(policy, tally.values or {})
        return judge_numbers(policy, tally)

    def rule_against(tally: Tally) -> str | None:
        if not has_levels:
            return _rule_against_moments(policy, tally)
        if not policy.allows_rows(tally.rows):
            return "min_rows"
        return judge(tally).withheld.get("levels")

    def is_safe_remainder(tally: Tally) -> bool:
        if not has_levels:
            return not rule_against(tally)
        # Of the levels whose overall counts are withheld, subtraction shows only the sum.
        shown: Counter[Any] = Counter()
        for level, count in (tally.values or {}).items():
            shown[None if overall.levels.get(level) is None else level] += count
        return policy.allows_rows(tally.rows) and all(map(policy.allows_count, shown.values()))

    def may_count(tally: Tally) -> bool:
        return policy.allows_count(tally.count)

    overall = judge(whole) if may_count(whole) else NOTHING
    counted = _shown_groups(groups, rest, [g for g in groups if may_count(groups[g])], may_count)
    safe = [group for group in counted if not rule_against(groups[group])]
    detailed = _shown_groups(groups, rest, safe, is_safe_remainder)
    permissions = dict.fromkeys(groups, NOTHING)
    for group in counted:
        tally = groups[group]
        if overall.withheld.get("levels") == "max_levels":
            permissions[group] = overall
        elif group in detailed or not tally.count:
            permissions[group] = judge(tally)
        else:
            fallback = "min_rows" if policy.min_rows > 1 and not has_levels else SMALL_COUNT
            permissions[group] = Permission.only_counts(rule_against(tally) or fallback)
    return overall, permissions


def _shown_groups(
    groups: Mapping[Any, Tally],
    rest: Tally,
    candidates: Collection[Any],
    is_safe_remainder: Callable[[Tally], bool],
) -> set[Any]:
    """The candidates whose figures may stand beside those of all rows.

    Subtracting them leaves the figures of the remainder: the other groups and the rows in no group.
    The smallest candidates join the remainder until it is safe too.
    """
    shown = sorted(candidates, key=lambda group: (-groups[group].rows, group))
    remainder = sum((groups[group] for group in groups.keys() - shown), rest)
    while shown and not is_safe_remainder(remainder):
        remainder += groups[shown.pop()]
    return set(shown)


def _rule_against_moments(policy: Policy, tally: Tally) -> str | None:
    if not policy.allows_rows(tally.count):
        return "min_rows"
    counts = sorted((tally.values or {}).values())
    if len(counts) > _VALUES_THAT_MOMENTS_REVEAL:
        # What differs from the commonest value. One person may have all the other values.
        counts = [counts[-2] if tally.of_people else sum(counts[:-1])]
    return None if all(map(policy.allows_count, counts)) else SMALL_COUNT
