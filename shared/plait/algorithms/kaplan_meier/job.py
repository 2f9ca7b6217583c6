"""The `kaplan_meier` job: count, estimate each group's curve, and report."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from plait import Task, algorithm
from plait.algorithms.common.follow_up import read_follow_up
from plait.algorithms.common.reporting import account
from plait.algorithms.kaplan_meier.counts import Counts
from plait.algorithms.kaplan_meier.curves import (
    MAX_TIMES,
    count_groups,
    round_grid,
    summarise_coarsely,
    summarise_exactly,
)
from plait.arrays import Mask
from plait.csv_output import to_csv
from plait.errors import InputError, PolicyError
from plait.federation import DesignMatrix, FederatedTable
from plait.fields import ColumnOrExpression, Params, Where, listed
from plait.figures import survival_plot

_MAX_GROUPS = 200
_FIGURES = ("time", "at_risk", "survival", "std_error", "conf_low", "conf_high")


class KaplanMeierParams(Params):
    time: str = Field(description="The time to the event or to censoring: a column or expression.")
    event: str = Field(description="1 for an event and 0 for none, or a condition.")
    by: ColumnOrExpression = Field(None, description="Give a curve for each of these groups.")
    times: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None = Field(
        None, min_length=1, max_length=MAX_TIMES, description="The times at which to give a curve."
    )
    weights: ColumnOrExpression = Field(None, description="Each row's weight.")
    where: Where = None
    conf_level: float = Field(0.95, gt=0, lt=1, description="The level of the intervals.")


@algorithm("kaplan_meier", params=KaplanMeierParams, secure=True)
def kaplan_meier(task: Task, params: KaplanMeierParams) -> dict[str, Any]:
    """Estimate survival curves, with numbers at risk, medians and the log-rank test."""
    if task.data.axis != "rows":
        raise InputError("`kaplan_meier` needs a dataset that is split by rows")
    table, names = task.data.where(params.where), [params.time, params.event]
    formula = _formula(table, params.by)
    design = table.matrix(formula, extras=names, weights=params.weights, sparse=True)
    follow_up, rows = read_follow_up(task, design, names), _groups(table, design)
    counts = Counts(table, design, follow_up, list(rows.values()))

    # The table under the figure needs a grid even where the curves have every step.
    grid = np.unique(params.times) if params.times and counts.fewest else round_grid(table, counts)
    times = np.union1d(grid, params.times or [])
    groups, logrank = count_groups(counts, times)
    summaries = {
        name: summarise_coarsely(group, counts.fewest, params.conf_level)
        if counts.fewest
        else summarise_exactly(group, params.times, params.conf_level)
        for name, group in zip(rows, groups, strict=True)
        if group.rows
    }
    if not counts.is_pooled:
        parts = table.reveal("a part's own curves, as the result has them", [summaries, logrank])
        summaries = {name: part[0][name] for name in rows for part in parts if name in part[0]}
        logrank = next((test for _, test in parts if test), None)
    if task.rank != 0:
        return {}

    def each(field: str) -> dict[str, Any]:
        return {name: summary[field] for name, summary in summaries.items()}

    with task.artifact("curves.csv") as sink:
        lines = ([name, *row.values()] for name, curve in each("curve").items() for row in curve)
        sink.write(to_csv(["group", *_FIGURES], lines).encode())
    at_risk = {
        name: {t: n for t, n in zip(times, row, strict=True) if t in grid and np.isfinite(n)}
        for name, row in each("at_risk").items()
    }
    notes = [f"Log-rank p = {logrank['p_value']:.2g}"] if logrank else []
    with task.artifact("curves.svg") as sink:
        is_exact = not counts.fewest
        sink.write(
            survival_plot(each("drawn"), at_risk, steps=is_exact, x_label=params.time, notes=notes)
        )
    events = list(each("events").values())
    return {
        "time": params.time,
        "event": params.event,
        "by": params.by,
        "conf_level": params.conf_level,
        "variance": "robust" if counts.is_robust else "greenwood",
        "curves": each("curve"),
        "medians": each("median"),
        "median_intervals": each("median_interval"),
        **(
            {"median_bounds": each("median_bounds"), "withheld": each("withheld")}
            if counts.fewest
            else {}
        ),
        "logrank": logrank,
        "rows_by_group": each("n"),
        "events_by_group": each("events"),
        "events": None if None in events else sum(events),
        **account(task, design, list(_warnings(params, counts, summaries, logrank is not None))),
    }


def _formula(table: FederatedTable, by: str | None) -> str:
    """A formula whose matrix has a column for each group."""
    if by is None:
        return "~ 1"
    is_name = by in table.columns or not set(by) & set("()<>=*+`")
    return f"~ C(`{by.replace('`', '``')}`) - 1" if is_name else f"~ C({by}) - 1"


def _groups(table: FederatedTable, design: DesignMatrix) -> dict[str, Mask]:
    """Collective. Each group's rows here, if the policy finds that it has enough."""
    names = design.encoding.variables[0].level_names() if design.encoding.variables else ["all"]
    too_many = "`by` gives more than {} groups; make fewer, as with cut(x, [50])"
    if len(names) > _MAX_GROUPS:
        raise InputError(too_many.format(_MAX_GROUPS))
    if not table.policy.allows_levels(len(names)):
        refusal = f"site {table.site!r} refuses under its policy rule `max_levels`"
        raise PolicyError(f"{refusal}: {too_many.format(table.policy.max_levels)}")
    codes = design.local @ np.arange(len(names))
    groups = {name: codes == at for at, name in enumerate(names)}
    try:
        table.gate.check_size([rows.sum() for rows in groups.values()])
    except PolicyError as error:
        raise PolicyError(f"{error} in a group of `by`; merge groups, or leave it out") from None
    return groups


def _warnings(
    params: KaplanMeierParams, counts: Counts, summaries: dict[str, Any], is_tested: bool
) -> Iterator[str]:
    def named(groups: list[str]) -> str:
        return f"{params.by} = {listed(groups)}" if params.by else "the rows used"

    if without := [name for name, summary in summaries.items() if summary["events"] == 0]:
        yield (
            f"there are no events in {named(without)}, so the curve stays at 1 and its interval "
            f"says nothing; check that {params.event!r} is 1 or true for an event"
        )
    if withheld := [name for name, summary in summaries.items() if summary.get("withheld")]:
        yield (
            f"some figures are withheld for {named(withheld)}, as they would rest on fewer than "
            f"{counts.fewest} people; `times` that are further apart show more"
        )
    if thinned := [name for name, summary in summaries.items() if summary.get("is_thinned")]:
        yield f"the curve for {named(thinned)} lists only {MAX_TIMES:,} of its steps; see `times`"
    if params.by and not is_tested:
        if len(summaries) == 1:
            why = f"{params.by!r} has one level in the rows used"
        elif counts.is_robust:
            why = "it does not hold with weights that are not whole; `cox` gives a robust test"
        elif not counts.is_pooled:
            why = "it would show when each site's events happened, which takes `row_level`"
        else:
            why = "no event happens while two groups are at risk"
        yield f"there is no log-rank test: {why}"
