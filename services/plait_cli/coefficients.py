"""A fitted regression, laid out as statistics packages do it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from plait_cli.terminal import number, plain, table

_DIGITS = 4
_MOST_DECIMALS = 7
_RATIOS = {
    ("binomial", "logit"): "Odds ratio",
    ("binomial", "log"): "Risk ratio",
    ("poisson", "log"): "Rate ratio",
}


def regression(fit: Mapping[str, Any]) -> Iterator[str]:
    """The paragraphs of the summary."""
    heading = [fit["formula"], f"{fit['family']} family, {fit['link']} link"]
    if "event" in fit:
        heading.append(f"Event: {fit['encoding']['label']['name']} = {number(fit['event'])}")
    yield "\n".join(map(plain, heading))
    terms = fit["terms"]
    letter = fit["test"]
    tail = 100 * (1 - fit["conf_level"]) / 2
    low, high = f"{tail:g}%", f"{100 - tail:g}%"

    def alike(headings: Mapping[str, str]) -> list[list[str]]:
        form = _form([term[field] for term in terms for field in headings])
        return [[text, *(form(term[field]) for term in terms)] for field, text in headings.items()]

    columns = [
        ["", *(term["term"] for term in terms)],
        *alike({"estimate": "Estimate", "std_error": "Std. error"}),
        [letter, *(_statistic(term["statistic"]) for term in terms)],
        [f"P>|{letter}|", *(_p_value(term["p_value"]) for term in terms)],
    ]
    if "ratio" in terms[0]:
        # The interval that gets reported is the ratio's.
        ratio = _RATIOS.get((fit["family"], fit["link"]), "Ratio")
        columns += alike({"ratio": ratio, "ratio_low": low, "ratio_high": high})
    else:
        columns += alike({"conf_low": low, "conf_high": high})
    yield table(zip(*columns, strict=True), "<" + ">" * len(columns))
    yield "\n".join(map(plain, _notes(fit)))


def _notes(fit: Mapping[str, Any]) -> Iterator[str]:
    yield f"Rows used: {_by_site(fit['rows_by_site'])}"
    left_out = {"dropped_by_site": "for missing values", "filtered_by_site": "by a filter"}
    for field, why in left_out.items():
        if any(count != 0 for count in fit[field].values()):
            yield f"Rows left out {why}: {_by_site(fit[field])}"
    yield (
        f"Deviance: {number(fit['deviance'])} on {fit['df_resid']} degrees of freedom; "
        f"null: {number(fit['null_deviance'])} on {fit['df_null']}"
    )
    figures = [f"AIC: {number(fit['aic'])}"]
    if "r_squared" in fit:
        spread = fit["dispersion"] and math.sqrt(fit["dispersion"])
        figures.append(f"R-squared: {number(fit['r_squared'], _DIGITS)}")
        figures.append(f"residual standard error: {number(spread, _DIGITS)}")
    else:
        figures.append(f"dispersion: {number(fit['dispersion'], _DIGITS)}")
        figures.append(f"iterations: {fit['iterations']}")
    yield "; ".join(figures)


def _by_site(counts: Mapping[str, int | None]) -> str:
    each = ", ".join(f"{site} {'withheld' if n is None else n}" for site, n in counts.items())
    bound = "more than " if None in counts.values() else ""
    return f"{bound}{sum(filter(None, counts.values()))} ({each})"


def _form(values: Sequence[float | None]) -> Callable[[float | None], str]:
    """Equal decimals, enough for the smallest value. Where that would be unwieldy, each its own."""
    sizes = [abs(value) for value in values if value]
    decimals = max(2, _DIGITS - 1 - math.floor(math.log10(min(sizes, default=1))))
    if decimals > _MOST_DECIMALS or max(sizes, default=0) >= 1e9:
        return lambda value: number(value, _DIGITS + 1)
    return lambda value: "NA" if value is None else f"{value:.{decimals}f}"


def _statistic(value: float | None) -> str:
    return f"{value:.2f}" if value is not None and abs(value) < 1e6 else number(value, 3)


def _p_value(value: float | None) -> str:
    if value is None:
        return "NA"
    if value < 1e-16:
        return "<1e-16"
    return f"{value:.4f}" if value >= 0.001 else f"{value:.1e}"
