"""Histograms that are coarse enough to leave a site whose single rows may not."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Floats, Mask, from_keys, to_keys
from plait.federation.pooling.gate import Gate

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
    """Collective. Histograms that together cover all parts' sorted `values`, one for each part.

    Another part's has at least `min_rows` rows in each bin. This part's has a bin for each value.
    """
    distinct, starts = np.unique(values, return_index=True)
    fewest = max(gate.policy.min_rows, gate.policy.min_level_count, 2, len(values) // _MAX_BINS)
    gate.check_size(len(values))

    def counted(edges: Floats) -> list[Floats]:
        edges = np.unique(np.concatenate([[-np.inf], edges, [np.inf]]))
        return [edges, np.diff(np.append(0, np.cumsum(weights))[values.searchsorted(edges)])]

    parts = gate.reveal(
        what, counted(_coarse_edges(distinct, np.append(starts, len(values)), fewest))
    )
    parts[gate.rank] = counted(_around(distinct))
    return [Histogram(*part) for part in parts]


def _coarse_edges(distinct: Floats, starts: NDArray[np.intp], fewest: int) -> Floats:
    """`starts` has the first row of each distinct value, and then the number of rows."""
    cuts = [0]
    while (cut := int(starts.searchsorted(starts[cuts[-1]] + fewest))) < len(starts):
        cuts.append(cut)
    if len(cuts) == 1:
        return np.empty(0)
    cuts[-1] = len(distinct)  # The last bin takes in the rows that are left over.
    inner = np.array(cuts[1:-1], np.intp)
    # The roundest number between two neighbours tells the least about either.
    below, above = to_keys(distinct[inner - 1]), to_keys(distinct[inner])
    shifts = np.array([int(bits).bit_length() - 1 for bits in below ^ above], np.uint64)
    shared = distinct[np.array(cuts[:-1], np.intp)[np.diff(cuts) == 1]]
    return np.concatenate([from_keys(above >> shifts << shifts), _around(shared)])


def _around(values: Floats) -> Floats:
    return np.concatenate([values, np.nextafter(values, np.inf)])
