"""Functions that run where the data is, found by name.

An update function changes a block in place. A get function gives a partial answer for each block,
and the caller merges those in the order of the partitions. Only the name and the arguments travel.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from plait.errors import InputError, UsageError
from plait.spec.strict import suggest

Kind = Literal["update", "get"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Block:
    """The chosen rows of one partition.

    `values[i, j]` is the cell (`rows[i]`, `columns[j]`) of a matrix of this `shape`. `source` holds
    the matching cells of the call's source row or matrix, if it names one.
    """

    values: NDArray[Any]
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    shape: tuple[int, int]
    source: NDArray[Any] | None = None


@dataclass(frozen=True)
class Function:
    name: str
    run: Callable[..., Any]
    merge: Callable[[list[Any]], Any]

    def check(self, sample: Block, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Refuse bad arguments at the caller, before any partition has changed."""
        try:
            inspect.signature(self.run).bind(sample, *arguments, **options)
            if _is_built_in(self.run):
                with np.errstate(all="ignore"):
                    self.run(sample, *arguments, **options)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{self.name}: {error}") from None


_FUNCTIONS: dict[Kind, dict[str, Function]] = {"update": {}, "get": {}}


def _is_built_in(run: Callable[..., Any]) -> bool:
    return getattr(run, "__module__", "").startswith("plait.parameters.")


def _register(kind: Kind, name: str, merge: Callable[[list[Any]], Any]) -> Callable[[F], F]:
    def register(run: F) -> F:
        if (known := _FUNCTIONS[kind].get(name)) and _is_built_in(known.run):
            raise UsageError(f"{name!r} is a built-in {kind} function; choose another name")
        _FUNCTIONS[kind][name] = Function(name, run, merge)
        return run

    return register


def update_function(name: str) -> Callable[[F], F]:
    """Register `function(block, ...)` for `update`. Every rank does so before it makes a matrix."""
    return _register("update", name, list)


def get_function(name: str, *, merge: Callable[[list[Any]], Any] = sum) -> Callable[[F], F]:
    """Register `function(block, ...)` for `get`. `merge` takes the list of its answers."""
    return _register("get", name, merge)


def find(kind: Kind, name: str) -> Function:
    known = _FUNCTIONS[kind]
    if not isinstance(name, str) or name not in known:
        raise InputError(f"there is no {kind} function {name!r}; {suggest(str(name), known)}")
    return known[name]
