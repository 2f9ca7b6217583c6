"""Cox models and survival curves, as text to read."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait_cli.coefficients import (
    chi_square_tests,
    coefficients,
    p_value,
    row_counts,
    tests_and_subgroups,
)
from plait_cli.terminal import number, plain, table

_MOST_ROWS = 60
_FIGURES = ("survival", "std_error", "conf_low", "conf_high")


def cox(fit: Mapping[str, Any]) -> Iterator[str]:
    heading = [fit["formula"], f"Cox model, with ties by {fit['ties'].title()}'s method"]
    if "cluster" in fit:
        heading.append(f"Standard errors: robust, {fit['clusters']} clusters of {fit['cluster']}")
    elif fit["se"] == "robust":
        heading.append("Standard errors: robust, since some weights are not whole")
    yield "\n".join(map(plain, heading))
    yield coefficients(fit["terms"], fit["test"], fit["conf_level"], "Hazard ratio")
    figures = (
        f"Events: {fit['events']}; log-likelihood: {number(fit['log_likelihood'])}; "
        f"concordance: {number(fit['concordance'], 3)}"
    )
    yield "\n".join(map(plain, [*row_counts(fit), figures]))
    against = "log(time)" if fit["time_transform"] == "log" else "time"
    tests = chi_square_tests(fit["proportional_hazards"])
    yield f"Proportional hazards, against {against}\n{tests}"
    yield from tests_and_subgroups(fit, "Hazard ratio")


def curves(result: Mapping[str, Any]) -> Iterator[str]:
    tail = 100 * (1 - result["conf_level"]) / 2
    interval = [f"{tail:g}%", f"{100 - tail:g}%"]
    error = "Robust error" if result["variance"] == "robust" else "Std. error"
    for group, curve in result["curves"].items():
        rows = [
            [row["time"], row["at_risk"], *(_share(row[name]) for name in _FIGURES)]
            for row in curve[:_MOST_ROWS]
        ]
        lines = [plain(f"{result['by']} = {group}")] if result["by"] else []
        lines.append(
            table([[result["time"], "At risk", "Survival", error, *interval], *rows], ">" * 6)
        )
        if len(curve) > _MOST_ROWS:
            lines.append(f"... {len(curve) - _MOST_ROWS} more with --json, or choose `times`")
        yield "\n".join(lines)
    rows = [
        [
            group,
            result["rows_by_group"][group],
            result["events_by_group"][group],
            _median(result, group),
            *result["median_intervals"][group],
        ]
        for group in result["curves"]
    ]
    yield table([["", "Rows", "Events", "Median", *interval], *rows], "<>>>>>")
    if test := result["logrank"]:
        yield (
            f"Log-rank test: chi-square {number(test['statistic'], 4)} on {test['df']} "
            f"df, P {p_value(test['p_value'])}"
        )


def _share(value: float | None) -> str:
    return "NA" if value is None else f"{value:.4f}"


def _median(result: Mapping[str, Any], group: str) -> str:
    low, high = result.get("median_bounds", {}).get(group, (None, None))
    return number(result["medians"][group]) if low == high else f"{number(low)} to {number(high)}"
