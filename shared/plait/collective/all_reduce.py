"""Chunked all-reduce.

Every element is reduced in rank order, whichever way it travels, so all ranks get the same bits.
A small array rides in the opening and every rank reduces it. Otherwise it is cut into chunks and
rank `c mod P` owns chunk c: the others send it theirs, and it publishes the result.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.collective.rounds import Rounds, Stage, chunk_bytes, mismatch
from plait.errors import InputError
from plait.transport.keys import Stream
from plait.transport.values import is_plain_array, memory_of

Array = NDArray[Any]

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
# With the data in the opening, a rank reads at most about this much.
_ONE_HOP_BYTES = 128 << 10
# Between two ranks one hop moves no more bytes than two, so only memory limits it.
_ONE_HOP_BYTES_OF_TWO = 1 << 20


def result_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    return np.dtype(np.float64) if op == "mean" and dtype.kind != "f" else dtype


def _check_out(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (out.shape, out.dtype.newbyteorder("=")) != (shape, dtype):
        raise InputError(f"out is {out.dtype} {out.shape}, but the result is {dtype} {shape}")


def prepare(x: ArrayLike | None, op: str, out: Array | None) -> Array | None:
    """Check the arguments, and give `x` as contiguous memory in this machine's byte order."""
    if op not in _UFUNCS:
        raise InputError(f"unknown op {op!r}; use one of {', '.join(_UFUNCS)}")
    if out is not None and not (is_plain_array(out) and out.flags.writeable):
        raise InputError("out must be a writable NumPy array")
    if x is None:
        return None
    if isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise InputError("all_reduce would ignore a masked array's mask; fill it first")
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise InputError(f"all_reduce needs an array: {error}") from None
    kinds = "iuf" if op == "sum" else "iufb"
    if array.dtype.kind not in kinds or array.dtype.itemsize > 8:
        raise InputError(
            f"all_reduce cannot take the {op} of {array.dtype}; use floats or integers"
        )
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if out is not None:
        _check_out(out, array.shape, result_dtype(array.dtype, op))
        is_same = out.ctypes.data == array.ctypes.data and out.itemsize == array.itemsize
        if not is_same and np.may_share_memory(out, array):
            return array.copy()
    return array


class _Reduction:
    """One call's arithmetic, on one chunk at a time."""

    def __init__(self, op: str, dtype: np.dtype[Any], terms: int, length: int) -> None:
        self._ufunc, self._terms, self._is_mean = _UFUNCS[op], terms, op == "mean"
        # As in NumPy, a mean adds up in a type that does not overflow where the mean would not.
        wide = np.promote_types(result_dtype(dtype, op), np.float32)
        self._partial = np.empty(length, wide if self._is_mean else dtype)

    def fold(self, terms: Iterable[Array], out: Array) -> None:
        """`out` may be one of the terms, so only the last operation writes to it."""
        partial = self._partial[: len(out)]
        total: Any = None
        with np.errstate(all="ignore"):
            for count, term in enumerate(terms, 1):
                if count == 1:
                    total = term
                else:
                    target = out if count == self._terms and not self._is_mean else partial
                    total = self._ufunc(total, term, out=target, dtype=partial.dtype)
            if self._is_mean:
                np.divide(total, self._terms, out=out, dtype=partial.dtype)
            elif total is not out:
                out[:] = total


class _Chunked:
    """An all-reduce that is too large for the opening."""

    def __init__(self, rounds: Rounds, givers: list[int], op: str, x: Array, out: Array) -> None:
        self._rounds, self._givers, self._x, self._out = rounds, givers, x, out
        longest = chunk_bytes(rounds.size) // out.itemsize
        self._count = -(-len(out) // (longest * rounds.size))
        self._length = -(-len(out) // (self._count * rounds.size))
        self._reduction = _Reduction(op, x.dtype, len(givers), self._length)
        self._incoming = np.empty((2, self._length), x.dtype)

    def _chunk(self, array: Array, index: int) -> Array:
        return array[index * self._length : (index + 1) * self._length]

    def _terms(self, index: int, length: int) -> Iterator[Array]:
        """Chunk `index` of each rank that has one. A term lasts until the next but one."""
        rounds, position = self._rounds, 0
        for rank in range(rounds.size):
            if rank not in self._givers:
                if rank != rounds.rank:
                    rounds.take(index, memoryview(bytearray()))
                continue
            position += 1
            if rank == rounds.rank:
                yield self._chunk(self._x, index)
            else:
                term = self._incoming[position % 2, :length]
                rounds.take(index, memory_of(term))
                yield term

    def run(self) -> None:
        rounds = self._rounds
        me, size = rounds.rank, rounds.size
        # Each rank starts with its neighbour, so that they do not all turn to one shard at once.
        ring = [(me + step) % size for step in range(1, size)]

        def give(turn: int) -> None:
            for owner in ring:
                index = turn * size + owner
                rounds.send(owner, turn + me + owner, index, memory_of(self._chunk(self._x, index)))

        def given(turn: int) -> list[Stream]:
            return [Stream(other, me, turn + me + other) for other in rounds.others]

        def reduce(turn: int) -> None:
            index = turn * size + me
            result = self._chunk(self._out, index)
            self._reduction.fold(self._terms(index, len(result)), result)
            rounds.send(None, turn + me, index, memory_of(result))

        def published(turn: int) -> list[Stream]:
            return [Stream(owner, None, turn + owner) for owner in ring]

        def gather(turn: int) -> None:
            for owner in ring:
                index = turn * size + owner
                rounds.take(index, memory_of(self._chunk(self._out, index)))
            rounds.release_addressed()

        rounds.run(self._count, [Stage(give), Stage(reduce, given), Stage(gather, published)])


def _one_hop_limit(size: int) -> float:
    if size == 1:
        return math.inf
    return _ONE_HOP_BYTES_OF_TWO if size == 2 else _ONE_HOP_BYTES // (size - 1)


def all_reduce(rounds: Rounds, x: Array | None, op: str, out: Array | None) -> Array | None:
    """Reduce what `prepare` returned."""
    limit = _one_hop_limit(rounds.size)
    head: dict[str, Any] = {} if x is None else {"dtype": x.dtype.str, "shape": list(x.shape)}
    inline = memory_of(x) if x is not None and x.nbytes <= limit else b""
    openings = rounds.open(f"all_reduce({op})", head, inline)
    kinds = {
        rank: (np.dtype(opening.head["dtype"]), tuple(opening.head["shape"]))
        for rank, opening in enumerate(openings)
        if "dtype" in opening.head
    }
    if not kinds:
        return None
    if len(set(kinds.values())) > 1:
        raise mismatch({r: f"passed {dtype} of shape {s}" for r, (dtype, s) in kinds.items()})
    dtype, shape = next(iter(kinds.values()))
    if out is None:
        out = np.empty(shape, result_dtype(dtype, op))
    elif x is None:
        _check_out(out, shape, result_dtype(dtype, op))
    is_direct = out.flags.c_contiguous and out.dtype.isnative
    result = np.asarray(out) if is_direct else np.empty(shape, result_dtype(dtype, op))
    flat = result.reshape(-1)
    if flat.size * dtype.itemsize <= limit:
        terms = (np.frombuffer(openings[rank].data, dtype) for rank in kinds)
        _Reduction(op, dtype, len(kinds), flat.size).fold(terms, flat)
    else:
        own = np.empty(0, dtype) if x is None else x.reshape(-1)
        _Chunked(rounds, list(kinds), op, own, flat).run()
    if not is_direct:
        out[...] = result
    return out
