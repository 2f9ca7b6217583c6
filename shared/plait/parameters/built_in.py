"""The update and get functions that every matrix has.

Each works from global indices, so its result does not depend on how the matrix is cut. Each is
first tried on a one-cell block at the caller, so it must check its arguments whatever the block.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.parameters.functions import Block, get_function, update_function
from plait.parameters.partitions import mix

_RANDOM_CELLS = 1 << 15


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
    """Runs of rows, with a number in (0, 1) for each cell that only its place and seed decide."""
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


def _map_of_one(ufunc: np.ufunc) -> Callable[[Block], None]:
    def run(block: Block) -> None:
        ufunc(block.values if block.source is None else block.source, out=block.values)

    return run


def _map_of_two(ufunc: np.ufunc) -> Callable[..., None]:
    def run(block: Block, value: float | None = None) -> None:
        if (value is None) == (block.source is None):
            raise TypeError("it takes either a number or `source`")
        ufunc(block.values, _source(block) if value is None else _number(value), out=block.values)

    return run


def _extreme(pick: Callable[..., Any], of: np.ufunc) -> Callable[[Block], float]:
    return lambda block: float(pick(of(block.values)))


def _register_families() -> None:
    for name in ("abs", "ceil", "exp", "expm1", "floor", "log", "log10", "log1p", "negative"):
        update_function(name)(_map_of_one(getattr(np, name)))
    for name in ("rint", "sign", "sqrt", "square", "tanh"):
        update_function(name)(_map_of_one(getattr(np, name)))
    for name in ("add", "subtract", "multiply", "divide", "power", "minimum", "maximum"):
        update_function(name)(_map_of_two(getattr(np, name)))
    for prefix, of in (("", np.positive), ("abs_", np.absolute)):
        get_function(f"{prefix}min", merge=lambda parts: float(np.min(parts)))(_extreme(np.min, of))
        get_function(f"{prefix}max", merge=lambda parts: float(np.max(parts)))(_extreme(np.max, of))


_register_families()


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
    """The sum of squares in units of a power of two, so that it neither overflows nor vanishes."""
    largest = max(float(np.abs(block.values).max()), 1e-300)
    unit = math.ldexp(0.5, math.frexp(largest)[1])
    return unit, float(np.square(np.divide(block.values, unit, dtype=np.float64)).sum())


@get_function("dot")
def _dot(block: Block) -> float:
    return float(np.multiply(block.values, _source(block), dtype=np.float64).sum())
