"""Where each row stands among the pooled rows, as far as the sites' policies let that be known."""

import numpy as np

from plait.arrays import Floats
from plait.federation import FederatedTable, Histogram


def bounded_ranks(table: FederatedTable, what: str, values: Floats, weights: Floats) -> Floats:
    """Collective. For each of the sorted values, the pooled weight below it, a tie counting half.

    The three rows are the expected, the least and the most that coarse histograms allow.
    """
    histograms = table.histograms(f"a coarse histogram of {what}", values, weights)
    return np.asarray(np.sum([_ranks(values, h, table.is_pooled) for h in histograms], axis=0))


def _ranks(values: Floats, histogram: Histogram, is_pooled: bool) -> Floats:
    """Within a bin, a row is expected to stand among the others as it does among this part's own.

    The pooled bins are narrow, so there it goes by its value, which does not depend on the split.
    """
    edges, running = histogram.edges, np.append(0, np.cumsum(histogram.weights))
    bins = edges.searchsorted(values, side="right") - 1
    first, last = values.searchsorted(edges[bins]), values.searchsorted(edges[bins + 1])
    position = (values.searchsorted(values) + values.searchsorted(values, side="right") + 1) / 2
    expected = (position - first) / (last - first + 1)
    if is_pooled:
        expected = (values - edges[bins]) / (edges[bins + 1] - edges[bins])
    shares = np.array([expected, np.zeros(len(values)), np.ones(len(values))])
    shares[:, histogram.is_point[bins]] = 0.5
    return np.asarray(running[bins] + histogram.weights[bins] * shares)
