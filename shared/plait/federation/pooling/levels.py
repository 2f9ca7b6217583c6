"""The levels of a column over all sites."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import polars as pl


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
