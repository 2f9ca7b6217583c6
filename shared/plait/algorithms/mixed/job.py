"""The `mixed` job: agree on the model's matrix and its groups, fit it, and report."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import chdtrc

from plait import Task, algorithm
from plait.algorithms.common.events import choose_event, event_of
from plait.algorithms.common.reporting import by_site, stored_encoding
from plait.algorithms.common.wald import covariance_from, wald_terms, write_terms
from plait.algorithms.mixed.checks import check_response, check_sample
from plait.algorithms.mixed.fit import Estimates, Fit
from plait.algorithms.mixed.generalized import GeneralizedFit
from plait.algorithms.mixed.likelihood import FAMILIES, Likelihood
from plait.algorithms.mixed.linear import LinearFit
from plait.algorithms.mixed.params import MixedParams, split_formula
from plait.algorithms.mixed.sample import Sample
from plait.errors import InputError, MismatchError
from plait.federation import DesignMatrix
from plait.fields import listed
from plait.predict import Model, Outputs, Rows

_LINKS = {"gaussian": "identity", "binomial": "logit", "poisson": "log"}
_FEW_GROUPS = 5
_LOGISTIC_VARIANCE = np.pi**2 / 3
_LARGE_VARIANCE = 25


def predict_means(model: Model, rows: Rows) -> Outputs:
    """Each row's expected response in a typical group, whose random intercept is zero."""
    result = model.brief_result
    scores = rows.times(np.array([term["estimate"] or 0.0 for term in result["terms"]]))
    scores = scores + rows.offset
    with np.errstate(all="ignore"):
        means = FAMILIES[result["family"]].mean(scores) if result["family"] in FAMILIES else scores
    if result["family"] != "binomial":
        return {"predictions": means}
    return {"predictions": means, "probabilities": np.column_stack([1 - means, means])}


@algorithm("mixed", params=MixedParams, predict=predict_means, secure=True)
def mixed(task: Task, params: MixedParams) -> dict[str, Any]:
    """Fit a regression with a random intercept for the site, or for groups within sites."""
    if task.data.axis != "rows":
        raise InputError("`mixed` needs a dataset that is split by rows")
    (fixed, group), table = split_formula(params.formula), task.data.where(params.where)
    is_site = group == "site" and group not in table.columns
    design = table.matrix(
        fixed,
        weights=params.weights,
        offset=params.offset,
        classes=params.event is not None,
        cluster=None if is_site else group,
    )
    check_response(task, params, design)
    choose_event(design, params.event)
    # A trial step may overflow, and the fits check for that themselves.
    with np.errstate(all="ignore"):
        sample = Sample(table, design, design.clusters or table.sites_as_clusters(design))
        doubts = check_sample(params, sample)
        fit = _start(params, design, sample)
        _iterate(task, fit)
        return (
            _report(task, params, design, sample, fit.estimates(), doubts) if not task.rank else {}
        )


def _start(params: MixedParams, design: DesignMatrix, sample: Sample) -> Fit:
    if params.family == "gaussian":
        return LinearFit(sample, params.reml, params.max_iter)
    likelihood = Likelihood(sample, FAMILIES[params.family], params.nodes)
    return GeneralizedFit(likelihood, design.names, params.max_iter)


def _iterate(task: Task, fit: Fit) -> None:
    """Every rank takes each decision. If unlike CPUs take different ones, rank 0's count."""
    data, do_ranks_agree = task.data, True

    def step() -> bool:
        if fit.is_done:
            data.any([False])  # This confirms that all ranks are.
            return True
        fit.advance()
        return False

    task.state(fit=fit)
    for _ in task.steps():
        if do_ranks_agree:
            data.assume_same(fit.state_dict())
            try:
                is_done = step()
            except MismatchError:
                do_ranks_agree = False
        if not do_ranks_agree:
            fit.load_state_dict(data.broadcast("the next parameters to try", fit.state_dict()))
            is_done = step()
        if is_done:
            break


def _report(
    task: Task,
    params: MixedParams,
    design: DesignMatrix,
    sample: Sample,
    found: Estimates,
    doubts: list[str],
) -> dict[str, Any]:
    kept, group, is_linear = sample.kept, sample.groups.name, params.family == "gaussian"
    estimates = np.where(kept, found.coefficients, np.nan)
    covariance = covariance_from(found.root[kept], kept)
    terms = wald_terms(design.names, estimates, covariance, params.conf_level, ratios=not is_linear)
    write_terms(task, terms)
    aliased = list(compress(design.names, ~kept))
    within = _LOGISTIC_VARIANCE if params.family == "binomial" else found.residual_variance
    # Under the null hypothesis, half of all samples have a variance of zero.
    gain = max(found.null_deviance - found.deviance, 0)
    p_value = chdtrc(1, gain) / 2 if gain else 1.0
    return {
        "formula": params.formula,
        "family": params.family,
        "link": _LINKS[params.family],
        **({"event": event_of(design.encoding)} if params.family == "binomial" else {}),
        "method": params.method,
        **({} if is_linear else {"nodes": params.nodes}),
        "terms": terms,
        "test": "z",
        "conf_level": params.conf_level,
        "covariance": covariance,
        "aliased": aliased,
        "group": group,
        "variances": {group: found.variance} | ({"residual": within} if is_linear else {}),
        "icc": within and found.variance / (found.variance + within),
        "variance_test": {"statistic": gain, "p_value": p_value},
        "n": sample.rows,
        "n_groups": sample.groups.count,
        "rows_by_site": by_site(task, design, "used"),
        "dropped_by_site": by_site(task, design, "incomplete"),
        "filtered_by_site": by_site(task, design, "filtered"),
        "log_likelihood": -found.deviance / 2,
        "aic": found.deviance + 2 * (kept.sum() + 1 + is_linear),
        "iterations": found.iterations,
        "converged": found.converged,
        "warnings": [*_warnings(params, sample, found, aliased), *doubts, *design.warnings],
        **stored_encoding(design),
    }


def _warnings(
    params: MixedParams, sample: Sample, found: Estimates, aliased: list[str]
) -> Iterator[str]:
    name, count = sample.groups.name, sample.groups.count
    if aliased:
        names = listed(aliased)
        yield f"aliased, being collinear with earlier terms, and so not estimated: {names}"
    if not found.converged:
        yield (
            f"the fit did not converge in {found.iterations} iterations, so its numbers mean "
            "nothing yet; raise `max_iter`, or use fewer terms"
        )
    elif not found.variance:
        yield (
            f"the variance of {name!r} is estimated as zero (a singular fit): its groups differ no "
            "more than chance explains, and the estimates are those of `glm`; report that, or "
            "leave the random intercept out"
        )
    elif not np.isfinite(found.root).all():
        yield "the likelihood has no single maximum, so there are no errors; use fewer terms"
    elif params.family != "gaussian" and found.variance > _LARGE_VARIANCE:
        yield (
            f"the variance of {name!r} is very large, as when most groups have only one outcome, "
            "and then the likelihood is approximated badly; see whether more `nodes` change the "
            "fit, or use `glm` with `cluster`"
        )
    if count < _FEW_GROUPS:
        yield (
            f"{name!r} has only {count} groups, so their variance is imprecise, and the intervals "
            "of terms that differ mainly between them are too narrow; consider making it a "
            "fixed term of `glm`"
        )
