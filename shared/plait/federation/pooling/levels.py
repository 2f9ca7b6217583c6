"""The levels of a column over all sites."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

_NUMBER = r"[-+\u2212]?(\d[\d,.' ]*|[.,]\d+)"
_CURRENCY = r"([A-Z]{0,2}[$\xa2-\xa5\u20a0-\u20bf]|CHF|EUR|GBP|USD|Fr\.|kr\.?)"
_UNIT = (
    rf"(%|\u2030|{_CURRENCY}|°[CF]?|[kmcdnµμu]?[gmlL]|lbs?|oz|in|ft|mmHg|bpm|kcal|I?U|[KkM]B?"
    r"|[mµμun]?mol|m?s|sec|min|h|hrs?|d|days?|weeks?|months?|y|yrs?|years?)(/\w+)*"
)
_AMOUNT = re.compile(rf"[-(]?({_CURRENCY} ?{_NUMBER}|{_NUMBER} ?{_UNIT}|%{_NUMBER}|\d+\.\d+)\)?")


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


def quantity_warning(name: str, levels: Sequence[Any]) -> str | None:
    """A warning about a factor whose levels are mostly amounts, such as 10%, $5 or 70 kg."""
    amounts = [level for level in levels if isinstance(level, str) and _AMOUNT.fullmatch(level)]
    if len(amounts) < 2 or 2 * len(amounts) <= len(levels):
        return None
    return (
        f"column {name!r} is used as a factor, but levels such as {amounts[0]!r} look like "
        f"amounts; save them as plain numbers, or set `types: {{{name}: text}}` if that is meant"
    )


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
