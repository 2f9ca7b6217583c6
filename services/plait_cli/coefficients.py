"""A fitted regression, laid out as statistics packages do it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from plait_cli.terminal import number, plain, table

Record = Mapping[str, Any]

_DIGITS = 4
_MOST_DECIMALS = 7
_RATIOS = {
    ("binomial", "logit"): "Odds ratio",
    ("binomial", "log"): "Risk ratio",
    ("poisson", "log"): "Rate ratio",
    ("negative_binomial", "log"): "Rate ratio",
}


def regression(fit: Mapping[str, Any]) -> Iterator[str]:
    """The paragraphs of the summary."""
    heading = [fit["formula"], f"{fit['family']} family, {fit['link']} link"]
    if "event" in fit:
        heading.append(f"Event: {fit['encoding']['label']['name']} = {number(fit['event'])}")
    if "cluster" in fit:
        heading.append(
            f"Standard errors: {fit['se']}, {fit['clusters']} clusters of {fit['cluster']}"
        )
    elif fit.get("se", "model") != "model":
        heading.append(f"Standard errors: {fit['se']}")
    yield "\n".join(map(plain, heading))
    ratio = _RATIOS.get((fit["family"].removeprefix("quasi"), fit["link"]), "Ratio")
    yield coefficients(fit["terms"], fit["test"], fit["conf_level"], ratio)
    yield "\n".join(map(plain, _notes(fit)))
    yield from tests_and_subgroups(fit, ratio)


def coefficients(terms: Sequence[Record], letter: str, conf_level: float, ratio: str) -> str:
    """The table of terms. `letter` names the test, and `ratio` the exponential of an estimate."""
    tail = 100 * (1 - conf_level) / 2
    low, high = f"{tail:g}%", f"{100 - tail:g}%"

    def alike(headings: Mapping[str, str]) -> list[list[str]]:
        form = _form([term[field] for term in terms for field in headings])
        return [[text, *(form(term[field]) for term in terms)] for field, text in headings.items()]

    columns = [
        ["", *(term["term"] for term in terms)],
        *alike({"estimate": "Estimate", "std_error": "Std. error"}),
        [letter, *(_statistic(term["statistic"]) for term in terms)],
        [f"P>|{letter}|", *(p_value(term["p_value"]) for term in terms)],
    ]
    if "ratio" in terms[0]:
        # The interval that gets reported is the ratio's.
        columns += alike({"ratio": ratio, "ratio_low": low, "ratio_high": high})
    else:
        columns += alike({"conf_low": low, "conf_high": high})
    return table(zip(*columns, strict=True), "<" + ">" * len(columns))


def tests_and_subgroups(fit: Mapping[str, Any], ratio: str) -> Iterator[str]:
    """The paragraphs that the params `tests` and `by` add."""
    if fit.get("term_tests"):
        kind = "Likelihood-ratio" if fit["tests"] == "lr" else "Wald"
        yield f"{kind} tests\n{chi_square_tests(fit['term_tests'])}"
    if "groups" not in fit:
        return
    for name, group in fit["groups"].items():
        title = plain(f"{fit['by']} = {name}, rows: {group['n']}")
        yield f"{title}\n{coefficients(group['terms'], fit['test'], fit['conf_level'], ratio)}"
    tests = chi_square_tests([*fit["heterogeneity"], *fit["joint_heterogeneity"]])
    yield f"{plain('Heterogeneity by ' + fit['by'])}\n{tests}"
    if "random_effects" in fit:
        summary = coefficients(fit["random_effects"], "z", fit["conf_level"], ratio)
        yield f"Random-effects summary of the sites\n{summary}"


def chi_square_tests(tests: Sequence[Record]) -> str:
    rows = [["", "Chi-square", "df", "P"]]
    rows += [
        [test["term"], _statistic(test["statistic"]), test["df"], p_value(test["p_value"])]
        for test in tests
    ]
    if "i_squared" in tests[0]:
        rows[0] += ["I-squared", "Tau-squared"]
        for row, test in zip(rows[1:], tests, strict=True):
            share, variance = test.get("i_squared"), test.get("tau_squared")
            row += ["", ""] if share is None else [f"{share:.0%}", number(variance, _DIGITS)]
    return table(rows, "<>>>>>")


def row_counts(fit: Mapping[str, Any]) -> Iterator[str]:
    yield f"Rows used: {_by_site(fit['rows_by_site'])}"
    left_out = {"dropped_by_site": "for missing values", "filtered_by_site": "by a filter"}
    for field, why in left_out.items():
        if any(count != 0 for count in fit[field].values()):
            yield f"Rows left out {why}: {_by_site(fit[field])}"


def _notes(fit: Mapping[str, Any]) -> Iterator[str]:
    yield from row_counts(fit)
    yield (
        f"Deviance: {number(fit['deviance'])} on {fit['df_resid']} degrees of freedom; "
        f"null: {number(fit['null_deviance'])} on {fit['df_null']}"
    )
    figures = [f"AIC: {number(fit['aic'])}"]
    if "r_squared" in fit:
        error = fit["dispersion"] and math.sqrt(fit["dispersion"])
        figures.append(f"R-squared: {number(fit['r_squared'], _DIGITS)}")
        figures.append(f"residual standard error: {number(error, _DIGITS)}")
    else:
        spread = "theta" if "theta" in fit else "dispersion"
        figures.append(f"{spread}: {number(fit[spread], _DIGITS)}")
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


def p_value(value: float | None) -> str:
    if value is None:
        return "NA"
    if value < 1e-16:
        return "<1e-16"
    return f"{value:.4f}" if value >= 0.001 else f"{value:.1e}"
