"""Distances and sums within one block of points, a strip at a time so that they stay in cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from plait.algorithms.common.coordinates import squared_norms
from plait.algorithms.common.prefetch import prefetch
from plait.arrays import Floats, is_sparse, strips
from plait.compiled import compiled

Labels = NDArray[np.intp]

# With fewer rows, loading the compiled loop takes longer than it saves.
_MIN_ROWS_TO_COMPILE = 20_000
_SPARSE_CELLS = 1 << 21


def strips_of(x: Any, centers: int) -> Iterator[tuple[slice, Any]]:
    """Runs of rows that fit in the CPU's cache, each with its slice of `x`."""
    if not is_sparse(x):
        return ((strip, x[strip]) for strip in strips(len(x), x.shape[1] + centers))
    step = max(_SPARSE_CELLS // centers, 1)
    cuts = [slice(begin, begin + step) for begin in range(0, x.shape[0], step)]
    return ((cut, x if len(cuts) == 1 else x[cut]) for cut in cuts)


def assign(x: Any, centers: Floats) -> tuple[Labels, Floats]:
    """Each point's nearest centre (the first, in a tie), and the sum of each centre's points."""
    k = len(centers)
    # BLAS may round the products of equal centres differently, which would split their cluster.
    half_norms = np.where(_is_repeat(centers), np.inf, squared_norms(centers) / 2)
    labels, sums = np.zeros(x.shape[0], np.intp), np.zeros(centers.shape, order="F")
    if not is_sparse(x) and x.flags.f_contiguous and len(x) >= _MIN_ROWS_TO_COMPILE:
        # Shorter strips leave room in the cache for the next one.
        for strip in strips(len(x), 3 * x.shape[1] + k):
            _assign_strip(centers @ x[strip].T, half_norms, x.T, strip.start, labels[strip], sums.T)
        return labels, sums
    for strip, points in strips_of(x, k):
        labels[strip] = (points @ centers.T - half_norms).argmax(axis=1)
        sums += sum_by_label(points, labels[strip], k)
    return labels, sums


def _is_repeat(centers: Floats) -> list[bool]:
    """Whether each centre equals an earlier one. Adding zero makes -0.0 into 0.0."""
    first: dict[bytes, int] = {}
    return [
        first.setdefault((center + 0.0).tobytes(), at) < at for at, center in enumerate(centers)
    ]


@compiled
def _assign_strip(
    products: Floats, half_norms: Floats, columns: Floats, begin: int, labels: Labels, sums: Floats
) -> None:
    """One strip of `assign`, with every inner loop running along the rows."""
    count = len(labels)
    best = np.full(count, -np.inf)
    for center in range(len(half_norms)):
        product, half = products[center], half_norms[center]
        for row in range(count):
            closeness, before = product[row] - half, best[row]
            labels[row] = center if closeness > before else labels[row]
            best[row] = closeness if closeness > before else before
    # Four columns share each label's look-up. Meanwhile their next strip comes from memory.
    whole, stride = len(columns) // 4 * 4, columns.strides[0]
    for at in range(0, whole, 4):
        a, b = columns[at, begin:], columns[at + 1, begin:]
        c, d = columns[at + 2, begin:], columns[at + 3, begin:]
        coming, totals = np.int64(a.ctypes.data) + 8 * count, sums[at:]
        for row in range(count):
            prefetch(coming + 8 * row + stride * (row & 3))
            label = np.uintp(labels[row])
            totals[0, label] += a[row]
            totals[1, label] += b[row]
            totals[2, label] += c[row]
            totals[3, label] += d[row]
    for at in range(whole, len(columns)):
        column, total = columns[at, begin:], sums[at]
        for row in range(count):
            total[np.uintp(labels[row])] += column[row]


def sum_by_label(points: Any, labels: Labels, k: int) -> Floats:
    count = len(labels)
    members = sparse.csc_array((np.ones(count), labels, np.arange(count + 1)), shape=(k, count))
    sums = members @ points
    return np.asarray(sums.toarray() if is_sparse(sums) else sums)


def distances_to_own(x: Any, centers: Floats, labels: Labels) -> Floats:
    """Each point's squared distance from the centre that `labels` gives it."""
    found = np.empty(x.shape[0])
    for strip, points in strips_of(x, len(centers)):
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
