"""The `glm` job: agree on the model's matrix, fit it, and report."""

from collections import Counter
from typing import Any

import numpy as np

from plait.algorithms.common.fitted import class_names
from plait.algorithms.common.reporting import refuse_rows, stored_encoding
from plait.algorithms.glm.diagnostics import Diagnostics
from plait.algorithms.glm.families import FAMILIES, LINKS
from plait.algorithms.glm.fit import Fit
from plait.algorithms.glm.params import GlmParams
from plait.algorithms.glm.prediction import predict_means
from plait.algorithms.glm.summary import as_csv, coefficients, term_table
from plait.algorithms.glm.sums import Problem
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix, Encoding
from plait.formula.evaluate import type_of
from plait.task import Task, algorithm

_NULL_ITERATIONS = 100


@algorithm("glm", params=GlmParams, predict=predict_means)
def glm(task: Task, params: GlmParams) -> dict[str, Any]:
    """Fit a generalised linear model from a formula, with standard errors and intervals."""
    if task.data.axis != "rows":
        raise InputError("`glm` needs a dataset that is split by rows; for columns see `linear`")
    table = task.data.where(params.where)
    design = table.matrix(params.formula, weights=params.weights, offset=params.offset)
    problem = _pose(task, params, design)
    state = task.state(fit=Fit(problem, params.max_iter))
    for _ in task.steps():
        state.fit.advance()
        progress = state.fit.progress
        if np.isfinite(progress.deviance):
            task.report(deviance=progress.deviance)
        if progress.outcome:
            break
    if state.fit.progress.outcome == "no start":
        raise DataError(
            f"no coefficients were found that give every row a possible mean under the "
            f"{params.chosen_link} link; try another link, or rescale very large numbers"
        )
    with np.errstate(all="ignore"):
        return _report(task, params, design, state.fit)


def _pose(task: Task, params: GlmParams, design: DesignMatrix) -> Problem:
    family, y, response = FAMILIES[params.family], design.label, design.encoding.label
    assert y is not None
    assert response is not None
    if response.levels is not None and (params.family, len(response.levels)) != ("binomial", 2):
        raise InputError(
            f"the response {response.name!r} is a factor with {len(response.levels)} level(s); "
            "only the binomial family takes a factor, and it needs exactly two"
        )
    if not design.shape[1]:
        raise InputError("the formula leaves no term to estimate")
    must = f"the {params.family} response {response.name!r} must be {family.support}"
    if params.family == "binomial":
        # The hint is the same for any data, so it gives no cell away.
        must += f"; write the event as a condition: I({response.source} == 2) if its code is 2"
    refuse_rows(task, design, ~family.allows(y), must)
    model, intercept = (family, LINKS[params.chosen_link]), design.encoding.intercept
    return Problem(task.group, model, design.local, y, design.weights, design.offset, intercept)


def _report(task: Task, params: GlmParams, design: DesignMatrix, fit: Fit) -> dict[str, Any]:
    problem, now, family = fit.problem, fit.progress, fit.problem.family
    null_deviance = _null_deviance(problem, has_offset=design.offset is not None)
    constant = float(task.group.all_reduce(family.constant(problem.y, problem.weights)))
    checks = Diagnostics(params, design, fit)
    if task.rank != 0:
        return {}

    rank = int(now.kept.sum())
    df = problem.rows - rank
    dispersion = (now.pearson / df if df else np.nan) if family.has_dispersion else 1.0
    estimates, covariance = coefficients(fit, dispersion)
    test_df = df if family.has_dispersion else None
    terms = term_table(design.names, estimates, covariance, test_df, params)
    if checks.is_exact:
        terms = [term | {"statistic": None, "p_value": None} for term in terms]
    with task.artifact("terms.csv") as sink:
        sink.write(as_csv(terms))

    log_likelihood = constant + family.log_likelihood(now.deviance, problem.rows, problem.weight)
    if checks.is_exact:
        log_likelihood = np.nan
    return {
        "formula": params.formula,
        "family": params.family,
        "link": params.chosen_link,
        **({"event": _event(design.encoding)} if params.family == "binomial" else {}),
        "terms": terms,
        "test": "t" if family.has_dispersion else "z",
        "conf_level": params.conf_level,
        "covariance": covariance,
        "aliased": [name for name, kept in zip(design.names, now.kept, strict=True) if not kept],
        "n": problem.rows,
        "rows_by_site": _by_site(design, "used"),
        "dropped_by_site": _by_site(design, "incomplete"),
        "filtered_by_site": _by_site(design, "filtered"),
        "df_resid": df,
        "df_null": problem.rows - problem.intercept,
        "dispersion": dispersion,
        "deviance": now.deviance,
        "null_deviance": null_deviance,
        "pearson_chi2": now.pearson,
        **({"r_squared": checks.r_squared(null_deviance)} if problem.is_linear else {}),
        "log_likelihood": log_likelihood,
        "aic": 2 * (rank + family.has_dispersion - log_likelihood),
        "iterations": now.iterations,
        "converged": now.outcome == "converged",
        "warnings": list(checks.warnings(null_deviance)),
        **stored_encoding(design),
    }


def _null_deviance(problem: Problem, has_offset: bool) -> float:
    null = problem.without_terms()
    if not (problem.intercept and has_offset):
        return float(null.measure(null.flat_start(), factor=False).deviance)
    fit = Fit(null, _NULL_ITERATIONS)
    while not fit.progress.outcome:
        fit.advance()
    return fit.progress.deviance if fit.progress.outcome == "converged" else np.nan


def _event(encoding: Encoding) -> Any:
    """The value of a binomial response whose probability is modelled."""
    assert encoding.label is not None
    if encoding.label.levels:
        return class_names(encoding.label.levels)[1]
    return True if type_of(encoding.label.expression, encoding.types) == "boolean" else 1


def _by_site(design: DesignMatrix, what: str) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for counts in design.counts:
        totals[counts.site] += getattr(counts, what)
    return dict(totals)
