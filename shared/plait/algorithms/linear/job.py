"""The `linear` job: agree on the matrix, fit it with one of the solvers, and report."""

from functools import partial
from typing import Any

import numpy as np
from scipy import special

from plait import Task, algorithm
from plait.algorithms.common.cross_validation import Learner, fit_best
from plait.algorithms.common.fold_scores import HeldOut
from plait.algorithms.common.reporting import account, stored_encoding
from plait.algorithms.linear.losses import PooledLoss, hinge
from plait.algorithms.linear.params import LinearParams
from plait.algorithms.linear.solvers import (
    LbfgsSolver,
    SgdSolver,
    Solution,
    Solver,
    SolverFit,
    solve,
)
from plait.arrays import Floats, Mask
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix
from plait.predict import Model, Outputs, Rows, class_names

_MAX_CLASSES = 1_000
_MAX_COEFFICIENTS = 1 << 25


def score_rows(model: Model, rows: Rows) -> Outputs:
    """Each row's value, or its class with the probabilities or, under the hinge, the score."""
    result = model.result
    scores = rows.times(np.array(result["coefficients"]).T) + result["intercept"]
    if result["loss"] == "squared":
        return {"predictions": scores}
    outputs = model.classify(_probabilities(scores))
    if result["loss"] == "hinge":
        del outputs["probabilities"]
    return outputs if result["loss"] == "softmax" else outputs | {"scores": scores}


def _probabilities(scores: Floats) -> Floats:
    if scores.ndim == 2:
        return np.asarray(special.softmax(scores, axis=1))
    return np.asarray(special.expit(np.column_stack([-scores, scores])))


@algorithm("linear", params=LinearParams, predict=score_rows, secure=True)
def linear(task: Task, params: LinearParams) -> dict[str, Any]:
    """Fit a linear classifier or regression with L1 and L2 penalties, to dense or sparse data."""
    if task.data.axis == "columns":
        task.data.disclose("a column-split fit")
    design = _read(task, params)
    classes = _classes(params, design)
    scores = len(classes) if params.loss == "softmax" else 1
    if design.shape[1] * scores > _MAX_COEFFICIENTS:
        raise InputError(f"the model would have more than {_MAX_COEFFICIENTS:,} coefficients")
    rows, width = design.local.shape
    task.data.check_size(rows, width * scores)

    def solver_of(candidate: LinearParams, chosen: Mask | None = None) -> Solver:
        pooled = PooledLoss(task, candidate, design, scores, chosen)
        if not candidate.is_sgd:
            return LbfgsSolver(task, candidate, pooled)
        sizes = [counts.used for counts in design.counts]
        if chosen is not None:
            sizes = task.data.reveal("the number of rows outside a fold", len(pooled.labels))
        return SgdSolver(task, candidate, pooled, sizes)

    def without(candidate: LinearParams, held_out: Mask) -> SolverFit:
        solver = solver_of(candidate, ~held_out)
        return SolverFit(solver, partial(_held_out, candidate, design, held_out, solver.pooled))

    def whole(candidate: LinearParams, _: list[Any]) -> SolverFit:
        solver = solver_of(candidate)
        return SolverFit(solver, lambda solution: (solver.pooled, solution))

    # A trial step may overflow, and the solvers look for that themselves.
    with np.errstate(over="ignore", invalid="ignore"):
        chosen: dict[str, Any] = {}
        if params.chosen_folds:
            learner = Learner[LinearParams](
                lambda _: design, lambda _: width * scores, without, lambda c: [partial(whole, c)]
            )
            params, [(pooled, fit)], chosen = fit_best(task, params, learner)
        else:
            solver = solver_of(params)
            pooled, fit = solver.pooled, solve(task, solver)
        mean_loss, penalty = pooled.objective(fit.point)
    if not np.isfinite(mean_loss + penalty):
        raise InputError("the fit overflowed; set `scale`, or for sgd lower `learning_rate`")

    coefficients, intercept = pooled.model(fit.point)
    if params.loss == "softmax":
        intercept -= intercept.mean()
    warnings = [fit.warning] if fit.warning else []
    if classes and not params.penalty and mean_loss < 1e-5:
        warnings.append("the classes are separated, so without a `penalty` no one fit is the best")
    if task.data.axis == "columns" and params.key is None and task.size > 1:
        warnings.append("rows were matched by position alone; name a `key` to have that checked")
    return {
        "loss": params.loss,
        **({"classes": classes} if classes else {}),
        **({"event": classes[1]} if params.loss in ("logistic", "hinge") else {}),
        "features": design.names,
        "coefficients": (coefficients.T if scores > 1 else coefficients[:, 0]) + 0.0,
        "intercept": intercept if scores > 1 else intercept[0],
        "objective": mean_loss + penalty,
        "mean_loss": mean_loss,
        "nonzero": int(np.count_nonzero(coefficients)),
        "solver": "sgd" if params.is_sgd else "lbfgs",
        "iterations": fit.iterations,
        "converged": fit.converged,
        **chosen,
        **account(task, design, warnings),
        **stored_encoding(design),
    }


def _held_out(
    params: LinearParams, design: DesignMatrix, rows: Mask, pooled: PooledLoss, fit: Solution
) -> HeldOut:
    assert design.label is not None
    coefficients, intercept = pooled.model(fit.point)
    scores = design.local[rows] @ coefficients + intercept
    if params.loss == "squared":
        return HeldOut({"predictions": scores[:, 0]}, warning=fit.warning)
    if params.loss == "hinge":
        losses = {"hinge_loss": hinge(scores, design.label[rows])[0]}
        return HeldOut({"scores": scores[:, 0]}, losses, fit.warning)
    scores = scores if params.loss == "softmax" else scores[:, 0]
    return HeldOut({"probabilities": _probabilities(scores), "scores": scores}, warning=fit.warning)


def _read(task: Task, params: LinearParams) -> DesignMatrix:
    if params.folds == "site":
        task.data.judge_per_site()
    table = task.data.where(params.where)
    columns, has_levels = table.columns, bool(params.categorical)
    if not (columns.is_sparse or has_levels):
        roles = (params.label, params.weights, params.key)
        taken = {columns.resolve(name) for name in roles if name and name in columns}
        names = params.features or [name for name in table.names if name not in taken]
        types = columns.types([name for name in names if name in columns]).values()
        has_levels = "text" in types or "date" in types
    return table.matrix(
        params.features,
        label=params.label,
        classes=params.loss != "squared",
        weights=params.weights,
        key=params.key,
        categorical=params.categorical,
        missing=params.missing,
        sparse=columns.is_sparse or has_levels,
    )


def _classes(params: LinearParams, design: DesignMatrix) -> list[Any]:
    label = design.encoding.label
    assert label is not None
    if params.loss == "squared":
        if label.levels is not None:
            raise InputError(f"the squared loss needs a number, and {label.name!r} is text")
        return []
    classes = class_names(label.levels or ())
    if len(classes) < 2:
        raise DataError(f"the label {label.name!r} has only one class in the rows used")
    if len(classes) > (most := _MAX_CLASSES if params.loss == "softmax" else 2):
        raise InputError(
            f"the label {label.name!r} has {len(classes):,} classes, and the {params.loss} loss "
            f"takes {most:,}; softmax is for several classes, and squared for a quantity"
        )
    return classes
