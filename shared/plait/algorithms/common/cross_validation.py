"""Chooses a model's params by cross-validation, and fits the best to all rows, in one job.

Each candidate is fitted once without each fold, and scored on that fold. Those fits and the last
follow one another in the task's one loop, so a failure loses no more than it does in a single fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from plait import Task
from plait.algorithms.common.fold_scores import HeldOut, score_fold
from plait.algorithms.common.sampling import RowSampler
from plait.algorithms.common.search import SearchParams
from plait.algorithms.common.series import Fit, Series, Start, run_fits
from plait.arrays import Mask
from plait.errors import DataError, InputError
from plait.federation import DesignMatrix

P = TypeVar("P", bound=SearchParams)


@dataclass(frozen=True)
class Learner(Generic[P]):
    """What an algorithm does with a candidate.

    `design` gives its matrix. All candidates' have the same rows, label and weights.
    `parameters` gives the size of its model, for the policy to judge.
    `without` starts its fit without the given rows, and that fit's answer is a `HeldOut`.
    `whole` gives the fits of all rows that make up the result.
    """

    design: Callable[[P], DesignMatrix]
    parameters: Callable[[P], int]
    without: Callable[[P, Mask], Fit]
    whole: Callable[[P], Sequence[Start]]


def fit_best(task: Task, params: P, learner: Learner[P]) -> tuple[P, list[Any], dict[str, Any]]:
    """The best candidate, the answers of its `whole` fits, and the fields for the result.

    Without `folds` or `search` there is one candidate, and no field. It calls `task.state`.
    """
    if params.chosen_folds is None:
        return params, run_fits(task, learner.whole(params)), {}
    if task.data.axis != "rows":
        raise InputError("`folds` and `search` need a dataset that is split by rows")
    candidates = params.candidates()
    names, numbers = _folds(task, params, learner.design(candidates[0]))
    sizes = {id(learner.design(each)): each for each in candidates}
    for candidate in sizes.values():
        for number, name in enumerate(names):
            held_out, design = numbers == number, learner.design(candidate)
            what, is_site = f"fold {name!r}", params.folds == "site"
            design.check_holdout(what, ~held_out, held_out, learner.parameters(candidate), is_site)

    def scored(candidate: P, number: int, _: list[Any]) -> Fit:
        return _ScoredFit(task, learner, candidate, numbers == number)

    def table(answers: list[Any]) -> list[dict[str, Any]]:
        return [
            _summary(params, candidate, names, answers[at * len(names) :])
            for at, candidate in enumerate(candidates)
        ]

    def refit(answers: list[Any]) -> Fit:
        # Rank 0 decides, in case ranks that have resumed on unlike CPUs would not agree.
        best = task.data.broadcast("the best candidate", _best(table(answers)))
        return _Refit(best, Series(learner.whole(candidates[best])))

    starts: list[Start] = [partial(scored, c, n) for c in candidates for n in range(len(names))]
    *answers, (best, whole) = run_fits(task, [*starts, refit])
    found = table(answers)
    for warning in _warnings(answers):
        task.data.warn(warning)
    return candidates[best], whole, {"cross_validation": found, "best": found[best]["params"]}


def _folds(task: Task, params: SearchParams, design: DesignMatrix) -> tuple[list[Any], Any]:
    """The folds' names, and the position among them of each row's."""
    count = params.chosen_folds
    if isinstance(count, int):
        numbers = RowSampler(task, design).folds(count)
        if not task.data.any(np.bincount(numbers, minlength=count) > 0).all():
            raise InputError(f"one of the {count} folds has no rows; lower `folds`")
        return list(range(1, count + 1)), numbers
    sites = list(dict.fromkeys(part.site for part in design.counts if part.used))
    if len(sites) < 2:
        raise InputError("`folds: site` needs rows at two sites or more")
    own = sites.index(task.data.site) if task.data.site in sites else 0
    return sites, np.full(design.local.shape[0], own)


class _ScoredFit:
    """A fit without some rows. Its answer is its scores on them."""

    def __init__(self, task: Task, learner: Learner[P], candidate: P, held_out: Mask) -> None:
        self._score = partial(score_fold, task.data, learner.design(candidate), held_out)
        self._fit = learner.without(candidate, held_out)

    def advance(self) -> dict[str, Any] | None:
        found: HeldOut | None = self._fit.advance()
        return None if found is None else {"scores": self._score(found), "warning": found.warning}

    def state_dict(self) -> dict[str, Any]:
        return {"fold": self._fit.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fit.load_state_dict(state["fold"])


@dataclass
class _Refit:
    best: int
    series: Series

    def advance(self) -> tuple[int, list[Any]] | None:
        return (self.best, self.series.answers) if self.series.advance() else None

    def state_dict(self) -> dict[str, Any]:
        return {"refit": self.series.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.series.load_state_dict(state["refit"])


def _summary(params: P, candidate: P, names: list[Any], answers: list[Any]) -> dict[str, Any]:
    """A candidate's entry in the result, from answers that begin with its own."""
    folds = [{"fold": name, **each["scores"]} for name, each in zip(names, answers, strict=False)]
    scores = {name: [fold[name] for fold in folds] for name in list(folds[0])[2:]}
    with np.errstate(invalid="ignore"):
        return {
            "params": {name: getattr(candidate, name) for name in sorted(params.search or ())},
            "mean": {name: float(np.mean(values)) for name, values in scores.items()},
            "std": {name: float(np.std(values, ddof=1)) for name, values in scores.items()},
            "folds": folds,
        }


def _best(candidates: list[dict[str, Any]]) -> int:
    """The first with the lowest mean of the first score."""
    means = np.array([next(iter(each["mean"].values())) for each in candidates])
    if len(means) > 1 and not np.isfinite(means).any():
        raise DataError("no candidate has a finite score in every fold, so none is the best")
    return int(np.where(np.isfinite(means), means, np.inf).argmin())


def _warnings(answers: list[dict[str, Any]]) -> list[str]:
    texts = [answer["warning"] for answer in answers if answer["warning"]]
    for answer in answers:
        for name, value in answer["scores"].items():
            if not np.isfinite(value):
                why = "a class has too few rows" if name == "auc" else "a prediction is impossible"
                texts.append(f"there is no `{name}`, as {why}")
    return [
        f"in {texts.count(text)} of the {len(answers)} fits of cross-validation, {text}"
        for text in dict.fromkeys(texts)
    ]
