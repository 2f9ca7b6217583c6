"""The `glm` job: agree on the model's matrix, make its fits, and report."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from plait import Task, algorithm
from plait.algorithms.common.cross_validation import Learner, fit_best
from plait.algorithms.common.events import event_of
from plait.algorithms.common.forest import draw_subgroups
from plait.algorithms.common.reporting import by_site, stored_encoding
from plait.algorithms.common.sandwich import require_clusters
from plait.algorithms.common.series import Fit, Start
from plait.algorithms.common.subgroups import compare_subgroups
from plait.algorithms.common.term_tests import chi_square_test, term_columns, wald_tests
from plait.algorithms.common.wald import write_terms
from plait.algorithms.glm.diagnostics import single_levels
from plait.algorithms.glm.families import LINKS
from plait.algorithms.glm.models import FoldFit, ReducedFit, ReportedFit, Summary
from plait.algorithms.glm.params import GlmParams
from plait.algorithms.glm.response import prepare_response
from plait.arrays import Mask
from plait.errors import InputError
from plait.federation import DesignMatrix, Subgroup
from plait.fields import listed
from plait.predict import Model, Outputs, Rows


def predict_means(model: Model, rows: Rows) -> Outputs:
    """Each row's expected response. An aliased term counts as zero."""
    result = model.brief_result
    scores = rows.times(np.array([term["estimate"] or 0.0 for term in result["terms"]]))
    scores = scores + rows.offset
    with np.errstate(all="ignore"):
        means = LINKS[result["link"]].mean(scores)
    if result["family"] not in ("binomial", "quasibinomial"):
        return {"predictions": means}
    return {"predictions": means, "probabilities": np.column_stack([1 - means, means])}


@algorithm("glm", params=GlmParams, predict=predict_means, secure=True)
def glm(task: Task, params: GlmParams) -> dict[str, Any]:
    """Fit a generalised linear model from a formula, with standard errors and intervals."""
    designs = _read_candidates(task, params)
    learner = Learner[GlmParams](
        lambda each: designs[each.formula],
        lambda each: designs[each.formula].shape[1],
        lambda each, held_out: FoldFit(task, each, designs[each.formula], held_out),
        lambda each: _starts(task, each, designs[each.formula]),
    )
    # A trial step may overflow, and Newton's method checks for that itself.
    with np.errstate(all="ignore"):
        params, (whole, *others), extra = fit_best(task, params, learner)
        design = designs[params.formula]
        tested = _tested(params, design)
        if task.rank != 0:
            return {}
        groups, reduced = others[: len(design.subgroups)], others[len(design.subgroups) :]
        warnings = [*whole["warnings"], *single_levels(design.encoding), *design.warnings]
        if params.tests:
            tests = list(_term_tests(params, tested, whole, reduced))
            extra |= {"tests": params.tests, "term_tests": tests}
            warnings += _about_tests(params, tests)
        if groups:
            fields, doubts = compare_subgroups(design, groups, params.conf_level)
            extra, warnings = extra | fields, warnings + doubts
    write_terms(task, whole["terms"])
    del whole["not_comparable"], whole["least_deviance"], whole["warnings"]
    result = {
        "formula": params.formula,
        "family": params.family,
        "link": params.chosen_link,
        **({"event": event_of(design.encoding)} if params.is_binomial else {}),
        "terms": whole["terms"],
        "test": "t" if params.has_dispersion else "z",
        "conf_level": params.conf_level,
        "se": params.chosen_se,
        **({"cluster": params.cluster} if params.cluster else {}),
        **whole,
        "rows_by_site": by_site(task, design, "used"),
        "dropped_by_site": by_site(task, design, "incomplete"),
        "filtered_by_site": by_site(task, design, "filtered"),
        **extra,
        "warnings": warnings,
        **stored_encoding(design),
    }
    if groups:
        draw_subgroups(task, result, "Odds ratio" if params.chosen_link == "logit" else "Ratio")
    return result


def _tested(params: GlmParams, design: DesignMatrix) -> dict[str, Mask]:
    return term_columns(design.encoding, droppable=True) if params.tests else {}


def _starts(task: Task, params: GlmParams, design: DesignMatrix) -> list[Start]:
    def without(columns: Mask, earlier: list[Summary]) -> Fit:
        return ReducedFit(task, params, design, columns, earlier[0])

    def within(group: Subgroup, earlier: list[Summary]) -> Fit:
        return ReportedFit(task, params, design, group, earlier[0])

    tested = _tested(params, design).values()
    starts: list[Start] = [lambda _: ReportedFit(task, params, design)]
    starts += [partial(within, group) for group in design.subgroups]
    return starts + [partial(without, columns) for columns in tested if params.tests == "lr"]


def _read_candidates(task: Task, params: GlmParams) -> dict[str, DesignMatrix]:
    """The matrix of each formula. Scores can be compared only on the same rows and response."""
    if params.folds == "site":
        task.data.judge_per_site()
    by_formula = {each.formula: each for each in params.candidates()}
    designs = {formula: _read(task, each) for formula, each in by_formula.items()}
    first, *others = designs.values()
    if others and task.data.any(any(not np.array_equal(d.kept, first.kept) for d in others)):
        raise InputError(
            "the formulas in `search` drop different rows for missing values; "
            "keep the same ones with `where`, such as `not is_missing(x)`"
        )
    if others and task.data.any(any(np.any(d.label != first.label) for d in others)):
        raise InputError("the formulas in `search` must have the same response")
    return designs


def _read(task: Task, params: GlmParams) -> DesignMatrix:
    if task.data.axis != "rows":
        raise InputError("`glm` needs a dataset that is split by rows; for columns see `linear`")
    design = task.data.where(params.where).matrix(
        params.formula,
        weights=params.weights,
        offset=params.offset,
        classes=params.event is not None,
        cluster=params.cluster,
        by=params.by,
    )
    prepare_response(task, params, design)
    if not design.shape[1]:
        raise InputError("the formula leaves no term to estimate")
    require_clusters(design.clusters)
    for group in design.subgroups:
        require_clusters(group.clusters, f"the subgroup {design.by} = {group.name}")
    return design


def _term_tests(
    params: GlmParams, terms: dict[str, Mask], whole: Summary, reduced: list[Summary]
) -> Iterator[dict[str, Any]]:
    """The likelihood ratios are those of R's `drop1`."""
    if params.tests == "wald":
        estimates = np.array([term["estimate"] for term in whole["terms"]], float)
        is_void = [term["term"] in whole["not_comparable"] for term in whole["terms"]]
        covariance = np.where(is_void, np.nan, whole["covariance"])
        yield from wald_tests(terms.items(), estimates, covariance)
        return
    rows, deviance = whole["n"], np.float64(whole["least_deviance"])
    for name, fit in zip(terms, reduced, strict=True):
        statistic = (fit["deviance"] - deviance) / whole["dispersion"]
        if params.family == "gaussian":
            statistic = rows * np.log(fit["deviance"] / deviance)
        yield chi_square_test(name, statistic, int(rows - whole["df_resid"] - fit["rank"]))


def _about_tests(params: GlmParams, tests: list[dict[str, Any]]) -> Iterator[str]:
    if params.tests == "lr" and params.chosen_se != "model":
        yield (
            "likelihood-ratio tests trust the model's own variance, whatever `se` and `cluster` "
            "say; `tests: wald` uses the robust errors"
        )
    if failed := [test["term"] for test in tests if test["df"] and test["statistic"] is None]:
        why = "a fit did not converge or is exact"
        why += ", or the clusters are too few" * (params.tests == "wald")
        yield f"these terms have no test, because {why}: {listed(failed)}"
