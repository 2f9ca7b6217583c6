"""The `cox` job: agree on the model's matrix and its strata, run its fits, and report."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from plait import Task, algorithm
from plait.algorithms.common.follow_up import read_follow_up
from plait.algorithms.common.forest import draw_subgroups
from plait.algorithms.common.reporting import by_site, stored_encoding
from plait.algorithms.common.series import Start, run_fits
from plait.algorithms.common.subgroups import compare_subgroups
from plait.algorithms.common.term_tests import chi_square_test, wald_tests
from plait.algorithms.common.wald import write_terms
from plait.algorithms.cox.fit import CoxFit
from plait.algorithms.cox.likelihood import PartialLikelihood
from plait.algorithms.cox.params import CoxParams, parse_cox_formula
from plait.algorithms.cox.sample import Sample
from plait.algorithms.cox.strata import find_strata
from plait.arrays import Mask
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix
from plait.predict import Model, Outputs, Rows


def predict_risks(model: Model, rows: Rows) -> Outputs:
    """Each row's hazard, relative to that of a row with the mean of every column."""
    result = model.brief_result
    estimates = [term["estimate"] or 0.0 for term in result["terms"]]
    scores = rows.times(np.array([-result["mean_score"], *estimates])) + rows.offset
    return {"predictions": np.exp(scores), "scores": scores}


@algorithm("cox", params=CoxParams, predict=predict_risks, secure=True)
def cox(task: Task, params: CoxParams) -> dict[str, Any]:
    """Fit Cox's proportional hazards model, with hazard ratios and a test of its assumption."""
    if task.data.axis != "rows":
        raise InputError("`cox` needs a dataset that is split by rows")
    formula, table = parse_cox_formula(params.formula), task.data.where(params.where)
    # As a stratum, the site is not read like a column: no sum is then one site's own.
    by_sites = {"site", "`site`"} & set(formula.strata) if "site" not in table.columns else set()
    design = table.matrix(
        formula.terms,
        extras=formula.follow_up,
        strata=[stratum for stratum in formula.strata if stratum not in by_sites],
        weights=params.weights,
        cluster=params.cluster,
        by=params.by,
    )
    if design.shape[1] == 1:
        raise InputError("the formula leaves no term to estimate; for curves see `kaplan_meier`")
    follow_up = read_follow_up(task, design, formula.follow_up)
    strata = find_strata(table, design, bool(by_sites))
    # A trial step may overflow, and Newton's method checks for that itself.
    with np.errstate(all="ignore"):
        # All are judged first, or the sums of the whole and the others would show one that fails.
        samples = [
            Sample(task, params, design, follow_up, strata, group)
            for group in (None, *design.subgroups)
        ]
        if not samples[0].events:
            raise DataError(
                f"the rows used have no events; check that {formula.follow_up[-1]!r} is 1 or true "
                "for an event, and that `where` leaves some"
            )
        whole, *groups = _fit_all(task, params, samples)
        fields, warnings = (
            compare_subgroups(design, groups, params.conf_level) if groups else ({}, [])
        )
        mean_score = _mean_score(task, design, whole["terms"])
    if task.rank != 0:
        return {}
    if params.tests == "lr" and samples[0].is_robust:
        warnings.append(
            "likelihood-ratio tests ignore clusters and sampling weights; `tests: wald` uses the "
            "robust errors"
        )
    write_terms(task, whole["terms"])
    result = {
        "formula": params.formula,
        "ties": params.ties,
        "strata": formula.strata,
        "test": "z",
        "conf_level": params.conf_level,
        "time_transform": params.time_transform,
        **({"cluster": params.cluster} if params.cluster else {}),
        **whole,
        **fields,
        "mean_score": mean_score,
        "rows_by_site": by_site(task, design, "used"),
        "dropped_by_site": by_site(task, design, "incomplete"),
        "filtered_by_site": by_site(task, design, "filtered"),
        "warnings": [*whole["warnings"], *warnings, *design.warnings],
        **stored_encoding(design),
    }
    del result["not_comparable"]
    if groups:
        draw_subgroups(task, result, "Hazard ratio")
    return result


def _fit_all(task: Task, params: CoxParams, samples: list[Sample]) -> list[dict[str, Any]]:
    """Each sample's summary. A likelihood-ratio test takes a further fit for each term."""
    likelihood: Callable[[Sample], PartialLikelihood] = lru_cache(1)(Sample.likelihood)

    def start(sample: Sample, without: Mask | None, _: list[Any]) -> CoxFit:
        model = likelihood(sample)
        return sample.full_fit(model) if without is None else sample.fit_without(model, without)

    tested = samples[0].terms(droppable=True) if params.tests else {}
    starts: list[Start] = [
        partial(start, samples[0], without)
        for without in (None, *(tested.values() if params.tests == "lr" else ()))
    ]
    answers = run_fits(task, starts + [partial(start, sample, None) for sample in samples[1:]])
    whole, reduced = answers[0], answers[1 : len(starts)]
    if params.tests:
        whole |= {"tests": params.tests, "term_tests": _term_tests(params, tested, whole, reduced)}
    return [whole, *answers[len(starts) :]]


def _term_tests(
    params: CoxParams, terms: dict[str, Mask], whole: dict[str, Any], reduced: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    if params.tests == "wald":
        estimates = np.array([term["estimate"] for term in whole["terms"]], float)
        return wald_tests(terms.items(), estimates, whole["covariance"])
    rank = len(whole["terms"]) - len(whole["aliased"])
    deviance = -2 * whole["log_likelihood"] if whole["converged"] or whole["infinite"] else np.nan
    return [
        chi_square_test(term, fit["deviance"] - deviance, rank - fit["rank"])
        for term, fit in zip(terms, reduced, strict=True)
    ]


def _mean_score(task: Task, design: DesignMatrix, terms: list[dict[str, Any]]) -> float:
    """Collective. The weighted mean of x @ beta and the offset, over the rows used."""
    scores = design.local @ np.array([0.0, *(term["estimate"] or 0.0 for term in terms)])
    scores += 0 if design.offset is None else design.offset
    weights = np.ones(len(scores)) if design.weights is None else design.weights
    total, weight = task.data.sum([weights @ scores, weights.sum()])
    return float(total / weight)
