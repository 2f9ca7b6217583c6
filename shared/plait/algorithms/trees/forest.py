"""The trees as `model.json` holds them, and their margins for new rows.

A tree has a list entry for each node. A split's children are `left` and the node after it, and a
leaf has a `left` of -1. A number goes left if, as a float32, it is below `cut`. A factor's level
goes right if its position is among the node's `right_levels`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.algorithms.trees.binned import Scale
from plait.algorithms.trees.growing import Tree
from plait.algorithms.trees.kernels import Array
from plait.algorithms.trees.params import MAX_BINS
from plait.arrays import Block, Floats, dense, strips
from plait.compiled import compiled

_LARGEST = np.finfo(np.float32).max


def shortest(values: Any) -> list[float]:
    """As float32, each with the fewest digits that tell it from its neighbours."""
    return list(np.asarray(values, np.float32).astype(str).astype(np.float64).tolist())


def describe_tree(tree: Tree, scales: Sequence[Scale], is_sparse: bool) -> dict[str, Any]:
    count, splits = len(tree.features), np.flatnonzero(tree.features >= 0).tolist()
    columns, lefts, cuts = [0] * count, [-1] * count, [0.0] * count
    missing_left, right_levels = [0] * count, {}
    for number, node in enumerate(splits):
        scale, goes_left = scales[tree.features[node]], np.unpackbits(tree.goes_left[node])
        columns[node], lefts[node] = scale.column, 2 * number + 1
        if scale.cuts is None:
            right_levels[str(node)] = np.flatnonzero(goes_left[: scale.bins] == 0).tolist()
        else:
            cuts[node] = np.append(scale.cuts, _LARGEST)[int(goes_left[: scale.bins].sum()) - 1]
        if scale.has_missing:
            missing_left[node] = int(goes_left[scale.bins])
        elif is_sparse:  # XGBoost takes an entry that is not stored as missing, and Plait as zero.
            missing_left[node] = int(cuts[node] > 0)
    return {
        "feature": columns,
        "left": lefts,
        "cut": shortest(cuts),
        "right_levels": right_levels,
        "missing_left": missing_left,
        "value": shortest(tree.values),
        "gain": shortest(np.minimum(tree.gains, _LARGEST)),
        "hessian": shortest(np.minimum(tree.hessians, _LARGEST)),
    }


def margins_of(x: Block, base: Sequence[float], trees: Sequence[dict[str, Any]]) -> Floats:
    """A row for each of `x`, and a column for each of `base`. The trees take those in turn."""

    def joined(field: str, dtype: type[Any]) -> Array:
        return np.concatenate([np.array(tree[field], dtype) for tree in trees])

    roots = np.cumsum([0, *(len(tree["left"]) for tree in trees)])[:-1]
    used, features = np.unique(joined("feature", np.int64), return_inverse=True)
    sets = {
        root + int(node): levels
        for root, tree in zip(roots, trees, strict=True)
        for node, levels in tree["right_levels"].items()
    }
    set_of, goes_right = np.full(len(features), -1), np.zeros((len(sets), MAX_BINS), np.bool_)
    for number, (node, levels) in enumerate(sets.items()):
        set_of[node], goes_right[number, levels] = number, True
    splits = np.column_stack(
        [joined("left", np.int64), features, set_of, joined("missing_left", np.int64)]
    )
    numbers = np.column_stack([joined("cut", np.float32), joined("value", np.float32)])
    margins = np.tile(np.array(base, np.float64), (x.shape[0], 1))
    for strip in strips(x.shape[0], len(used)):
        values = np.clip(dense(x[strip][:, used]), -_LARGEST, np.nextafter(_LARGEST, 0))
        values = np.ascontiguousarray(values, np.float32)
        _walk(values, roots, splits, numbers, goes_right, margins[strip])
    return margins


@compiled
def _walk(
    x: Array, roots: Array, splits: Array, numbers: Array, goes_right: Array, margins: Array
) -> None:
    for tree in range(len(roots)):
        root, column = roots[tree], tree % margins.shape[1]
        for row in range(len(x)):
            node = root
            while splits[node, 0] >= 0:
                value = x[row, splits[node, 1]]
                if value != value:
                    is_right = splits[node, 3] == 0
                elif splits[node, 2] >= 0:
                    is_right = goes_right[splits[node, 2], np.uint8(value)]
                else:
                    is_right = value >= numbers[node, 0]
                node = root + splits[node, 0] + is_right
            margins[row, column] += numbers[node, 1]
