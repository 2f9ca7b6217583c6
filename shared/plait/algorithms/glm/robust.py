"""A fit's sandwich covariance, with the corrections of R's package `sandwich`."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from plait.algorithms.common.sandwich import cluster_warnings, sandwich_root, vanishing
from plait.algorithms.glm.fit import GlmFit
from plait.arrays import Floats
from plait.federation import Clusters
from plait.fields import listed

_FULL_LEVERAGE = 1 - 1e-8


def robust_covariance(
    fit: GlmFit, kind: str, clusters: Clusters | None, names: list[str]
) -> tuple[Floats, list[str]]:
    """Collective. The covariance, with NaN for what cannot be estimated, and its warnings."""
    model, kept, root = fit.likelihood, fit.newton.kept, fit.factor.inverse
    has_full_leverage = False

    def scores() -> Iterator[Floats]:
        nonlocal has_full_leverage
        for x, residuals in model.weighted_rows(fit.newton.beta, kept):
            leverages = np.sum((x @ root) ** 2, axis=1)
            is_full = leverages > _FULL_LEVERAGE
            has_full_leverage |= bool(is_full.any())
            divisors = np.where(is_full, np.nan, 1 - leverages) if kind == "HC3" else 1
            yield x * (residuals / divisors)[:, None]

    covariance = fit.covariance(sandwich_root(model.task, root, scores(), clusters))
    warnings, df = list(cluster_warnings(clusters)), model.rows - int(kept.sum())
    if model.task.data.any([has_full_leverage])[0]:
        outcome = "are undefined" if kind == "HC3" else "are too small for the terms behind it"
        warnings.append(
            f"the model must fit some row exactly, so {kind} standard errors {outcome}; "
            "merge levels that have one row, as lump() does"
        )
    is_zero = vanishing(covariance, fit.covariance(root) * fit.pearson / model.rows)
    if is_zero.any():
        covariance[is_zero] = covariance[:, is_zero] = np.nan
        warnings.append(
            "the sandwich variance is zero, as where a term stands for a single row or cluster, so "
            f"there is no standard error for: {listed(list(compress(names, is_zero)))}; "
            "leave such terms out, or use the model's own errors"
        )
    if clusters:
        covariance *= clusters.count / (clusters.count - 1)
    if kind == "HC1" or not df:
        covariance *= (model.rows - bool(clusters)) / df if df else np.nan
    return covariance, warnings
