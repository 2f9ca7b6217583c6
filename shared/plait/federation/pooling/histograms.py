"""Histograms that are coarse enough to leave a site whose single rows may not."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats, Mask, from_keys, to_keys
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.pooled_bins import pool_bins

_MAX_BINS = 2048


@dataclass(frozen=True)
class Histogram:
    """Bin k runs from `edges[k]` to just below `edges[k + 1]`. The outer edges are infinite."""

    edges: Floats
    weights: Floats

    @property
    def is_point(self) -> Mask:
        """Which bins are one float wide, and so hold one value only."""
        return np.asarray(np.nextafter(self.edges[:-1], np.inf) == self.edges[1:])


def histograms(gate: Gate, what: str, values: Floats, weights: Floats) -> list[Histogram]:
    """Collective. Histograms that together cover all parts' sorted `values`.

    Under pooled counts there is one. Otherwise there is one for each part: another part's has at
    least `min_rows` rows in each bin, and this part's has a bin for each value.
    """

    def counted(edges: Floats) -> list[Floats]:
        edges = np.unique(np.concatenate([[-np.inf], edges, [np.inf]]))
        return [edges, np.diff(np.append(0, np.cumsum(weights))[values.searchsorted(edges)])]

    gate.check_size(len(values))
    fewest = gate.fewest_rows()
    if gate.is_pooled:
        [bins] = pool_bins(gate, [values], fewest, lambda b: b.counts * _MAX_BINS > b.below[-1])
        edges = bins.edges
        if gate.any(np.any(weights != 1)):  # The weight of a bin with one row would be that row's.
            filled = np.flatnonzero(bins.counts)
            cuts = _cuts(np.append(bins.below[filled], bins.below[-1]), fewest)
            edges = np.append(edges[filled[cuts[:-1]]], edges[filled[cuts[1:] - 1] + 1])
        edges, own = counted(edges)
        return [Histogram(edges, gate.sum(own))]
    distinct, starts = np.unique(values, return_index=True)
    cuts = _cuts(np.append(starts, len(values)), max(fewest, len(values) // _MAX_BINS))
    parts = gate.reveal(what, counted(_round_edges(distinct, cuts)))
    parts[gate.rank] = counted(_around(distinct))
    return [Histogram(*part) for part in parts]


def _cuts(starts: NDArray[Any], fewest: int) -> NDArray[np.intp]:
    """Cut a row of items into runs of `fewest` rows or more. `starts` has each item's first row."""
    cuts = [0]
    while (cut := int(starts.searchsorted(starts[cuts[-1]] + fewest))) < len(starts):
        cuts.append(cut)
    if len(cuts) > 1:
        cuts[-1] = len(starts) - 1  # The last run takes in the rows that are left over.
    return np.array(cuts, np.intp)


def _round_edges(distinct: Floats, cuts: NDArray[np.intp]) -> Floats:
    """The roundest number between two neighbours tells the least about either."""
    below, above = to_keys(distinct[cuts[1:-1] - 1]), to_keys(distinct[cuts[1:-1]])
    shifts = np.array([int(bits).bit_length() - 1 for bits in below ^ above], np.uint64)
    shared = distinct[cuts[:-1][np.diff(cuts) == 1]]
    return np.concatenate([from_keys(above >> shifts << shifts), _around(shared)])


def _around(values: Floats) -> Floats:
    return np.concatenate([values, np.nextafter(values, np.inf)])
