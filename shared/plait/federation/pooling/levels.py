"""The levels of a column over all sites."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from plait.collective import Group
from plait.errors import DataError
from plait.policy import Policy
from plait.readers.limits import MAX_LEVELS


def level_name(level: str | float | bool) -> str:
    """A level as it is spelled in a term or a result."""
    if isinstance(level, bool):
        return str(level).lower()
    if isinstance(level, float) and level.is_integer() and abs(level) < 1e16:
        return str(int(level))
    return str(level)


def count_levels(column: pl.Series) -> dict[Any, int]:
    """How often each level occurs here. Nothing is checked, so this must not leave as it is."""
    counts = column.drop_nulls().alias("level").value_counts()
    return dict(zip(counts["level"].to_list(), counts["count"].to_list(), strict=True))


def agree_levels(
    group: Group, policy: Policy, site: str, columns: Mapping[str, pl.Series | None]
) -> dict[str, dict[Any, int]]:
    """Each column's sorted levels with their pooled counts, in one round."""
    mine = []
    for name, column in columns.items():
        counts = {} if column is None else count_levels(column)
        _check_limit(f"site {site!r}, column {name!r}", len(counts))
        policy.check_levels(site, name, counts.values())
        # Sorted, because the order in which levels occur tells of the first rows.
        mine.append([[level, counts[level]] for level in sorted(counts)])
    gathered = group.all_gather(mine) if columns else []
    agreed = {}
    for at, name in enumerate(columns):
        pooled: Counter[Any] = Counter()
        for theirs in gathered:
            pooled.update(dict(theirs[at]))
        _check_limit(f"column {name!r}", len(pooled))
        agreed[name] = dict(sorted(pooled.items()))
    return agreed


def lookalike_warning(name: str, levels: Iterable[Any]) -> str | None:
    """A warning about levels that differ only in letter case, width, spaces or a final period."""
    alike = defaultdict(list)
    for level in levels:
        if isinstance(level, str):
            plain = unicodedata.normalize("NFKC", level).casefold()
            alike[re.sub(r"\s+|\.$", "", plain)].append(level)
    for spellings in alike.values():
        if len(spellings) > 1:
            listed = " and ".join(map(repr, spellings))
            return f"column {name!r} has the levels {listed}, which look alike and are kept apart"
    return None


def _check_limit(where: str, levels: int) -> None:
    if levels > MAX_LEVELS:
        raise DataError(
            f"{where}: more than the limit of {MAX_LEVELS:,} levels; leave the column out, "
            "or set its `types` to number if it holds quantities"
        )
