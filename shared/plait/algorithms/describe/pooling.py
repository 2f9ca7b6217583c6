"""From the parts' summaries to the pooled figures.

A figure to which some part withholds its share is None. It is never taken over the other parts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from plait.algorithms.describe.summary import SMALL_COUNT, Summary
from plait.federation.pooling.levels import level_name
from plait.readers.limits import MAX_LEVELS

Figures = dict[str, Any]


def pool_counts(parts: Sequence[tuple[Mapping[Any, int | None], bool]]) -> dict[Any, int | None]:
    """Add up counts by level. A part with unnamed levels may hold any that it does not name."""
    pooled: dict[Any, int | None] = {}
    for level in sorted({level for counts, _ in parts for level in counts}):
        shares = [counts.get(level, None if has_unnamed else 0) for counts, has_unnamed in parts]
        pooled[level] = None if None in shares else sum(filter(None, shares))
    return pooled


def pool(summaries: Sequence[Summary], has_levels: bool) -> Figures:
    """A column's figures, but for its quantiles."""
    withheld = {what for summary in summaries for what in summary.get("withheld", {})}
    figures: Figures = {
        "count": sum(summary.get("count", 0) for summary in summaries),
        "missing": sum(summary.get("missing", 0) for summary in summaries),
    }
    if "counts" in withheld:
        figures = dict.fromkeys(figures)
    if has_levels:
        return figures | {"levels": _levels(summaries)}
    figures |= dict.fromkeys(["mean", "std", "min", "max"])
    filled = [summary for summary in summaries if summary.get("count")]
    if filled and "moments" not in withheld:
        figures["mean"], figures["std"] = _moments(filled)
    if filled and "extremes" not in withheld:
        figures["min"] = min(summary["extremes"][0] for summary in filled)
        figures["max"] = max(summary["extremes"][1] for summary in filled)
    return figures


def withheld_figures(summary: Summary, has_levels: bool) -> dict[str, list[str]]:
    """The figures that a part keeps back, by rule."""
    names = {"counts": ["count", "missing"], "levels": ["levels"]}
    if not has_levels:
        names |= {"levels": [], "moments": ["mean", "std"], "extremes": ["min", "max", "quantiles"]}
    withheld = dict(summary.get("withheld", {}))
    if summary.get("has_unnamed_levels"):
        withheld["levels"] = SMALL_COUNT
    by_rule: dict[str, list[str]] = {}
    for what, rule in withheld.items():
        if names.get(what):
            by_rule.setdefault(rule, []).extend(names[what])
    return by_rule


def _levels(summaries: Sequence[Summary]) -> dict[str, int | None] | None:
    parts = [
        (
            dict(summary.get("levels", [])),
            summary.get("has_unnamed_levels", False) or "levels" in summary.get("withheld", {}),
        )
        for summary in summaries
    ]
    pooled = pool_counts(parts)
    if len(pooled) > MAX_LEVELS or any(summary.get("has_too_many_levels") for summary in summaries):
        return None
    return {level_name(level): count for level, count in pooled.items()}


def _moments(summaries: Sequence[Summary]) -> tuple[float, float | None]:
    """Means are taken relative to the first, so that data far from zero keeps its digits."""
    origin = summaries[0]["moments"][0]
    counts, means, squares = [], [], []
    for summary in summaries:
        count, (rough, drift, square) = summary["count"], summary["moments"]
        counts.append(count)
        means.append(rough - origin + drift / count)
        squares.append(max(square - drift * drift / count, 0.0))
    total = sum(counts)
    mean = math.fsum(n * own for n, own in zip(counts, means, strict=True)) / total
    squares += [n * (own - mean) * (own - mean) for n, own in zip(counts, means, strict=True)]
    return origin + mean, math.sqrt(math.fsum(squares) / (total - 1)) if total > 1 else None
