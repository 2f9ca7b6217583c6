"""Several fits in one job, one after another, within the one loop that a task has."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from plait import Task


class Fit(Protocol):
    def advance(self) -> Any:
        """Collective. Take one step. Give None, or at the end an answer that state can hold."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


Start = Callable[[list[Any]], Fit]
"""Collective. Sets a fit up, given the answers of those before it."""


def run_fits(task: Task, starts: Sequence[Start]) -> list[Any]:
    """The answer of each fit. It calls `task.state` and `task.steps`, so nothing else may."""
    series = Series(starts)
    task.state(fit=series)
    for _ in task.steps():
        if series.advance():
            break
    return series.answers


class Series:
    """Only the current fit is set up, so only one copy of some rows is held at a time."""

    def __init__(self, starts: Sequence[Start]) -> None:
        self._starts = starts
        self._fit: Fit | None = None
        self.answers: list[Any] = []

    def advance(self) -> bool:
        """Take a step, and say whether all fits have ended."""
        if (answer := self._current().advance()) is not None:
            self.answers, self._fit = [*self.answers, answer], None
        return len(self.answers) == len(self._starts)

    def state_dict(self) -> dict[str, Any]:
        return (self._fit.state_dict() if self._fit else {}) | {"answers": self.answers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.answers, self._fit = list(state.pop("answers", [])), None
        if state:
            self._current().load_state_dict(state)

    def _current(self) -> Fit:
        if self._fit is None:
            self._fit = self._starts[len(self.answers)](self.answers)
        return self._fit
