"""One model fitted in each subgroup: the test of heterogeneity, and a summary over sites.

The subgroups' estimates are independent, so Cochran's Q tests whether a coefficient is the same in
all. For sites, DerSimonian and Laird's method estimates the variance between them from Q.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from plait.algorithms.common.term_tests import chi_square_test, quadratic_form, term_columns
from plait.algorithms.common.wald import wald_terms
from plait.arrays import Floats
from plait.federation import DesignMatrix


def compare_subgroups(
    design: DesignMatrix, fits: Sequence[Mapping[str, Any]], conf_level: float
) -> tuple[dict[str, Any], list[str]]:
    """The fields that `by` adds to a result, and their warnings.

    `fits` has a result for each of `design.subgroups`, with `terms`, `covariance`, `warnings` and
    `not_comparable`: the terms whose numbers mean nothing there, or something else.
    """
    groups = {group.name: fit for group, fit in zip(design.subgroups, fits, strict=True)}
    names = [term["term"] for term in fits[0]["terms"]]
    estimates = np.array([_comparable(fit) for fit in fits])
    covariances = np.array([fit["covariance"] for fit in fits], float)
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    warnings = [
        f"subgroup {design.by} = {name}: {warning}"
        for name, fit in groups.items()
        for warning in fit["warnings"]
    ]
    if len(fits) == 1:
        warnings.append(f"{design.by!r} has one level in the rows used, so nothing to compare")
    own_clusters = sum(group.clusters.count for group in design.subgroups if group.clusters)
    if design.clusters and own_clusters > design.clusters.count:
        estimates = np.full_like(estimates, np.nan)
        warnings.append(
            "some clusters have rows in several subgroups, whose estimates are then not "
            f"independent, so heterogeneity is not tested; test an interaction with {design.by!r}"
        )
    tests, means, mean_variances = zip(
        *map(_heterogeneity, names, estimates.T, variances.T), strict=True
    )
    joint = [
        _joint_test(term, estimates[:, at], covariances[:, at][:, :, at])
        for term, columns in term_columns(design.encoding).items()
        # A model may leave out the matrix's first column, the intercept.
        if (at := columns[-len(names) :]).sum() > 1
    ]
    fields = {
        "by": design.by,
        "groups": groups,
        "heterogeneity": list(tests),
        "joint_heterogeneity": joint,
    }
    if design.is_by_site:
        ratios = "ratio" in fits[0]["terms"][0]
        summary = np.array(means), np.diag(mean_variances)
        fields["random_effects"] = wald_terms(names, *summary, conf_level, ratios=ratios)
    return fields, warnings


def _comparable(fit: Mapping[str, Any]) -> list[float]:
    return [
        term["estimate"]
        if term["std_error"] and term["term"] not in fit["not_comparable"]
        else np.nan
        for term in fit["terms"]
    ]


def _heterogeneity(
    name: str, estimates: Floats, variances: Floats
) -> tuple[dict[str, Any], float, float]:
    """One coefficient's test, and its random-effects mean with the variance of that."""
    used = np.isfinite(estimates)
    estimates, variances, df = estimates[used], variances[used], int(used.sum()) - 1
    if df < 1:
        unknown = {"i_squared": None, "tau_squared": None}
        return chi_square_test(name, np.nan, 0) | unknown, np.nan, np.nan
    weights = 1 / variances
    q = float(weights @ (estimates - np.average(estimates, weights=weights)) ** 2)
    excess = max(q - df, 0.0)
    between = excess / float(weights @ (1 - weights / weights.sum()))
    weights = 1 / (variances + between)
    spread = {"i_squared": excess and excess / q, "tau_squared": between}
    mean = float(np.average(estimates, weights=weights))
    return chi_square_test(name, q, df) | spread, mean, float(1 / weights.sum())


def _joint_test(name: str, estimates: Floats, covariances: Floats) -> dict[str, Any]:
    """Wald's test that a term's coefficients are all the same, in the subgroups that have all."""
    used = np.isfinite(estimates).all(axis=1)
    estimates, covariances = estimates[used], covariances[used]
    if (others := len(estimates) - 1) < 1:
        return chi_square_test(name, np.nan, 0)
    differences = (estimates[1:] - estimates[0]).ravel()
    covariance = block_diag(*covariances[1:]) + np.tile(covariances[0], (others, others))
    return chi_square_test(name, quadratic_form(differences, covariance), len(differences))
