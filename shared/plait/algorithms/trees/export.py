"""A model in XGBoost's JSON format."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import special

from plait.federation import Coded, Encoding, level_name
from plait.predict import class_names

_NO_PARENT = 2**31 - 1
_INT64 = 15  # XGBoost's number for that type of category
_OBJECTIVES: dict[str, dict[str, Any]] = {
    "logistic": {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}},
    "squared": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
    "poisson": {"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}},
}


def to_xgboost(model: Mapping[str, Any], encoding: Encoding) -> dict[str, Any]:
    names, trees, outputs = encoding.names, model["trees"], len(model["base_margin"])
    types = ["float" if coded.levels is None else "c" for coded in encoding.variables]
    # XGBoost forbids these characters in a name, and reads sparse files without names.
    has_names = not encoding.sparse and not set("[]<") & set("".join(names))
    softmax = {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(outputs)}}
    booster = {
        "cats": _categories(encoding.variables),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
        "tree_info": [number % outputs for number in range(len(trees))],
        "trees": [_tree(number, tree, len(names)) for number, tree in enumerate(trees)],
    }
    learner = {
        "attributes": {},
        "feature_names": names if has_names else [],
        "feature_types": types,
        "gradient_booster": {"model": booster, "name": "gbtree"},
        "learner_model_param": {
            "base_score": _base_score(model["loss"], np.array(model["base_margin"])),
            "boost_from_average": "1",
            "num_class": str(outputs if model["loss"] == "softmax" else 0),
            "num_feature": str(len(names)),
            "num_target": "1",
        },
        "objective": _OBJECTIVES.get(model["loss"], softmax),
    }
    return {"learner": learner, "version": [3, 1, 0]}


def _base_score(loss: str, margins: Any) -> str:
    """XGBoost keeps the first prediction, not its margin, except under softmax."""
    scores = {"logistic": special.expit, "poisson": np.exp}.get(loss, np.asarray)(margins)
    text = ",".join(f"{score:.9E}" for score in scores)
    return f"[{text}]" if loss == "softmax" else text


def _tree(number: int, tree: Mapping[str, Any], width: int) -> dict[str, Any]:
    lefts, sets = tree["left"], tree["right_levels"]
    splits = [node for node, left in enumerate(lefts) if left >= 0]
    sizes = [len(levels) for levels in sets.values()]
    conditions = zip(lefts, tree["cut"], tree["value"], strict=True)
    return {
        "base_weights": tree["value"],
        "categories": [level for levels in sets.values() for level in levels],
        "categories_nodes": list(map(int, sets)),
        "categories_segments": [0, *accumulate(sizes)][:-1],
        "categories_sizes": sizes,
        "default_left": tree["missing_left"],
        "id": number,
        "left_children": lefts,
        "loss_changes": tree["gain"],
        "parents": [_NO_PARENT, *(node for node in splits for _ in range(2))],
        "right_children": [left + (left >= 0) for left in lefts],
        "split_conditions": [value if left < 0 else cut for left, cut, value in conditions],
        "split_indices": tree["feature"],
        "split_type": [int(str(node) in sets) for node in range(len(lefts))],
        "sum_hessian": tree["hessian"],
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(width),
            "num_nodes": str(len(lefts)),
            "size_leaf_vector": "1",
        },
    }


def _categories(variables: Sequence[Coded]) -> dict[str, Any]:
    """The levels' names, by which XGBoost matches a data frame's categories in any order.

    It can store whole numbers, and text if that is ASCII. Without names it goes by position.
    """
    columns = [class_names(coded.levels or ()) for coded in variables]
    levels = [level for column in columns for level in column]
    is_named = all(type(v) is int or (isinstance(v, str) and v.isascii()) for v in levels)
    if not (levels and is_named) or any(coded.levels == () for coded in variables):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}

    def stored(column: list[Any]) -> dict[str, Any]:
        if column and isinstance(column[0], int):
            return {"type": _INT64, "values": column}
        texts = list(map(level_name, column))
        offsets = [0, *accumulate(map(len, texts))] if texts else []
        return {"offsets": offsets, "values": list("".join(texts).encode())}

    return {
        "enc": list(map(stored, columns)),
        "feature_segments": [0, *accumulate(map(len, columns))],
        "sorted_idx": [at for column in columns for at in range(len(column))],
    }
