"""Mini-batch gradient descent, with one all-reduce in each step.

The ranks take equal shares of a batch. A row then stands for as many rows as its part has for each
one taken, so that a small part does not count as much as a large one.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.algorithms.linear.params import LinearParams
from plait.algorithms.linear.problem import Fit, Problem
from plait.errors import InputError, PolicyError
from plait.task import Task


def batch_sizes(batch: int, rows: Sequence[int]) -> list[int]:
    """How many rows each rank takes: at least one if it has any, and all if the batch has room."""
    if batch >= sum(rows):
        return list(rows)
    share, extra = divmod(batch, len(rows))
    return [min(max(share + (rank < extra), 1), held) for rank, held in enumerate(rows)]


class _Batches:
    """A part's batches, from a new order in each epoch. The step alone decides which rows."""

    def __init__(self, rows: int, size: int, seed: list[int]) -> None:
        self._rows, self._size, self._seed = rows, size, seed
        self._epoch, self._order = -1, np.arange(0)

    def at(self, step: int) -> NDArray[np.intp]:
        if self._size == self._rows:
            return np.arange(self._rows)
        epoch, number = divmod(step, self._rows // self._size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([*self._seed, epoch]).permutation(self._rows)
        return np.sort(self._order[number * self._size : (number + 1) * self._size])


def fit_by_sgd(task: Task, params: LinearParams, problem: Problem, rows: list[int]) -> Fit:
    """`rows` has each part's number of rows."""
    rank, rows = (0, rows[:1]) if problem.by_columns else (task.rank, rows)
    sizes = batch_sizes(params.batch_size, rows)
    _check_batch(task, sizes[rank], (problem.shape[0] - 1) * problem.shape[1])
    stands_for = [held / max(size, 1) for held, size in zip(rows, sizes, strict=True)]
    factor = stands_for[rank] / max(stands_for)
    batches = _Batches(rows[rank], sizes[rank], [task.seed, rank])

    state, rate = task.state(point=np.zeros(problem.shape)), params.learning_rate
    for step in task.steps(params.most_steps):
        value, gradient, weight = problem.sums(state.point, rows=batches.at(step), factor=factor)
        # Scaled only after the sum: a gradient that cancels must give a sign of exactly 0.
        state.point -= rate * gradient / weight
        state.point -= rate * (problem.l1 * np.sign(state.point) + problem.l2 * state.point)
        if not np.isfinite(value):
            raise InputError(
                f"sgd diverged by step {step + 1}; lower `learning_rate`, or set `scale`"
            )
        task.report(loss=value / weight)
        if converged := value / weight <= params.tolerance:
            break

    start, end = (sum(problem.objective(p)) for p in (np.zeros(problem.shape), state.point))
    warning = "sgd ended worse than it began; lower `learning_rate`, or set `scale`"
    return Fit(state.point, step + 1, converged, None if end <= start else warning)


def _check_batch(task: Task, rows: int, parameters: int) -> None:
    """A step's gradient sums over the batch alone, so the batch must pass as a part would."""
    try:
        task.data.check_size(rows, parameters)
    except PolicyError as error:
        raise PolicyError(f"{error}, in a step of sgd; raise `batch_size`, or use lbfgs") from None
