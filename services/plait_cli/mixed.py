"""A fitted mixed model as text to read."""

from collections.abc import Iterator, Mapping
from typing import Any

from plait_cli.coefficients import coefficients, p_value, row_counts
from plait_cli.terminal import number, plain, table

_DIGITS = 4
_METHODS = {"Laplace": "Laplace's approximation", "quadrature": "quadrature with {nodes} nodes"}


def mixed_model(fit: Mapping[str, Any]) -> Iterator[str]:
    """The paragraphs of the summary."""
    method = _METHODS.get(fit["method"], "{method}").format_map(fit)
    heading = [fit["formula"], f"{fit['family']} family, {fit['link']} link, by {method}"]
    if "event" in fit:
        heading.append(f"Event: {fit['encoding']['label']['name']} = {number(fit['event'])}")
    yield "\n".join(map(plain, heading))
    ratio = "Odds ratio" if fit["family"] == "binomial" else "Rate ratio"
    yield coefficients(fit["terms"], fit["test"], fit["conf_level"], ratio)
    rows = [
        [name, number(variance, _DIGITS), number(variance and variance**0.5, _DIGITS)]
        for name, variance in fit["variances"].items()
    ]
    yield table([["", "Variance", "Std. dev."], *rows], "<>>")
    test = fit["variance_test"]
    groups = [f"Groups: {fit['n_groups']}", f"P of no variance: {p_value(test['p_value'])}"]
    if fit["icc"] is not None:
        groups.append(f"intraclass correlation: {number(fit['icc'], _DIGITS)}")
    likelihood = f"Log-likelihood: {number(fit['log_likelihood'])}; AIC: {number(fit['aic'])}"
    yield "\n".join(map(plain, [*row_counts(fit), "; ".join(groups), likelihood]))
