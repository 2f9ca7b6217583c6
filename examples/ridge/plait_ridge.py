"""Ridge regression by gradient descent. Each site works on its own rows, and only sums travel."""

from typing import Any

import numpy as np
from pydantic import BaseModel, Field

import plait


class RidgeParams(BaseModel):
    label: str
    features: list[str] = Field(min_length=1)
    penalty: float = Field(default=1.0, ge=0)
    max_iter: int = Field(default=1000, ge=1)
    tol: float = Field(default=1e-10, ge=0)


@plait.algorithm("ridge", params=RidgeParams, version="1", secure=True)
def ridge(task: plait.Task, params: RidgeParams) -> dict[str, Any]:
    """Least squares with an L2 penalty and no intercept."""
    # Set-up runs again on each attempt. One matrix keeps the features and the label row by row.
    rows = task.data.matrix([*params.features, params.label]).local
    x, y = rows[:, :-1], rows[:, -1]
    # No curvature of the loss exceeds this sum, so a step of its inverse cannot overshoot.
    rate = 1 / (task.data.sum(np.sum(x * x)) + params.penalty)

    # Only the state outlives a failure.
    state = task.state(w=np.zeros(x.shape[1]), converged=False)
    for _ in task.steps(params.max_iter):
        gradient = task.data.sum(x.T @ (x @ state.w - y)) + params.penalty * state.w
        state.w -= rate * gradient
        norm = float(np.linalg.norm(gradient))
        task.report(norm=norm)
        # Every rank holds the same sum, so all leave the loop together.
        if norm < params.tol:
            state.converged = True
            break
    return {"w": state.w, "converged": state.converged}
