"""What a part may say about itself, so that no small count follows from the rest by subtraction.

A figure is withheld at the site, before anything is sent. Where the total and the other figures
would give it away, a second one is withheld with it.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.federation.design.disclosure import has_rare_exceptions
from plait.policy import Policy

Rows = NDArray[np.intp]

# A count, a mean and a variance are three equations, which fix the counts of up to three values.
_VALUES_THAT_MOMENTS_REVEAL = 3


def release_levels(policy: Policy, counts: Mapping[Any, int]) -> tuple[dict[Any, int | None], bool]:
    """The levels that may be named, with their counts or None, and whether others go unnamed."""
    named = {level: counts[level] for level in sorted(counts) if policy.allows_count(counts[level])}
    released: dict[Any, int | None] = dict(named)
    if hidden := sum(counts.values()) - sum(named.values()):
        for level in sorted(named, key=named.__getitem__):
            released[level] = None
            hidden += named[level]
            if hidden >= 2 * policy.min_level_count:
                break
    return released, len(named) < len(counts)


def release_groups(
    groups: Mapping[Any, Rows],
    candidates: Collection[Any],
    total: int,
    is_safe: Callable[[Rows], bool],
    is_safe_remainder: Callable[[Rows], bool],
) -> set[Any]:
    """The groups whose figures may leave beside those of all `total` rows.

    Subtracting them leaves the figures of the remainder: the other groups and the rows in no group.
    The smallest groups join the remainder until it is safe too.
    """
    released = [level for level in candidates if is_safe(groups[level])]
    released.sort(key=lambda level: (-len(groups[level]), level))
    is_left = np.ones(total, bool)
    for level in released:
        is_left[groups[level]] = False
    while released and not is_safe_remainder(np.flatnonzero(is_left)):
        is_left[groups[released.pop()]] = True
    return set(released)


def rule_against_moments(policy: Policy, values: NDArray[np.float64]) -> str | None:
    """The rule that keeps back the mean and variance of some values, if one does."""
    if not policy.allows_rows(len(values)):
        return "min_rows"
    if policy.min_level_count <= 1:
        return None
    if has_rare_exceptions(values, policy.min_level_count):
        return "min_level_count"
    counts = []
    for _ in range(_VALUES_THAT_MOMENTS_REVEAL):
        if len(values):
            others = values[values != values[0]]
            counts.append(len(values) - len(others))
            values = others
    return None if len(values) or all(map(policy.allows_count, counts)) else "min_level_count"
