"""The arithmetic of an all-reduce, and how a large array is reduced in chunks.

Every element is reduced in rank order, so all ranks get the same bits. Of P ranks, rank `c mod P`
owns chunk c: the others send it their terms, it reduces them and publishes the result, and the
others gather that. A round has one chunk for each owner.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.collective.pipeline import EMPTY, Pipeline, Read, Stage, longest_chunk
from plait.transport.values import memory_of

Array = NDArray[Any]

_NO_ARRAY: Array = np.empty(0)
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


def result_dtype(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    return np.dtype(np.float64) if op == "mean" and dtype.kind != "f" else dtype


def wire_dtype(dtype: np.dtype[Any], wire: str | None) -> np.dtype[Any]:
    """The type in which values of `dtype` are sent."""
    if wire is None:
        return dtype
    from ml_dtypes import bfloat16

    narrow: np.dtype[Any] = np.dtype(bfloat16)
    return narrow


class Reduction:
    """One call's arithmetic. `contributors` are the ranks that passed an array."""

    def __init__(
        self, op: str, dtype: np.dtype[Any], wire: str | None, contributors: list[int]
    ) -> None:
        self.contributors, self.is_bfloat16 = contributors, wire is not None
        self.term_dtype = wire_dtype(dtype, wire)
        self.sent_dtype = wire_dtype(result_dtype(dtype, op), wire)
        self._ufunc, self._is_mean = UFUNCS[op], op == "mean"
        # As in NumPy, a mean is summed in a wider type, so that the sum does not overflow.
        self._wide = np.promote_types(result_dtype(dtype, op), "f4") if self._is_mean else dtype
        self._partial = np.empty(0, self._wide)

    def fold(self, terms: Iterable[Array], out: Array) -> Array:
        """Reduce `terms` into `out`, which may be one of them. Returns it in the type to send."""
        result = np.empty(len(out), self.sent_dtype) if self.is_bfloat16 else out
        count = len(self.contributors)
        total: Any = None
        for position, term in enumerate(terms, 1):
            if position == 1:
                total = term
            else:
                is_last = position == count and not self._is_mean
                target = result if is_last else self._scratch(len(out))
                total = self._ufunc(total, term, out=target, dtype=self._wide, casting="unsafe")
        if self._is_mean:
            np.divide(total, count, out=result, dtype=self._wide, casting="unsafe")
        elif total is not result:
            result[:] = total
        if result is not out:
            out[:] = result
        return result

    def _scratch(self, length: int) -> Array:
        if len(self._partial) < length:
            self._partial = np.empty(length, self._wide)
        return self._partial[:length]


class ChunkPlan:
    """The stages of an all-reduce of arrays of one type and length. Later calls may reuse it."""

    def __init__(self, pipeline: Pipeline, reduction: Reduction, length: int) -> None:
        self._pipeline, self._reduction, self._end = pipeline, reduction, length
        self._me, self._size = pipeline.rank, pipeline.size
        itemsize = reduction.sent_dtype.itemsize
        longest = longest_chunk(length * itemsize, self._size) // itemsize
        # On one machine few chunks are quickest. Over a network, equal shares for all ranks are.
        chunks = -(-length // longest)
        self.rounds = -(-chunks // self._size)
        self._length = -(-length // (self.rounds * self._size if pipeline.lag else chunks))
        self._chunks = -(-length // self._length)
        self.first_owners = min(self._chunks, self._size)
        # Each rank starts with its neighbour, so that they do not all use one shard at once.
        self._ring = [(self._me + step) % self._size for step in range(1, self._size)]
        self._term_bytes = reduction.term_dtype.itemsize
        # Terms alternate between two buffers, since only the last two are needed at a time.
        scratch = np.empty((2, self._length * self._term_bytes), np.uint8)
        slots = [(half.view(reduction.term_dtype), half.data) for half in scratch]
        self._buffers = {rank: slots[at % 2] for at, rank in enumerate(reduction.contributors)}
        self._result_buffer = slots[0]
        self.release_arrays()

    def stages(self, x: Array, out: Array) -> list[Stage]:
        """The stages that reduce `x`, which is empty if this rank has none, into `out`."""
        self._out = out if out.ndim == 1 else out.reshape(-1)
        self._out_memory = self._out.view(np.uint8).data
        if x is out:
            self._x, self._x_memory = self._out, self._out_memory
        else:
            self._x, self._x_memory = x.reshape(-1), memory_of(x)
        reduce = Stage(self._reduce, self._term_reads)
        return [Stage(self._send_terms), reduce, Stage(self._gather, self._result_reads)]

    def release_arrays(self) -> None:
        """Drop the references to the caller's arrays."""
        self._x = self._out = _NO_ARRAY
        self._x_memory = self._out_memory = EMPTY

    def _span(self, round_no: int, owner: int) -> tuple[int, int]:
        start = (round_no * self._size + owner) * self._length
        return start, min(start + self._length, self._end)

    def _owners(self, round_no: int) -> list[int]:
        """The other ranks that own a chunk of this round. The last round may have fewer."""
        left = self._chunks - round_no * self._size
        return self._ring if left >= self._size else [rank for rank in self._ring if rank < left]

    def _send_terms(self, round_no: int) -> None:
        for owner in self._owners(round_no):
            start, stop = self._span(round_no, owner)
            if self._reduction.is_bfloat16:
                term = memory_of(self._x[start:stop].astype(self._reduction.term_dtype))
            else:
                term = self._x_memory[start * self._term_bytes : stop * self._term_bytes]
            self._pipeline.send(owner, round_no, term)

    def _term_reads(self, round_no: int) -> list[Read]:
        start, stop = self._span(round_no, self._me)
        if start >= stop:
            return []
        size, buffers = (stop - start) * self._term_bytes, self._buffers
        return [
            (other, self._me, buffers[other][1][:size] if other in buffers else EMPTY)
            for other in self._pipeline.others
        ]

    def _terms(self, own: Array, length: int) -> Iterator[Array]:
        for rank in range(self._size):
            if rank != self._me:
                self._pipeline.take()
            if rank in self._buffers:
                yield own if rank == self._me else self._buffers[rank][0][:length]

    def _reduce(self, round_no: int) -> None:
        start, stop = self._span(round_no, self._me)
        if start >= stop:
            return
        own, reduction = self._x[start:stop], self._reduction
        if reduction.is_bfloat16:
            own = own.astype(reduction.term_dtype)
        result = reduction.fold(self._terms(own, stop - start), self._out[start:stop])
        data = memory_of(result) if reduction.is_bfloat16 else self._result_memory(start, stop)
        self._pipeline.send(None, round_no, data)

    def _result_memory(self, start: int, stop: int) -> memoryview:
        return self._out_memory[start * self._out.itemsize : stop * self._out.itemsize]

    def _result_reads(self, round_no: int) -> Iterator[Read]:
        for owner in self._owners(round_no):
            start, stop = self._span(round_no, owner)
            if self._reduction.is_bfloat16:
                yield owner, None, self._result_buffer[1][: (stop - start) * self._term_bytes]
            else:
                yield owner, None, self._result_memory(start, stop)

    def _gather(self, round_no: int) -> None:
        for owner in self._owners(round_no):
            self._pipeline.take()
            if self._reduction.is_bfloat16:
                start, stop = self._span(round_no, owner)
                self._out[start:stop] = self._result_buffer[0][: stop - start]
