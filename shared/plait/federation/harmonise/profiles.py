"""What each site lets the others see of its columns, so that the sites can be set side by side.

A profile is one part's own, so it is judged by that site's policy on that part's rows alone. It
holds no more than `describe` by site would show, and its numbers have two digits.
"""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import polars as pl

from plait.errors import DataError, PolicyError
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.levels import level_name
from plait.federation.pooling.people import People
from plait.federation.schema.columns import Columns
from plait.policy import Policy
from plait.readers.single import infer_readings
from plait.readers.types.inference import Reading

_MAX_LEVELS = 30
_MAX_NUMERIC_CODES = 10
_TAIL = 0.1


class Profile(TypedDict):
    """One column at one part. `withheld` names a rule; beside `levels`, it hides further ones."""

    type: str
    levels: NotRequired[list[str]]
    typical: NotRequired[float]
    spread: NotRequired[float]
    withheld: NotRequired[str]
    problem: NotRequired[str]


def own_profiles(gate: Gate, columns: Columns, names: list[str]) -> dict[str, Profile]:
    """The profiles of the columns that this part has. Their types must have been agreed."""
    spellings = {name: own for name in names if (own := columns.own_name(name))}
    rule = _rule_against_profiles(gate.site, gate.policy)
    profiles: dict[str, Profile] = {}
    for batch in columns.part.stored.batches(list(spellings)):
        uses = {name: (spellings[name], _reading(columns, name, spellings[name])) for name in batch}
        if rule:
            profiles |= {n: Profile(type=use[1].type, withheld=rule) for n, use in uses.items()}
            continue
        for name, cells in _read(columns, uses).items():
            type = uses[name][1].type
            profiles[name] = (
                Profile(type=type, problem=cells)
                if isinstance(cells, str)
                else _profile(cells, type, columns.people(), gate.policy)
            )
    return profiles


def _rule_against_profiles(site: str, policy: Policy) -> str | None:
    """A site that hides its own sums, or keeps a ledger of them, shows only names and types."""
    try:
        policy.check_algorithm(site, "describe", builtin=True)
    except PolicyError:
        return "algorithms"
    return next((r for r in ("require_secure", "min_difference") if getattr(policy, r)), None)


def _reading(columns: Columns, name: str, own: str) -> Reading:
    """The agreed one or, where the sites cannot agree, the one that this part's cells suggest."""
    if not columns.problem(name):
        return columns.readings([name])[name]
    try:
        return infer_readings(columns.part.cell_counts([own]))[own]
    except DataError:
        return Reading("text")


def _read(columns: Columns, uses: Mapping[str, tuple[str, Reading]]) -> dict[str, pl.Series | str]:
    """Each column's cells, or the error that they give."""
    try:
        return dict(columns.part.frame(uses).to_dict())
    except DataError as error:
        if len(uses) == 1:
            return dict.fromkeys(uses, str(error))
    return {name: _read(columns, {name: use})[name] for name, use in uses.items()}


def _profile(cells: pl.Series, type: str, people: People, policy: Policy) -> Profile:
    is_present = cells.is_not_null().to_numpy()
    if not policy.allows_rows(people.count(is_present)):
        return Profile(type=type, withheld="min_rows")
    distinct = cells.drop_nulls().n_unique()
    if type == "number" and distinct > _MAX_NUMERIC_CODES:
        return _scale(cells.drop_nulls().to_numpy(), people[is_present], policy)
    if type == "date" or distinct > _MAX_LEVELS:
        return Profile(type=type)
    if not policy.allows_levels(distinct):
        return Profile(type=type, withheld="max_levels")
    counts = people.by_level(cells.cast(pl.Boolean) if type == "boolean" else cells)
    levels = [level_name(level) for level in sorted(counts) if policy.allows_count(counts[level])]
    profile = Profile(type=type, levels=levels)
    if len(levels) < len(counts):
        profile["withheld"] = "min_level_count"
    return profile


def _scale(values: Any, people: People, policy: Policy) -> Profile:
    """The mean and standard deviation, with both tails pulled in so that no row dominates them."""
    tail = max(int(_TAIL * len(values)), people.most_rows(max(policy.min_level_count - 1, 1)))
    ordered = np.sort(values)
    low, high = ordered[min(tail, len(values) - 1)], ordered[max(-tail - 1, -len(values))]
    if people.count((values > low) & (values < high)) < policy.min_level_count:
        return Profile(type="number", withheld="min_level_count")
    clipped = np.clip(values, low, high)
    with np.errstate(over="ignore", invalid="ignore"):
        typical, spread = (float(f"{figure:.2g}") for figure in (clipped.mean(), clipped.std()))
    if not np.isfinite(typical + spread):
        return Profile(type="number")
    return Profile(type="number", typical=typical, spread=spread)
