"""A fitted regression, laid out as statistics packages do it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait_cli.terminal import number, plain, table

_DIGITS = 4
_MOST_DECIMALS = 7


def regression(fit: Mapping[str, Any]) -> Iterator[str]:
    """The paragraphs of the summary."""
    yield f"{plain(fit['formula'])}\n{fit['family']} family, {fit['link']} link"
    terms = fit["terms"]
    letter = "t" if fit["family"] in ("gaussian", "gamma") else "z"
    tail = 100 * (1 - fit["conf_level"]) / 2
    bounds = f"{tail:g}%", f"{100 - tail:g}%"

    def column(field: str) -> list[float | None]:
        return [term[field] for term in terms]

    columns = [
        ["", *(term["term"] for term in terms)],
        ["Estimate", *_aligned(column("estimate"))],
        ["Std. error", *_aligned(column("std_error"))],
        [letter, *map(_statistic, column("statistic"))],
        [f"P>|{letter}|", *map(_p_value, column("p_value"))],
    ]
    if any("ratio" in term for term in terms):
        # The interval that gets reported is the ratio's.
        kind = "Odds" if fit["link"] == "logit" else "Rate" if fit["family"] == "poisson" else ""
        fields = ("ratio", "ratio_low", "ratio_high")
        headings = (f"{kind} ratio" if kind else "Ratio", *bounds)
    else:
        fields, headings = ("conf_low", "conf_high"), bounds
    for heading, field in zip(headings, fields, strict=True):
        columns.append([heading, *_aligned(column(field))])
    yield table(zip(*columns, strict=True), "<" + ">" * len(columns))
    yield "\n".join(map(plain, _notes(fit)))


def _notes(fit: Mapping[str, Any]) -> Iterator[str]:
    yield f"{fit['n']} rows"


def _aligned(values: Sequence[float | None]) -> list[str]:
    """Equal decimals, enough for the smallest value. Where that would be unwieldy, each its own."""
    sizes = [abs(value) for value in values if value]
    decimals = max(2, _DIGITS - 1 - math.floor(math.log10(min(sizes, default=1))))
    if decimals > _MOST_DECIMALS or max(sizes, default=0) >= 1e9:
        return [number(value, _DIGITS + 1) for value in values]
    return ["NA" if value is None else f"{value:.{decimals}f}" for value in values]


def _statistic(value: float | None) -> str:
    return f"{value:.2f}" if value is not None and abs(value) < 1e6 else number(value, 3)


def _p_value(value: float | None) -> str:
    if value is None:
        return "NA"
    if value < 1e-16:
        return "<1e-16"
    return f"{value:.4f}" if value >= 0.001 else f"{value:.1e}"
