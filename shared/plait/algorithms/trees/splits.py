"""Finds each node's best split in its pooled histogram.

Every rank does so for itself. The sums are integers and the arithmetic is IEEE's basic operations
in a fixed order, so all CPUs find the same. The candidates and their order are XGBoost's, and of
equal gains the first wins.
"""

from typing import NamedTuple

import numpy as np

from plait.algorithms.trees.binned import Binned
from plait.algorithms.trees.kernels import Array
from plait.algorithms.trees.params import MAX_BINS
from plait.compiled import compiled

# Gradients are float32, so scores that are this close may be equal in truth.
_TIE = 2.0**-22


class Rules(NamedTuple):
    """A unit is what 1 stands for in a histogram. No leaf's step is larger than `max_step`."""

    gradient_unit: float
    hessian_unit: float
    penalty: float
    max_step: float
    min_gain: float
    min_leaf: int


class Splits(NamedTuple):
    """For each node: its feature or -1, the gain, the left child's sums, and its cells."""

    features: Array
    gains: Array
    left_sums: Array
    goes_left: Array


class SplitFinder:
    def __init__(self, binned: Binned) -> None:
        self._starts = binned.starts
        self._bins = np.array([scale.bins for scale in binned.scales], np.int64)
        self._is_factor = np.array([scale.cuts is None for scale in binned.scales])

    def __call__(self, histograms: Array, sums: Array, features: Array, rules: Rules) -> Splits:
        """`sums` has each node's totals, and `features` lists those that may be split."""
        nodes = len(histograms)
        found = Splits(
            np.full(nodes, -1),
            np.zeros(nodes),
            np.zeros((nodes, 3), np.int64),
            np.zeros((nodes, MAX_BINS), np.bool_),
        )
        layout = self._starts, self._bins, self._is_factor
        scratch = np.empty((2, MAX_BINS), np.int64), np.empty(MAX_BINS)
        _search(histograms, sums, features, *layout, rules, *scratch, *found)
        return found


@compiled
def _score(gradient: int, hessian: int, rules: Rules) -> float:
    """Twice the fall in the loss's quadratic approximation, if these rows are one leaf."""
    g, h = abs(gradient * rules.gradient_unit), hessian * rules.hessian_unit + rules.penalty
    if g > rules.max_step * h:
        return rules.max_step * (2 * g - rules.max_step * h)
    return g * g / h


@compiled
def _order_levels(
    histograms: Array, node: int, first: int, bins: int, rules: Rules, order: Array, steps: Array
) -> None:
    """Sort a factor's levels by the step that each would take alone. Neighbours split best."""
    for level in range(bins):
        g, h = histograms[node, first + level, 0], histograms[node, first + level, 1]
        step = -g * rules.gradient_unit / (max(h, 1) * rules.hessian_unit + rules.penalty)
        step, at = min(max(step, -rules.max_step), rules.max_step), level
        while at and steps[at - 1] > step:
            steps[at], order[1, at] = steps[at - 1], order[1, at - 1]
            at -= 1
        steps[at], order[1, at] = step, level


@compiled
def _search(
    histograms: Array,
    sums: Array,
    features: Array,
    starts: Array,
    bins_of: Array,
    is_factor: Array,
    rules: Rules,
    order: Array,
    steps: Array,
    chosen: Array,
    gains: Array,
    left_sums: Array,
    goes_left: Array,
) -> None:
    """`order` lists a number's bins in its first row, and a factor's in its second."""
    for at in range(MAX_BINS):
        order[0, at] = at
    for node in range(len(histograms)):
        all_g, all_h, all_n = sums[node, 0], sums[node, 1], sums[node, 2]
        whole = _score(all_g, all_h, rules)
        to_beat = whole * (1 + _TIE) + rules.min_gain
        for feature in features:
            first, bins, kind = starts[feature], bins_of[feature], np.int64(is_factor[feature])
            has_missing = (
                first + bins < starts[feature + 1] and histograms[node, first + bins, 2] > 0
            )
            if kind:
                _order_levels(histograms, node, first, bins, rules, order, steps)
            # Of three levels, the middle one is tried alone too.
            for scan in range(4 if kind and bins == 3 else 2):
                if scan == 2:
                    order[1, 0], order[1, 1] = order[1, 1], order[1, 0]
                # A scan fills one child, and leaves the missing values to the other.
                is_down = scan % 2 == 1
                fills_right = is_down != is_factor[feature]
                if is_down and not has_missing:
                    continue
                g = h = n = taken = 0
                for at in range(bins - 1 if kind and bins > 3 else bins):
                    cell = np.uint64(first + order[kind, bins - 1 - at if is_down else at])
                    g += histograms[node, cell, 0]
                    h += histograms[node, cell, 1]
                    n += histograms[node, cell, 2]
                    if min(n, all_n - n) < rules.min_leaf:
                        continue
                    score = _score(g, h, rules) + _score(all_g - g, all_h - h, rules)
                    if score > to_beat:
                        to_beat, gains[node], taken = score * (1 + _TIE), score - whole, at + 1
                        left_sums[node, 0] = all_g - g if fills_right else g
                        left_sums[node, 1] = all_h - h if fills_right else h
                        left_sums[node, 2] = all_n - n if fills_right else n
                if taken:
                    chosen[node] = feature
                    for at in range(MAX_BINS):
                        goes_left[node, at] = fills_right
                    for at in range(taken):
                        level = order[kind, bins - 1 - at if is_down else at]
                        goes_left[node, level] = not fills_right
