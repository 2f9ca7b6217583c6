"""A fitted `glm`, applied to new rows."""

import numpy as np

from plait.algorithms.common.fitted import Model, Outputs, Rows
from plait.algorithms.glm.families import LINKS


def predict_means(model: Model, rows: Rows) -> Outputs:
    """Each row's expected response. An aliased term counts as zero."""
    result = model.brief_result
    scores = rows.times(np.array([term["estimate"] or 0.0 for term in result["terms"]]))
    scores = scores + rows.offset
    with np.errstate(all="ignore"):
        means = LINKS[result["link"]].mean(scores)
    if result["family"] != "binomial":
        return {"predictions": means}
    return {"predictions": means, "probabilities": np.column_stack([1 - means, means])}
