"""Functions that run on the ranks that host the data: their registry, and the built-in ones.

An update function changes a block in place. A get function returns a partial result for each block,
and the caller merges those in partition order. Only a function's name and arguments are sent.
"""

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.errors import InputError, UsageError
from plait.parameters.partitions import mix
from plait.spec.strict import suggest

Kind = Literal["update", "get"]
F = TypeVar("F", bound=Callable[..., Any])

_RANDOM_CELLS = 1 << 15


@dataclass(frozen=True)
class Block:
    """The rows of one partition that a call selected.

    `values[i, j]` is the cell (`rows[i]`, `columns[j]`) of a matrix of this `shape`. `source` holds
    the matching cells of the call's source row or matrix, if it names one.
    """

    values: NDArray[Any]
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    shape: tuple[int, int]
    source: NDArray[Any] | None = None


@dataclass(frozen=True)
class NamedFunction:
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


_FUNCTIONS: dict[Kind, dict[str, NamedFunction]] = {"update": {}, "get": {}}


def _is_built_in(run: Callable[..., Any]) -> bool:
    return getattr(run, "__module__", "") == __name__


def _register(kind: Kind, name: str, merge: Callable[[list[Any]], Any]) -> Callable[[F], F]:
    def register(run: F) -> F:
        if (known := _FUNCTIONS[kind].get(name)) and _is_built_in(known.run):
            raise UsageError(f"{name!r} is a built-in {kind} function; choose another name")
        _FUNCTIONS[kind][name] = NamedFunction(name, run, merge)
        return run

    return register


def update_function(name: str) -> Callable[[F], F]:
    """Register `function(block, ...)` for `update`. Every rank does so before it makes a matrix.

    Example:
        @update_function("clip")
        def clip(block, limit):
            np.clip(block.values, -limit, limit, out=block.values)
    """
    return _register("update", name, list)


def get_function(name: str, *, merge: Callable[[list[Any]], Any] = sum) -> Callable[[F], F]:
    """Register `function(block, ...)` for `get`. `merge` combines the list of its results.

    Example:
        @get_function("above", merge=sum)
        def above(block, limit):
            return int((block.values > limit).sum())
    """
    return _register("get", name, merge)


def find(kind: Kind, name: str) -> NamedFunction:
    known = _FUNCTIONS[kind]
    if not isinstance(name, str) or name not in known:
        raise InputError(f"there is no {kind} function {name!r}; {suggest(str(name), known)}")
    return known[name]


# The built-in functions use global indices, so their results do not depend on the partitioning. The
# caller first tries each on a one-cell block, so each must check its arguments on any block.


def _number(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"it takes a number, not {type(value).__name__}")
    return float(value)


def _source(block: Block) -> NDArray[Any]:
    if block.source is None:
        raise TypeError("it needs `source`, a row or another matrix")
    return block.source


@update_function("fill")
def _fill(block: Block, value: float) -> None:
    block.values[...] = _number(value)


@update_function("diag")
def _diag(block: Block, values: ArrayLike) -> None:
    diagonal, length = np.asarray(values, np.float64), min(block.shape)
    if diagonal.shape not in ((), (length,)):
        raise ValueError(f"the diagonal has {length} cells, not the shape {diagonal.shape}")
    cells, down, across = np.intersect1d(block.rows, block.columns, True, return_indices=True)
    block.values[...] = 0
    block.values[down, across] = diagonal[cells] if diagonal.ndim else diagonal


@update_function("eye")
def _eye(block: Block) -> None:
    _diag(block, 1.0)


def _draws(block: Block, seed: int) -> Iterator[tuple[NDArray[Any], NDArray[np.float64]]]:
    """Batches of rows, with a number in (0, 1) per cell that depends only on position and seed."""
    start = np.random.SeedSequence(operator.index(seed) % 2**128).generate_state(1, np.uint64)
    columns = block.columns.astype(np.uint64) + start
    step = max(_RANDOM_CELLS // len(columns), 1)
    for at in range(0, len(block.rows), step):
        firsts = block.rows[at : at + step, None].astype(np.uint64) * np.uint64(block.shape[1])
        bits = (mix(firsts + columns) >> np.uint64(12)).view(np.int64)
        yield block.values[at : at + step], (bits + 0.5) * 2.0**-52


@update_function("random_uniform")
def _random_uniform(block: Block, low: float = 0.0, high: float = 1.0, seed: int = 0) -> None:
    low, high, kind = _number(low), _number(high), block.values.dtype.type
    # Rounding to float32 could otherwise leave [low, high).
    least, most = kind(low), kind(high)
    least = least if float(least) >= low else np.nextafter(least, kind(np.inf))
    most = most if float(most) < high else np.nextafter(most, kind(-np.inf))
    if not (least <= most and math.isfinite(high - low)):
        raise ValueError(f"it needs finite bounds with low < high, not {low} and {high}")
    for target, draws in _draws(block, seed):
        np.clip((low + (high - low) * draws).astype(kind), least, most, out=target)


@update_function("random_normal")
def _random_normal(block: Block, mean: float = 0.0, std: float = 1.0, seed: int = 0) -> None:
    from scipy.special import ndtri

    if not (math.isfinite(_number(mean)) and 0 <= _number(std) < math.inf):
        raise ValueError(f"it needs a finite mean and std >= 0, not {mean} and {std}")
    for target, draws in _draws(block, seed):
        target[...] = mean + std * ndtri(draws)


@update_function("scale")
def _scale(block: Block, factor: float) -> None:
    np.multiply(block.values, _number(factor), out=block.values)


@update_function("axpy")
def _axpy(block: Block, alpha: float) -> None:
    np.add(block.values, _number(alpha) * _source(block), out=block.values)


@update_function("copy")
def _copy(block: Block) -> None:
    block.values[...] = _source(block)


def _unary(ufunc: np.ufunc) -> Callable[[Block], None]:
    def run(block: Block) -> None:
        ufunc(block.values if block.source is None else block.source, out=block.values)

    return run


def _binary(ufunc: np.ufunc) -> Callable[..., None]:
    def run(block: Block, value: float | None = None) -> None:
        if (value is None) == (block.source is None):
            raise TypeError("it takes either a number or `source`")
        ufunc(block.values, _source(block) if value is None else _number(value), out=block.values)

    return run


def _extreme(pick: Callable[..., Any], of: np.ufunc) -> Callable[[Block], float]:
    return lambda block: float(pick(of(block.values)))


_UNARY = "abs ceil exp expm1 floor log log10 log1p negative rint sign sqrt square tanh"
for _name in _UNARY.split():
    update_function(_name)(_unary(getattr(np, _name)))
for _name in ("add", "subtract", "multiply", "divide", "power", "minimum", "maximum"):
    update_function(_name)(_binary(getattr(np, _name)))
for _prefix, _of in (("", np.positive), ("abs_", np.absolute)):
    get_function(f"{_prefix}min", merge=lambda parts: float(np.min(parts)))(_extreme(np.min, _of))
    get_function(f"{_prefix}max", merge=lambda parts: float(np.max(parts)))(_extreme(np.max, _of))


@get_function("sum")
def _sum(block: Block) -> float:
    return float(block.values.sum(dtype=np.float64))


@get_function("abs_sum")
def _abs_sum(block: Block) -> float:
    return float(np.abs(block.values).sum(dtype=np.float64))


@get_function("nnz")
def _nnz(block: Block) -> int:
    return int(np.count_nonzero(block.values))


def _merge_norms(parts: list[tuple[float, float]]) -> float:
    unit = max(unit for unit, _ in parts)
    return unit * math.sqrt(sum(squares * (own / unit) ** 2 for own, squares in parts))


@get_function("norm", merge=_merge_norms)
def _norm(block: Block) -> tuple[float, float]:
    """The sum of squares in units of a power of two, to avoid overflow and underflow."""
    largest = max(float(np.abs(block.values).max()), 1e-300)
    unit = math.ldexp(0.5, math.frexp(largest)[1])
    return unit, float(np.square(np.divide(block.values, unit, dtype=np.float64)).sum())


@get_function("dot")
def _dot(block: Block) -> float:
    return float(np.multiply(block.values, _source(block), dtype=np.float64).sum())
