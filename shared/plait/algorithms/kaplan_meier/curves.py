"""From the counts to what a result says of each group."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.algorithms.common.follow_up import rounded
from plait.algorithms.kaplan_meier.counts import Counts
from plait.algorithms.kaplan_meier.estimates import Curve, log_rank, product_limit
from plait.algorithms.kaplan_meier.withholding import (
    bounds_of,
    multiples,
    round_numbers,
    shown_steps,
)
from plait.arrays import Floats
from plait.federation import FederatedTable

MAX_TIMES = 10_000
_GRID_STEPS = 20
_LADDER = 2 ** (np.arange(-30 * 16, 50 * 16) / 16)
_DRAWN_STEPS = 1_000


def round_grid(table: FederatedTable, counts: Counts) -> Floats:
    """Collective. Round times from 0 until follow-up ends, which is found to within 5%."""
    is_followed = table.any((counts.people_remaining(_LADDER) >= max(counts.fewest, 1)).any(axis=0))
    end = _LADDER[is_followed].max(initial=_LADDER[0]) if is_followed.any() else 1.0
    width = next(round_numbers(end / _GRID_STEPS))
    return multiples(width, np.arange(end // width + 1))


@dataclass(frozen=True)
class GroupCounts:
    """One group's counts at the `event_times`, and at the `times` that a result may show."""

    rows: int
    events: int
    event_times: Floats
    at_events: Floats
    people_with_events: Floats
    times: Floats
    at_risk: Floats
    people: float
    people_remaining: Floats


def count_groups(counts: Counts, times: Floats) -> tuple[list[GroupCounts], dict[str, Any] | None]:
    """Collective. Each group's counts, and the log-rank test of those that this task knows."""
    totals, at_events, at_risk = counts.totals(), counts.at_events(), counts.at_risk(rounded(times))
    with_events = counts.people_with_events() if counts.fewest else at_events[:, 0]
    remaining = counts.people_remaining(np.append(0, rounded(times)))
    groups = [
        GroupCounts(
            int(totals[at, 0]),
            int(totals[at, 1]),
            counts.times,
            at_events[at],
            with_events[at],
            times,
            at_risk[at],
            remaining[at, 0],
            remaining[at, 1:],
        )
        for at in range(len(totals))
    ]
    is_testable = len(groups) > 1 and totals[:, 0].all() and not counts.is_robust
    return groups, log_rank(at_events[:, 0], at_events[:, 1]) if is_testable else None


def summarise_exactly(
    group: GroupCounts, times: list[float] | None, conf_level: float
) -> dict[str, Any]:
    """With `row_level`: the curve at `times`, or else at each of the group's own event times."""
    curve = product_limit(group.event_times, group.at_events, conf_level)
    figures = {"time": group.times, "at_risk": group.at_risk, **curve.at(rounded(group.times))}
    # Once nobody is followed, nothing is known, unless all have had their event.
    is_unknown = (group.people_remaining == 0) & (figures["survival"] > 0)
    for name in figures.keys() - {"time", "at_risk"}:
        figures[name] = np.where(is_unknown, np.nan, figures[name])
    at_risk = group.at_events[1, group.at_events[0] > 0]
    steps = {"time": curve.times, "at_risk": at_risk, **curve.at(curve.times)}
    shown = (
        _rows(figures, np.isin(group.times, times))
        if times
        else _rows(steps, _thin(curve, MAX_TIMES))
    )
    end = np.flatnonzero(group.people_remaining)[-1]
    drawn = _rows(steps, _thin(curve, _DRAWN_STEPS))
    if not drawn or group.times[end] > drawn[-1]["time"]:
        drawn += _rows(figures, [end])
    medians = [curve.median_times(f) for f in (curve.survival, curve.conf_low, curve.conf_high)]
    median, *interval = (float(found.mean()) if len(found) else None for found in medians)
    return {
        "n": group.rows,
        "events": group.events,
        "curve": shown,
        "median": median,
        "median_interval": interval,
        "is_thinned": not times and len(curve.times) > MAX_TIMES,
        "drawn": drawn,
        "at_risk": group.at_risk,
    }


def summarise_coarsely(group: GroupCounts, fewest: int, conf_level: float) -> dict[str, Any]:
    """Without `row_level`: the curve at `times` alone, and a median within bounds."""
    curve = product_limit(group.event_times, group.at_events, conf_level)
    times, people = group.event_times, group.people_with_events
    so_far = np.append(0, np.cumsum(people))[times.searchsorted(rounded(group.times), "right")]
    is_followed, is_start = group.people_remaining >= fewest, group.times == 0
    has_figures = is_followed & (shown_steps(so_far, fewest) | (is_start & (so_far == 0)))
    has_count = is_followed & (
        shown_steps(group.people - group.people_remaining, fewest) | is_start
    )
    figures = {"time": group.times, "at_risk": np.where(has_count, group.at_risk, np.nan)}
    for name, figure in curve.at(rounded(group.times)).items():
        figures[name] = np.where(has_figures, figure, np.nan)

    def bounds(figure: Floats) -> Floats:
        found = [bounds_of(time, times, people, fewest) for time in curve.median_times(figure)]
        return np.asarray(np.mean(np.array(found or [(np.nan, np.nan)]), axis=0))

    median = bounds(curve.survival)
    return {
        "n": group.rows,
        "events": None if 0 < people.sum() < fewest else group.events,
        "curve": _rows(figures, slice(None)),
        "median": _number(median.mean()),
        "median_bounds": list(map(_number, median)),
        "median_interval": [
            _number(bounds(curve.conf_low)[0]),
            _number(bounds(curve.conf_high)[1]),
        ],
        "withheld": group.times[~(has_figures & has_count)].tolist(),
        "drawn": _rows(figures, has_figures),
        "at_risk": figures["at_risk"],
    }


def _thin(curve: Curve, most: int) -> Any:
    """The positions of at most so many steps, evenly spread, with the first and the last."""
    return np.linspace(0, len(curve.times) - 1, min(len(curve.times), most)).round().astype(np.intp)


def _rows(figures: dict[str, Floats], chosen: Any) -> list[dict[str, Any]]:
    columns = [map(_number, figure[chosen]) for figure in figures.values()]
    rows = [dict(zip(figures, values, strict=True)) for values in zip(*columns, strict=True)]
    for row in rows:
        if row["at_risk"] is not None and row["at_risk"].is_integer():
            row["at_risk"] = int(row["at_risk"])
    return rows


def _number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
