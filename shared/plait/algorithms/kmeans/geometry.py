"""Distances and sums within one block of points, a strip at a time so that they stay in cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from plait.algorithms.features import is_sparse, squared_norms
from plait.algorithms.fitted import Floats
from plait.federation import strips

Labels = NDArray[np.intp]

# Up to here, a product with a dense table of members beats scattered additions.
_FEW_CENTERS = 24
_SPARSE_CELLS = 1 << 21


def pieces(x: Any, centers: int) -> Iterator[tuple[slice, Any]]:
    """Strips of `x`, each with its place."""
    if not is_sparse(x):
        return ((strip, x[strip]) for strip in strips(len(x), x.shape[1] + 2 * centers))
    step = max(_SPARSE_CELLS // centers, 1)
    cuts = [slice(begin, begin + step) for begin in range(0, x.shape[0], step)]
    return ((cut, x if len(cuts) == 1 else x[cut]) for cut in cuts)


def assign(x: Any, centers: Floats) -> tuple[Labels, Floats]:
    """Each point's nearest centre, the first of any that tie, and the sum of each one's points."""
    k = len(centers)
    labels, sums = np.empty(x.shape[0], np.intp), np.zeros(centers.shape)
    halves, numbers = squared_norms(centers) / 2, np.arange(k, dtype=np.float64)
    for strip, points in pieces(x, k):
        if k <= _FEW_CENTERS and not is_sparse(points):
            members = centers @ points.T
            members -= halves[:, None]
            is_nearest = members == members.max(axis=0)
            if np.count_nonzero(is_nearest) > len(points):
                is_nearest = is_nearest.argmax(axis=0) == numbers[:, None]
            members[...] = is_nearest
            labels[strip] = numbers @ members
            sums += members @ points
        else:
            closeness = points @ centers.T
            closeness -= halves
            labels[strip] = closeness.argmax(axis=1)
            sums += sum_by_label(points, labels[strip], k)
    return labels, sums


def sum_by_label(points: Any, labels: Labels, k: int) -> Floats:
    count = len(labels)
    members = sparse.csc_array((np.ones(count), labels, np.arange(count + 1)), shape=(k, count))
    sums = members @ points
    return np.asarray(sums.toarray() if is_sparse(sums) else sums)


def distances_to_own(x: Any, centers: Floats, labels: Labels) -> Floats:
    """Each point's squared distance from the centre that `labels` gives it."""
    found = np.empty(x.shape[0])
    for strip, points in pieces(x, len(centers)):
        if is_sparse(points):
            to_all = distances_to_all(points, squared_norms(points), centers)
            found[strip] = to_all[labels[strip], np.arange(points.shape[0])]
        else:
            gaps = centers.T.take(labels[strip], axis=1)
            gaps -= points.T
            found[strip] = np.einsum("ij,ij->j", gaps, gaps)
    return found


def distances_to_all(points: Any, norms: Floats, centers: Floats) -> Floats:
    """Squared distances, a row for each centre. `norms` are the points' squared lengths."""
    found: Floats = (-2 * centers) @ points.T
    found += norms
    found += squared_norms(centers)[:, None]
    return np.maximum(found, 0, out=found)
