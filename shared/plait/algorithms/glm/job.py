"""The `glm` job: agree on the model's matrix, fit it, and report."""

from typing import Any

import numpy as np

from plait import Task, algorithm
from plait.algorithms.common.reporting import by_site, refuse_rows, stored_encoding
from plait.algorithms.common.wald import wald_terms, write_terms
from plait.algorithms.glm.diagnostics import Diagnostics, pool_flags
from plait.algorithms.glm.families import FAMILIES, LINKS
from plait.algorithms.glm.fit import GlmFit, Likelihood
from plait.algorithms.glm.params import GlmParams
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix, Encoding
from plait.predict import Model, Outputs, Rows, class_names


def predict_means(model: Model, rows: Rows) -> Outputs:
    """Each row's expected response. An aliased term counts as zero."""
    result = model.brief_result
    scores = rows.times(np.array([term["estimate"] or 0.0 for term in result["terms"]]))
    scores = scores + rows.offset
    with np.errstate(all="ignore"):
        means = LINKS[result["link"]].mean(scores)
    if result["family"] != "binomial":
        return {"predictions": means}
    return {"predictions": means, "probabilities": np.column_stack([1 - means, means])}


@algorithm("glm", params=GlmParams, predict=predict_means, secure=True)
def glm(task: Task, params: GlmParams) -> dict[str, Any]:
    """Fit a generalised linear model from a formula, with standard errors and intervals."""
    if task.data.axis != "rows":
        raise InputError("`glm` needs a dataset that is split by rows; for columns see `linear`")
    table = task.data.where(params.where)
    design = table.matrix(params.formula, weights=params.weights, offset=params.offset)
    # A trial step may overflow, and Newton's method checks for that itself.
    with np.errstate(all="ignore"):
        fit = GlmFit(_likelihood(task, params, design), params.max_iter)
        task.state(fit=fit)
        for _ in task.steps():
            if (flags := fit.advance(lambda: pool_flags(params, design, fit))) is not None:
                break
            if np.isfinite(fit.newton.deviance):
                task.report(deviance=fit.newton.deviance)
        if fit.newton.outcome == "no start":
            raise DataError(
                f"no coefficients were found that give every row a possible mean under the "
                f"{params.chosen_link} link; try another link, or rescale very large numbers"
            )
        assert flags is not None
        return _report(task, params, design, fit, Diagnostics(params, design, fit, flags))


def _likelihood(task: Task, params: GlmParams, design: DesignMatrix) -> Likelihood:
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
    weights = np.ones(len(y)) if design.weights is None else design.weights
    offset = np.broadcast_to(0.0, len(y)) if design.offset is None else design.offset
    link, intercept = LINKS[params.chosen_link], design.encoding.intercept
    has_offset = design.offset is not None
    return Likelihood(task, family, link, design.local, y, weights, offset, intercept, has_offset)


def _report(
    task: Task, params: GlmParams, design: DesignMatrix, fit: GlmFit, checks: Diagnostics
) -> dict[str, Any]:
    model, newton, family = fit.likelihood, fit.newton, fit.likelihood.family
    if task.rank != 0:
        return {}

    df = checks.df
    dispersion = (fit.pearson / df if df else np.nan) if family.has_dispersion else 1.0
    estimates, covariance = fit.coefficients(dispersion)
    test_df, ratios = df if family.has_dispersion else None, params.chosen_link in ("log", "logit")
    terms = wald_terms(design.names, estimates, covariance, params.conf_level, test_df, ratios)
    log_likelihood = family.log_likelihood(newton.deviance, model.rows, model.weight)
    log_likelihood += model.constant
    if checks.is_exact:
        terms = [term | {"statistic": None, "p_value": None} for term in terms]
        log_likelihood = np.nan
    write_terms(task, terms)
    return {
        "formula": params.formula,
        "family": params.family,
        "link": params.chosen_link,
        **({"event": _event(design.encoding)} if params.family == "binomial" else {}),
        "terms": terms,
        "test": "t" if family.has_dispersion else "z",
        "conf_level": params.conf_level,
        "covariance": covariance,
        "aliased": [name for name, kept in zip(design.names, newton.kept, strict=True) if not kept],
        "n": model.rows,
        "rows_by_site": by_site(task, design, "used"),
        "dropped_by_site": by_site(task, design, "incomplete"),
        "filtered_by_site": by_site(task, design, "filtered"),
        "df_resid": df,
        "df_null": model.rows - model.has_intercept,
        "dispersion": dispersion,
        "deviance": newton.deviance,
        "null_deviance": checks.null_deviance,
        "pearson_chi2": fit.pearson,
        **({"r_squared": checks.r_squared} if model.is_linear else {}),
        "log_likelihood": log_likelihood,
        "aic": 2 * (model.rows - df + family.has_dispersion - log_likelihood),
        "iterations": newton.iterations,
        "converged": newton.outcome == "converged",
        "warnings": list(checks.warnings()),
        **stored_encoding(design),
    }


def _event(encoding: Encoding) -> Any:
    """The value of a binomial response whose probability is modelled."""
    assert encoding.label is not None
    if encoding.label.levels:
        return class_names(encoding.label.levels)[1]
    return True if encoding.type_of(encoding.label) == "boolean" else 1
