"""The two solvers of `linear`: L-BFGS on all rows, and mini-batch gradient descent."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait import Task
from plait.algorithms.linear.lbfgs import Lbfgs
from plait.algorithms.linear.losses import PooledLoss, hinge
from plait.algorithms.linear.params import LinearParams
from plait.arrays import Floats
from plait.errors import InputError, PolicyError

_SMOOTHINGS = (1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# A stage also ends when so many passes gain far less than the error that smoothing causes.
_STALL_PASSES, _MIN_GAIN = 40, 1e-3


class Solution(NamedTuple):
    """The point at which a solver ended."""

    point: Floats
    iterations: int
    converged: bool
    warning: str | None


class LbfgsSolver:
    """Rank 0 searches and broadcasts each point, since different CPUs could round differently.

    L-BFGS needs a smooth loss, so the hinge is fitted in stages, each smoothed less than the last.
    """

    def __init__(self, task: Task, params: LinearParams, pooled: PooledLoss) -> None:
        self._task, self._params, self.pooled = task, params, pooled

    def first_state(self) -> dict[str, Any]:
        l1 = np.broadcast_to(self.pooled.l1, self.pooled.shape).ravel()
        search = Lbfgs(l1, self._params.tolerance, self.pooled.label_unit)
        return {"search": search, "stage": 0, "recent": []}

    def step(self, state: Any, number: int) -> Solution | None:
        task, params, pooled, search = self._task, self._params, self.pooled, state.search
        smoothings = _SMOOTHINGS if params.loss == "hinge" else (0.0,)
        is_done = search.outcome is not None or search.iterations >= params.iteration_limit
        decision = search.point if is_done else search.trial, smoothings[state.stage], is_done
        flat, smoothing, is_done = task.data.broadcast("the next coefficients to try", decision)
        point = flat.reshape(pooled.shape)
        if is_done:
            return self._solution(point, search)
        loss = partial(hinge, smoothing=smoothing) if smoothing else None
        value, gradient, weight = pooled.sums(point, loss)
        if task.rank != 0:
            return None
        ridge = pooled.l2 * point
        smooth = value / weight + float(np.sum(ridge * point)) / 2
        search.tell(smooth, (gradient / weight + ridge).ravel())
        task.report(objective=search.value)
        if smoothing:
            state.recent = [*state.recent, search.value][-_STALL_PASSES:]
            gain = state.recent[0] - search.value if len(state.recent) == _STALL_PASSES else np.inf
            if gain <= _MIN_GAIN * smoothing * search.value:
                search.outcome = "converged"
            if search.outcome and state.stage + 1 < len(smoothings):
                state.stage, state.recent = state.stage + 1, []
                search.restart()
        return None

    def _solution(self, point: Floats, search: Lbfgs) -> Solution:
        warning = {
            "converged": None,
            "stuck": "the fit did not reach `tol`: no step, however short, improves it",
            None: f"the fit did not converge in {search.iterations} iterations; see `max_iter`",
        }[search.outcome]
        if warning is None and self.pooled.is_nearly_collinear:
            warning = (
                "the fit may have stopped short: without an intercept, columns whose means dwarf "
                "their spread are nearly collinear; set `fit_intercept`"
            )
        return Solution(point, search.iterations, warning is None, warning)


def batch_sizes(batch: int, rows: Sequence[int]) -> list[int]:
    """How many rows each rank takes: at least one if it has any, and all if the batch has room."""
    if batch >= sum(rows):
        return list(rows)
    share, extra = divmod(batch, len(rows))
    return [min(max(share + (rank < extra), 1), held) for rank, held in enumerate(rows)]


class _SgdBatches:
    """A part's batches, shuffled anew in each epoch. The rows depend only on seed and step."""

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


class SgdSolver:
    """`rows` has each part's number of rows.

    The ranks take equal shares of a batch. Their rows are weighted by the size of their part.
    """

    def __init__(
        self, task: Task, params: LinearParams, pooled: PooledLoss, rows: list[int]
    ) -> None:
        self._task, self._params, self.pooled = task, params, pooled
        rank, rows = (0, rows[:1]) if pooled.by_columns else (task.rank, rows)
        sizes = batch_sizes(params.batch_size, rows)
        _check_batch(task, sizes[rank], (pooled.shape[0] - 1) * pooled.shape[1])
        row_weights = [held / max(size, 1) for held, size in zip(rows, sizes, strict=True)]
        self._factor = row_weights[rank] / max(row_weights)
        self._batches = _SgdBatches(rows[rank], sizes[rank], [task.seed, rank])

    def first_state(self) -> dict[str, Any]:
        return {"point": np.zeros(self.pooled.shape)}

    def step(self, state: Any, number: int) -> Solution | None:
        params, pooled, rows = self._params, self.pooled, self._batches.at(number)
        value, gradient, weight = pooled.sums(state.point, rows=rows, factor=self._factor)
        # Scaled only after the sum: a gradient that cancels must give a sign of exactly 0.
        rate = params.learning_rate
        state.point -= rate * gradient / weight
        state.point -= rate * (pooled.l1 * np.sign(state.point) + pooled.l2 * state.point)
        if not np.isfinite(value):
            raise InputError(
                f"sgd diverged by step {number + 1}; lower `learning_rate`, or set `scale`"
            )
        self._task.report(loss=value / weight)
        converged = value / weight <= params.tolerance
        if not converged and number + 1 < params.iteration_limit:
            return None
        start, end = (sum(pooled.objective(p)) for p in (np.zeros(pooled.shape), state.point))
        warning = "sgd ended worse than it began; lower `learning_rate`, or set `scale`"
        return Solution(state.point, number + 1, converged, None if end <= start else warning)


Solver = LbfgsSolver | SgdSolver


def solve(task: Task, solver: Solver) -> Solution:
    """Run a job's only fit, with the solver's state as the task's."""
    state = task.state(**solver.first_state())
    for number in task.steps():
        if solution := solver.step(state, number):
            break
    assert solution is not None
    return solution


class SolverFit:
    """One fit of a series. Its answer is what `conclude` makes of the solution."""

    def __init__(self, solver: Solver, conclude: Callable[[Solution], Any]) -> None:
        self._solver, self._conclude = solver, conclude
        self._state = SimpleNamespace(**solver.first_state(), steps=0)

    def advance(self) -> Any:
        solution = self._solver.step(self._state, self._state.steps)
        self._state.steps += 1
        return solution and self._conclude(solution)

    def state_dict(self) -> dict[str, Any]:
        fields = vars(self._state).items()
        return {name: v.state_dict() if isinstance(v, Lbfgs) else v for name, v in fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "search" in state:
            self._state.search.load_state_dict(state.pop("search"))
        vars(self._state).update(state)


def _check_batch(task: Task, rows: int, parameters: int) -> None:
    """A step's gradient sums over the batch alone, so the policy must allow a sum that small."""
    try:
        task.data.check_size(rows, parameters)
    except PolicyError as error:
        raise PolicyError(f"{error}, in a step of sgd; raise `batch_size`, or use lbfgs") from None
