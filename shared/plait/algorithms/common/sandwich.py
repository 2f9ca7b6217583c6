"""Sandwich standard errors, which hold even if the model's variance is wrong.

With the inverse information B as the bread, the covariance is B M B. The meat M is the sum of the
outer products of the rows' scores or, with clusters, of the clusters' total scores.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from plait import Task
from plait.arrays import Floats, Mask
from plait.errors import DataError
from plait.federation import Clusters

_FEW_CLUSTERS = 30
_VANISHING = 1e-13  # of the model's own variance


def sandwich_root(
    task: Task, root: Floats, scores: Iterable[Floats], clusters: Clusters | None = None
) -> Floats:
    """Collective. A root of the sandwich covariance, with no correction for small samples.

    `root @ root.T` is the inverse information. `scores` has a row for each of this part's rows, in
    one block or in several, and a column for each row of `root`.
    """
    # In these coordinates the meat is near a multiple of the identity, so its sum loses no digits.
    root = task.data.broadcast("the inverse of the information", root)
    if clusters is not None:
        scores = [clusters.whole(_by_cluster(scores, clusters, len(root)))]
    meat = np.zeros((root.shape[1],) * 2)
    for block in scores:
        whitened = block @ root
        meat += whitened.T @ whitened
    meat = task.data.sum(meat)
    if not np.isfinite(meat).all():
        return np.full(root.shape, np.nan)
    sizes, axes = np.linalg.eigh(meat)
    return np.asarray(root @ (axes * np.sqrt(np.maximum(sizes, 0))))


def vanishing(robust: Floats, model_based: Floats) -> Mask:
    """The terms whose sandwich variance is only rounding error, given the two covariances."""
    return np.asarray(robust.diagonal() < _VANISHING * model_based.diagonal())


def require_clusters(clusters: Clusters | None, where: str = "the rows used") -> None:
    """The scores add up to zero, so a single cluster would give errors of zero."""
    if clusters is not None and clusters.count < 2:
        raise DataError(
            f"{clusters.name!r} has a single cluster in {where}, so clustered errors cannot be "
            "estimated; name a column with many clusters, or leave `cluster` out"
        )


def cluster_warnings(clusters: Clusters | None) -> Iterator[str]:
    if clusters is not None and clusters.count < _FEW_CLUSTERS:
        yield (
            f"{clusters.name!r} has only {clusters.count} clusters, and with fewer than about "
            f"{_FEW_CLUSTERS} clustered errors tend to be too small; consider the clusters as a "
            "term or a stratum, or a `mixed` model"
        )


def _by_cluster(scores: Iterable[Floats], clusters: Clusters, width: int) -> Floats:
    totals, begin = np.zeros((clusters.held, width)), 0
    for block in filter(len, scores):
        codes, begin = clusters.codes[begin : begin + len(block)], begin + len(block)
        order = np.argsort(codes, kind="stable")
        found, starts = np.unique(codes[order], return_index=True)
        totals[found] += np.add.reduceat(block[order], starts)
    return totals
