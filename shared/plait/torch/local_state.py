"""What a site's training keeps from round to round: optimisers, schedulers and random state."""

import gc
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plait.errors import InputError, UsageError
from plait.task.state import Stateful

# In a unit test the ranks are threads, which share the global generators.
_GENERATORS = threading.RLock()


@contextmanager
def seeded(*seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for a block that makes no sum.

    with plait.torch.seeded(task.seed):  # the same weights at every site
        model = torch.nn.Linear(3, 1)
    """
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    with _GENERATORS:
        torch.manual_seed(number)
        np.random.seed(number)
        random.seed(number)
        yield


class LocalState:
    """The objects in `keep`, and the model's optimisers and their schedulers, which it finds."""

    def __init__(self, model: torch.nn.Module, keep: Sequence[Stateful]) -> None:
        if not all(isinstance(each, Stateful) for each in keep):
            raise UsageError("`keep` takes objects with state_dict and load_state_dict")
        self._positions = {id(p): at for at, p in enumerate(model.parameters())}
        # Objects are listed in no fixed order, so they are sorted by what they train.
        found = _instances(Optimizer, LRScheduler)
        found = [each for each in found if self._trains(each) and each not in keep]
        found.sort(key=self._description)
        if len(set(map(self._description, found))) < len(found):
            raise UsageError("two optimisers or schedulers are alike; list them in `keep`")
        self._objects: list[Stateful] = [*keep, *found]
        self._initial = [_settings(each.state_dict()) for each in self._objects]
        self._first_rounds = weakref.WeakKeyDictionary[Optimizer, int]()

    def _trains(self, each: Any) -> tuple[int, ...]:
        """The positions of the model's parameters that an optimiser or a scheduler works on."""
        groups = getattr(getattr(each, "optimizer", each), "param_groups", ())
        ids = (id(parameter) for group in groups for parameter in group["params"])
        return tuple(self._positions[at] for at in ids if at in self._positions)

    def _description(self, each: Any) -> tuple[Any, ...]:
        settings = repr(_settings(each.state_dict()))
        return isinstance(each, LRScheduler), self._trains(each), type(each).__name__, settings

    @contextmanager
    def watching(self, round: int, on_step: Callable[[], None]) -> Iterator[None]:
        """Refuse an optimiser that outlives a round but is not kept: a failure would lose it."""

        def hook(optimizer: Optimizer, *_: Any) -> None:
            on_step()
            if optimizer in self._objects or not self._trains(optimizer):
                return
            if self._first_rounds.setdefault(optimizer, round) != round:
                raise UsageError(
                    "an optimiser that train() made is used in a later round; "
                    "make it before federate(), or anew in each round"
                )

        with register_optimizer_step_pre_hook(hook):
            yield

    def state(self) -> list[Any] | None:
        pairs = zip(self._objects, self._initial, strict=True)
        return [[type(o).__name__, initial, o.state_dict()] for o, initial in pairs] or None

    def restore(self, state: list[Any]) -> None:
        """A setting that a resume has changed, such as the learning rate, takes its new value."""
        if not self._objects:  # A resume has chosen training that keeps nothing.
            return
        if [kind for kind, _, _ in state] != [type(each).__name__ for each in self._objects]:
            raise InputError("the checkpoint is of other optimisers or schedulers than the job has")
        for each, now, (_, then, saved) in zip(self._objects, self._initial, state, strict=True):
            for target, old, new in zip(_holders(saved), then, now, strict=False):
                target.update(
                    {name: value for name, value in new.items() if old.get(name) != value}
                )
            each.load_state_dict(saved)


def _instances(*bases: type) -> list[Any]:
    """`gc.get_objects` would also hold other threads' unfinished tuples, which breaks them."""
    kinds = list(bases)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), bases)]


def _holders(state: Any) -> list[dict[str, Any]]:
    return [state, *state.get("param_groups", ())] if isinstance(state, dict) else []


def _settings(state: Any) -> list[dict[str, Any]]:
    """The numbers in a state, and in each of its groups of parameters."""

    def is_numbers(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(item, int | float) for item in items)

    return [
        {name: copy(value) for name, value in holder.items() if is_numbers(value)}
        for holder in _holders(state)
    ]
