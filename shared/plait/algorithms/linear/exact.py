"""Fitting to the minimum, with one pass over the rows in each step.

Rank 0 alone runs the search and tells the others where to look, so sites whose CPUs round
differently cannot part ways. The hinge has a corner, which L-BFGS cannot take. It is fitted in
stages, each with the corner rounded more tightly than the last.
"""

from functools import partial

import numpy as np

from plait.algorithms.linear.lbfgs import Search
from plait.algorithms.linear.losses import hinge
from plait.algorithms.linear.params import LinearParams
from plait.algorithms.linear.problem import Fit, Problem
from plait.task import Task

_ROUNDINGS = (1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# A stage is also over when so many passes gain next to nothing beside the rounding's own error.
_PATIENCE, _LEAST_GAIN = 40, 1e-3


def fit_by_lbfgs(task: Task, params: LinearParams, problem: Problem) -> Fit:
    roundings = _ROUNDINGS if params.loss == "hinge" else (0.0,)
    l1 = np.broadcast_to(problem.l1, problem.shape).ravel()
    search = Search(l1, params.tolerance, problem.label_unit)
    state = task.state(search=search, stage=0, recent=[])
    for _ in task.steps():
        is_over = search.outcome is not None or search.iterations >= params.most_steps
        news = search.point if is_over else search.trial, roundings[state.stage], is_over
        flat, rounding, is_over = task.data.broadcast("the next coefficients to try", news)
        point = flat.reshape(problem.shape)
        if is_over:
            break
        loss = partial(hinge, rounding=rounding) if rounding else None
        value, gradient, weight = problem.sums(point, loss)
        if task.rank != 0:
            continue
        ridge = problem.l2 * point
        smooth = value / weight + float(np.sum(ridge * point)) / 2
        search.tell(smooth, (gradient / weight + ridge).ravel())
        task.report(objective=search.value)
        if rounding:
            state.recent = [*state.recent, search.value][-_PATIENCE:]
            gain = state.recent[0] - search.value if len(state.recent) == _PATIENCE else np.inf
            if gain <= _LEAST_GAIN * rounding * search.value:
                search.outcome = "converged"
            if search.outcome and state.stage + 1 < len(roundings):
                state.stage, state.recent = state.stage + 1, []
                search.restart()

    warning = {
        "converged": None,
        "stuck": "the fit did not reach `tol`: no step, however short, improves it",
        None: f"the fit did not converge in {search.iterations} iterations; see `max_iter`",
    }[search.outcome]
    if warning is None and problem.is_nearly_collinear:
        warning = (
            "the fit may have stopped short: without an intercept, columns whose means dwarf "
            "their spread are nearly collinear; set `fit_intercept`"
        )
    return Fit(point, search.iterations, warning is None, warning)
