"""The functions of dates and text, over whole columns.

A date is text in the standard spelling, such as `2024-01-31 08:30:00`. Its time of day is ignored.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from plait.arrays import Floats

_BIN_NAME = re.compile(r"\[(-inf|-?\d[\d.e+-]*), (inf|-?\d[\d.e+-]*)\)")


def lower_edge(level: object) -> float | None:
    """Where a bin starts, if `level` is named as those of `cut` are."""
    match = _BIN_NAME.fullmatch(level) if isinstance(level, str) else None
    try:
        return float(match[1]) if match else None
    except ValueError:
        return None


def _days(dates: pl.Series) -> pl.Series:
    return dates.str.head(10).str.to_date("%Y-%m-%d", strict=False)


def _numbers(series: pl.Series) -> Floats:
    return series.cast(pl.Float64).to_numpy(writable=True)


def _days_between(start: pl.Series, end: pl.Series) -> Floats:
    return _numbers(_days(end).to_physical()) - _numbers(_days(start).to_physical())


def _years_between(start: pl.Series, end: pl.Series) -> Floats:
    """Written as 20240131, two dates differ by 10,000 for each completed year."""
    first, last = (
        _numbers(days.year()) * 10_000 + _numbers(days.month()) * 100 + _numbers(days.day())
        for days in (_days(start).dt, _days(end).dt)
    )
    return np.asarray(np.trunc((last - first) / 10_000) + 0.0)


def _coalesce(*choices: Any) -> Any:
    if isinstance(choices[0], pl.Series):
        columns = (pl.lit(c[0], pl.String) if len(c) == 1 else pl.lit(c) for c in choices)
        return pl.select(pl.coalesce(columns)).to_series()
    values = choices[0]
    for choice in choices[1:]:
        values = np.where(np.isnan(values), choice, values)
    return values


def _cut(values: Floats, *given: Floats) -> pl.Series:
    """An edge belongs to the bin above it. What is not finite is in no bin."""
    edges = np.concatenate(given)
    ends = ["-inf", *(repr(edge + 0.0).removesuffix(".0") for edge in edges.tolist()), "inf"]
    names = pl.Series([*(f"[{low}, {high})" for low, high in pairwise(ends)), None])
    bins = np.searchsorted(edges, values, side="right")
    return names.gather(np.where(np.isfinite(values), bins, len(names) - 1))


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "days_between": _days_between,
    "years_between": _years_between,
    "year": lambda dates: _numbers(_days(dates).dt.year()),
    "month": lambda dates: _numbers(_days(dates).dt.month()),
    "coalesce": _coalesce,
    "lower": lambda text: text.str.to_lowercase(),
    "starts_with": lambda text, start: _numbers(text.str.starts_with(start[0])),
    "cut": _cut,
}
