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
from plait.transport.wire import Buffer

Array = NDArray[Any]

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
# With the data in the opening, a rank reads at most about this much.
_ONE_HOP_BYTES = 128 << 10


def result_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    return np.dtype(np.float64) if op == "mean" and dtype.kind != "f" else dtype


def _wire_dtype(dtype: np.dtype[Any], wire: str | None) -> np.dtype[Any]:
    """The type in which values of `dtype` travel."""
    if wire is None:
        return dtype
    from ml_dtypes import bfloat16

    narrow: np.dtype[Any] = np.dtype(bfloat16)
    return narrow


def _check_out(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (out.shape, out.dtype.newbyteorder("=")) != (shape, dtype):
        raise InputError(f"out is {out.dtype} {out.shape}, but the result is {dtype} {shape}")


def prepare(x: ArrayLike | None, op: str, out: Array | None, wire: str | None) -> Array | None:
    """Check the arguments, and give `x` as contiguous memory in this machine's byte order."""
    if op not in _UFUNCS:
        raise InputError(f"unknown op {op!r}; use one of {', '.join(_UFUNCS)}")
    if wire not in (None, "bfloat16"):
        raise InputError(f"unknown wire {wire!r}; use 'bfloat16', or None for the array's own type")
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
    if wire is not None and array.dtype != np.float32:
        raise InputError(f"wire={wire!r} is for float32 arrays, not {array.dtype}")
    if out is not None:
        _check_out(out, array.shape, result_dtype(array.dtype, op))
        is_same = out.ctypes.data == array.ctypes.data and out.itemsize == array.itemsize
        if not is_same and np.may_share_memory(out, array):
            return array.copy()
    return array


class _Reduction:
    """One call's arithmetic, on one chunk at a time. Terms and results are of the wire's types."""

    def __init__(self, op: str, dtype: np.dtype[Any], wire: str | None, givers: list[int]) -> None:
        self.givers = givers
        self.term_dtype = _wire_dtype(dtype, wire)
        self._result_dtype = _wire_dtype(result_dtype(dtype, op), wire)
        self._ufunc, self._is_mean = _UFUNCS[op], op == "mean"
        # As in NumPy, a mean adds up in a type that does not overflow where the mean would not.
        wide = np.promote_types(result_dtype(dtype, op), np.float32)
        self._partial = np.empty(0, wide if self._is_mean else dtype)

    def term(self, values: Array) -> Array:
        return values.astype(self.term_dtype, copy=False)

    def carrier(self, out: Array) -> Array:
        """Where the result for `out` travels: in `out` itself, unless the wire is narrower."""
        return out if out.dtype == self._result_dtype else np.empty(len(out), self._result_dtype)

    def fold(self, terms: Iterable[Array], out: Array) -> Array:
        """Fill `out`, and return its carrier. `out` may be a term, so it is written last."""
        if len(self._partial) < len(out):
            self._partial = np.empty(len(out), self._partial.dtype)
        partial, result, count = self._partial[: len(out)], self.carrier(out), len(self.givers)
        total: Any = None
        for position, term in enumerate(terms, 1):
            if position == 1:
                total = term
            else:
                target = result if position == count and not self._is_mean else partial
                total = self._ufunc(total, term, out=target, dtype=partial.dtype, casting="unsafe")
        if self._is_mean:
            np.divide(total, count, out=result, dtype=partial.dtype, casting="unsafe")
        elif total is not result:
            result[:] = total
        if result is not out:
            out[:] = result
        return result


class _Chunked:
    """An all-reduce that is too large for the opening."""

    def __init__(self, rounds: Rounds, reduction: _Reduction, x: Array, out: Array) -> None:
        self._rounds, self._reduction, self._x, self._out = rounds, reduction, x, out
        longest = chunk_bytes(rounds.size) // reduction.carrier(out[:0]).itemsize
        self._count = -(-len(out) // (longest * rounds.size))
        self._length = -(-len(out) // (self._count * rounds.size))
        self._incoming = np.empty((2, self._length), reduction.term_dtype)

    def _own_term(self, index: int) -> Array:
        return self._reduction.term(self._chunk(self._x, index))

    def _chunk(self, array: Array, index: int) -> Array:
        return array[index * self._length : (index + 1) * self._length]

    def _terms(self, index: int, length: int) -> Iterator[Array]:
        """Chunk `index` of each rank that has one. A term lasts until the next but one."""
        rounds, position = self._rounds, 0
        for rank in range(rounds.size):
            if rank not in self._reduction.givers:
                if rank != rounds.rank:
                    rounds.take(index, memoryview(bytearray()))
                continue
            position += 1
            if rank == rounds.rank:
                yield self._own_term(index)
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
                rounds.send(owner, turn + me + owner, index, memory_of(self._own_term(index)))

        def given(turn: int) -> list[Stream]:
            return [Stream(other, me, turn + me + other) for other in rounds.others]

        def reduce(turn: int) -> None:
            index = turn * size + me
            chunk = self._chunk(self._out, index)
            result = self._reduction.fold(self._terms(index, len(chunk)), chunk)
            rounds.send(None, turn + me, index, memory_of(result))

        def published(turn: int) -> list[Stream]:
            return [Stream(owner, None, turn + owner) for owner in ring]

        def gather(turn: int) -> None:
            for owner in ring:
                index = turn * size + owner
                chunk = self._chunk(self._out, index)
                rounds.take(index, memory_of(result := self._reduction.carrier(chunk)))
                if result is not chunk:
                    chunk[:] = result
            rounds.release_addressed()

        rounds.run(self._count, [Stage(give), Stage(reduce, given), Stage(gather, published)])


@np.errstate(all="ignore")
def all_reduce(
    rounds: Rounds, x: Array | None, op: str, out: Array | None, wire: str | None
) -> Array | None:
    """Reduce what `prepare` returned."""
    limit = _ONE_HOP_BYTES // (rounds.size - 1) if rounds.others else math.inf
    head: dict[str, Any] = {} if x is None else {"dtype": x.dtype.str, "shape": list(x.shape)}
    inline: Buffer = b""
    if x is not None and x.nbytes <= limit:
        inline = memory_of(x.astype(_wire_dtype(x.dtype, wire), copy=False))
    what = f"all_reduce({op})" if wire is None else f"all_reduce({op}, wire={wire})"
    openings = rounds.open(what, head, inline)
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
    flat, reduction = result.reshape(-1), _Reduction(op, dtype, wire, list(kinds))
    if flat.size * dtype.itemsize <= limit:
        reduction.fold((np.frombuffer(openings[r].data, reduction.term_dtype) for r in kinds), flat)
    else:
        _Chunked(rounds, reduction, np.empty(0, dtype) if x is None else x.reshape(-1), flat).run()
    if not is_direct:
        out[...] = result
    return out
