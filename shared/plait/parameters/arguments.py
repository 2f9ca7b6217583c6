"""Checks a caller's arguments before anything is sent, so a refused call has no effect."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.errors import InputError
from plait.parameters.partitions import Ids, PartitionMap, by_hash, by_range

Rows = ArrayLike | slice | None


def whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def _pair(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError(f"{name} must be (rows, columns), not {value!r}")
    return whole(f"the rows of {name}", value[0], 1), whole(f"the columns of {name}", value[1], 1)


def float_type(dtype: Any) -> np.dtype[Any]:
    for known in (np.dtype(np.float32), np.dtype(np.float64)):
        try:
            if known == np.dtype(dtype):
                return known
        except TypeError:
            break
    raise InputError(f"dtype must be float32 or float64, not {dtype!r}")


def partition_map(
    name: str, shape: Any, size: int, partitioning: str, block: Any, buckets: Any
) -> PartitionMap:
    shape = _pair("shape", shape)
    if partitioning == "range" and buckets is None:
        return by_range(name, shape, size, None if block is None else _pair("block", block))
    if partitioning == "hash" and block is None:
        return by_hash(name, shape, size, None if buckets is None else whole("buckets", buckets, 1))
    raise InputError("partitioning is 'range', which may take `block`, or 'hash', with `buckets`")


def row_ids(name: str, rows: Rows, count: int) -> Ids:
    """A new array of the ids. None is all of them."""
    if rows is None or isinstance(rows, slice):
        return np.arange(*(rows or slice(None)).indices(count))
    ids = np.asarray(rows)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"matrix {name!r}: ids must be whole numbers, not {ids.dtype}")
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        stray = ids[(ids < 0) | (ids >= count)].flat[0]
        raise InputError(
            f"matrix {name!r} has rows 0 to {count - 1}, so id {stray} is out of range"
        )
    return ids.astype(np.int64)


def is_increasing(ids: Ids) -> bool:
    return bool((ids[1:] > ids[:-1]).all())


def cells(name: str, given: ArrayLike, ids: Ids, width: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """One row of `given` for each of the ids, broadcast as NumPy would. It may be a view."""
    array, shape = np.asarray(given), (*ids.shape, width)
    if array.dtype.kind not in "biuf":
        raise InputError(f"matrix {name!r} holds real numbers, not {array.dtype}")
    try:
        return np.broadcast_to(array.astype(dtype, copy=False), shape).reshape(-1, width)
    except ValueError:
        raise InputError(
            f"matrix {name!r}: these ids need values of shape {shape}, not {array.shape}"
        ) from None


def summed(ids: Ids, deltas: NDArray[Any]) -> tuple[Ids, NDArray[Any]]:
    """The distinct ids in order, each with the sum of its deltas."""
    if is_increasing(ids):
        return ids, deltas
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    firsts = np.flatnonzero(np.diff(ids, prepend=-1))
    sums = deltas[order[firsts]]
    repeats = np.delete(np.arange(len(ids)), firsts)
    np.add.at(sums, np.searchsorted(firsts, repeats) - 1, deltas[order[repeats]])
    return ids[firsts], sums
