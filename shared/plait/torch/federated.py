"""`federate`: rounds of local training, after each of which the sites average their weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import numpy as np
import torch

from plait.arrays import Mask
from plait.errors import DataError, InputError, UsageError
from plait.task import Task
from plait.task.rounds import Rounds, digest_of
from plait.task.state import Stateful
from plait.torch.averaging import Averager, Strategy, StrategyName, runs
from plait.torch.local_state import LocalState, seeded
from plait.torch.shared_model import SharedModel

Figures = Mapping[str, Any]
Train = Callable[[Any, int], Any]
Evaluate = Callable[[Any], tuple[int | Mask, Figures] | tuple[int | Mask, Figures, float]]


@dataclass(frozen=True)
class ModelFile:
    """The safetensors file of the trained weights, in checkpoints and among the artifacts.

    `names` renames tensors. `about` holds plain values that `saved_about` gives a resumed job.
    """

    name: str = "model.safetensors"
    names: Mapping[str, str] = field(default_factory=dict)
    about: Any = None


def saved_about(task: Task) -> Any:
    """The `about` of the checkpoint that the task goes on from, or None. It sends nothing."""
    shared = Rounds(task).saved("shared")
    return shared and shared["state"]["about"]


def federate(
    task: Task,
    model: torch.nn.Module,
    train: Train,
    rounds: int = 10,
    weight: float | None = None,
    strategy: StrategyName | Strategy = "fedavg",
    *,
    evaluate: Evaluate | None = None,
    keep: Sequence[Stateful] = (),
    file: ModelFile | None = None,
) -> dict[str, Any]:
    """Train `model` over all sites, save it as an artifact, and return the rounds' history.

    `train(model, round)` does the site's local steps. It may return its loss, or a dict of figures.
    `weight` is the site's weight in the mean: by default its rows in use, or 1 without a dataset.
    `evaluate(model)` follows each round, and returns a number of rows and their mean scores.
    In place of the number, a mask of the rows in use lets a policy's `unit` count their people.
    The model's optimisers and schedulers survive a failure, and so do the objects in `keep`.

        return federate(task, model, train, rounds=20, weight=len(y))
    """
    if not isinstance(rounds, int | np.integer) or rounds < 1:
        raise InputError(f"`rounds` must be a whole number of at least 1, not {rounds!r}")
    chosen = strategy if isinstance(strategy, Strategy) else Strategy(strategy)
    training = _Training(task, model, chosen, LocalState(model, keep), file or ModelFile())
    training.start(weight)
    for round in training.rounds.run(int(rounds), training, training.file.name):
        figures = training.train(train, round)
        if evaluate is not None:
            figures |= training.evaluate(evaluate, round)
        training.history.append({"round": round + 1, **figures})
        task.report(**figures)
    if task.rank == 0:
        with task.artifact(training.file.name) as sink:
            training.shared.write(sink, all_buffers=not training.file.names)
    warnings = [*training.rounds.gate.warnings, *training.warnings]
    return {"rounds": int(rounds), "history": training.history, "warnings": warnings}


class _Training:
    """One rank's side. It is the `Training` of its `rounds`."""

    def __init__(
        self,
        task: Task,
        model: torch.nn.Module,
        strategy: Strategy,
        local: LocalState,
        file: ModelFile,
    ) -> None:
        self._task, self._model, self._strategy, self._local = task, model, strategy, local
        self.file, self.rounds = file, Rounds(task)
        self._gate = self.rounds.gate
        self.shared = SharedModel(model, file.names)
        self._averager = Averager(self.shared, strategy, self._gate, task.rng)
        self._modes = {module: module.training for module in model.modules()}
        self._share = 0.0
        self.history: list[dict[str, float]] = []
        self.warnings: list[str] = []

    def start(self, weight: float | None) -> None:
        """Check the policy, and bring all sites to the same model."""
        gate, shared = self._gate, self.shared
        if self.rounds.has_data:
            self._task.data.sum(0)  # This puts the rows to use, unless the algorithm has.
        if weight is None:
            weight = gate.rows_in_use if self.rounds.has_data else 1
        if not 0 <= (weight := float(weight)) < math.inf:
            raise InputError(f"`weight` must be finite and not negative, at {self.rounds.who}")
        if not (total := float(gate.sum(weight))):
            raise DataError("no site has anything to train on: every `weight` is 0")
        self._share = weight / total
        own = [self.rounds.who, shared.base, digest_of(shared.weights)]
        first, *others = gate.reveal("a digest of the model before training", own)
        if unlike := [who for who, base, _ in others if base != first[1]]:
            raise InputError(
                f"the model at {unlike[0]} has other layers, frozen weights or buffers than at "
                f"{first[0]}; load the same weights, or build it under seeded(task.seed)"
            )
        if (lost := self.rounds.restore(self)) is not None:
            self.warnings += [
                f"{who} could not open its optimiser's state after round {self.rounds.done} and "
                "began it anew; give all of a site's workers the same --key, or the same --state"
                for who in lost
            ]
        elif any(weights != first[2] for _, _, weights in others):
            for run in runs(len(shared.weights)):
                shared.weights[run] = gate.broadcast("the initial weights", shared.weights[run])
            shared.apply()

    def train(self, train: Train, round: int) -> dict[str, float]:
        """One round. Nothing is sent before the site's own result is known to be finite."""
        returned = None
        if self._share:
            self._model.zero_grad()
            with self._local_work(round, 0), self._proximal_term():
                returned = train(self._model, round)
            self._model.zero_grad()
        self.shared.check_layout()
        named = {"loss": returned} if not isinstance(returned, Mapping | None) else returned
        figures = _numbers("train", named or {})
        faults = [name for name, value in figures.items() if not math.isfinite(value)]
        if faults or not self._averager.is_finite():
            what = f"the {faults[0]} is" if faults else "the weights are"
            raise DataError(
                f"{what} not finite at {self.rounds.who} in round {round + 1}, so the shared model "
                "stays as it was; check the site's data, or lower the learning rate"
            )
        pooled = self._mean(figures, self._share)
        self._averager.average(self._share)
        return pooled

    def evaluate(self, evaluate: Evaluate, round: int) -> dict[str, float]:
        with self._local_work(round, 1), torch.no_grad():
            returned = evaluate(self._model.eval())
        if not (isinstance(returned, tuple) and len(returned) in (2, 3)):
            raise UsageError("evaluate() must return a number of rows and a dict of mean scores")
        rows, scores, *weight = returned
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            self._gate.check_chosen(rows)
        else:
            self._gate.check_size(int(rows))
        count = int(np.sum(rows))
        means = self._mean(_numbers("evaluate", scores) if count else {}, [*weight, count][0])
        return {f"validation_{name}": mean for name, mean in means.items()}

    def _mean(self, figures: Mapping[str, float], weight: float) -> dict[str, float]:
        """The weighted mean of each figure, over the sites that have it."""
        told = self._gate.reveal("the names of the figures", list(figures))
        if not (names := list(dict.fromkeys(name for names in told for name in names))):
            return {}
        own = [[figures[n] * weight, weight] if n in figures else [0, 0] for n in names]
        totals = zip(names, self._gate.sum(np.array(own, float)).tolist(), strict=True)
        return {name: total / count for name, (total, count) in totals if count}

    @contextmanager
    def _local_work(self, round: int, phase: int) -> Iterator[None]:
        """The user's code starts from the same random state and modes, whatever came before."""
        task = self._task
        with seeded(task.seed, task.rank, round, phase), self._local.watching(round, task.report):
            yield
        for module, is_training in self._modes.items():
            module.training = is_training

    @contextmanager
    def _proximal_term(self) -> Iterator[None]:
        def pull(own: torch.Tensor, start: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
            return self._strategy.mu * (own - start) + gradient

        with ExitStack() as hooks:
            for name, own in self.shared.parameters.items():
                if self._strategy.name == "fedprox":
                    hook = partial(pull, own.detach(), self.shared.view(name).to(own))
                    hooks.enter_context(own.register_hook(hook))  # type: ignore[no-untyped-call]
            yield

    def write_model(self, sink: IO[bytes]) -> None:
        self.shared.write(sink)

    def model_state(self) -> Any:
        return self.shared.tensors()

    def shared_state(self) -> Any:
        return {
            "base": self.shared.base,
            "buffers": self.shared.changed,
            "momentum": self._averager.momentum,
            "history": self.history,
            "warnings": self.warnings,
            "about": self.file.about,
        }

    def own_state(self) -> Any:
        return self._local.state()

    def restore(self, model: IO[bytes], shared: Any, own: Any) -> None:
        if shared["base"] != self.shared.base:
            raise InputError(
                "the checkpoint is of a model with other layers, frozen weights or buffers; "
                "a resume cannot change those"
            )
        self.shared.read(model, shared["buffers"])
        if self._averager.momentum is not None and shared["momentum"] is not None:
            self._averager.momentum = shared["momentum"]
        self.history, self.warnings = list(shared["history"]), list(shared["warnings"])
        if own is not None:
            self._local.restore(own)


def _numbers(function: str, figures: Figures) -> dict[str, float]:
    try:
        return {
            str(name): float(value.detach() if isinstance(value, torch.Tensor) else value)
            for name, value in figures.items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UsageError(f"{function}() returned something other than single numbers") from None
