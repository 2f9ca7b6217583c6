"""Compiles the loops ahead of any job, as when an image is built."""

import numpy as np
from scipy import sparse

from plait.algorithms.trees import kernels
from plait.algorithms.trees.binned import DenseBinned, Scale, SparseBinned
from plait.algorithms.trees.cuts import merge_intervals
from plait.algorithms.trees.forest import describe_tree, margins_of
from plait.algorithms.trees.growing import Tree
from plait.algorithms.trees.params import MAX_BINS
from plait.algorithms.trees.splits import Rules, SplitFinder


def warm_up() -> None:
    """Call each loop on one row, with the types that a job passes."""
    single, double, byte = np.zeros(1, np.float32), np.zeros(1), np.zeros(1, np.uint8)
    whole, rows, bounds = np.zeros(1, np.int64), np.zeros(1, np.uint32), np.array([[0, 1]])
    pairs, histogram = np.zeros((1, 2), np.int64), np.zeros((1, 1, 3), np.int64)
    merge_intervals(whole, bounds[0], whole, whole + 1, 1, np.zeros(1, np.bool_))
    kernels.to_bins(single, np.full(MAX_BINS, np.inf, np.float32), 0, byte)
    kernels.rounded_sums(double, 1.0, byte, whole)
    kernels.to_pairs(single, single, np.ones(2), pairs)
    kernels.add_values(single, rows, bounds, double)
    scales = [Scale(0, 1, has_missing=False)]
    SparseBinned(scales, sparse.csr_array(byte[None]), byte).histograms(
        pairs, rows, bounds, histogram
    )
    dense = DenseBinned(scales, byte[None])
    dense.histograms(pairs, rows, bounds, histogram)
    found = SplitFinder(dense)(histogram, histogram[0], whole, Rules(1.0, 1.0, 1.0, 1.0, 1.0, 1))
    dense.partition(whole, found.goes_left, rows, bounds)
    leaf = Tree(found.features, byte[None], double, single, double)
    margins_of(double[None], [0.0], [describe_tree(leaf, scales, is_sparse=False)])
