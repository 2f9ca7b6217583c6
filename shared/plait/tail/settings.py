"""What the ranks of a tail must agree on."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from plait.collective import Group
from plait.collective.communicator import mismatch
from plait.errors import InputError


class Settings(NamedTuple):
    name: str
    shape: tuple[int, ...]
    staleness: int | None
    collapses: bool
    producers: tuple[int, ...]
    consumers: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def agree(self, group: Group) -> None:
        """Meet the other ranks, and raise on all of them if any has other settings."""
        everyone = group.meet(f"Tail({self.name!r})", tuple(self))
        for field, given in zip(self._fields, zip(*everyone, strict=True), strict=True):
            if len(set(given)) > 1:
                raise mismatch({r: f"made a tail with {field} {v}" for r, v in enumerate(given)})


def whole_numbers(name: str, given: Any, below: float = math.inf) -> tuple[int, ...]:
    """One whole number or several, each from 0 up to `below`."""
    try:
        numbers = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise InputError(f"{name} takes whole numbers, not {given!r}") from None
    if not all(0 <= number < below for number in numbers):
        bounds = "of at least 0" if below == math.inf else f"from 0 to {below - 1}"
        raise InputError(f"{name} takes numbers {bounds}, not {given!r}")
    return numbers


def ranks_of(group: Group, name: str, given: Iterable[int] | None) -> tuple[int, ...]:
    ranks = range(group.size) if given is None else whole_numbers(name, given, group.size)
    return tuple(sorted(set(ranks)))
