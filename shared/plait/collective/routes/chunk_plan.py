"""How the ranks reduce a large array among themselves, over Redis streams.

Of P ranks, rank `c mod P` owns chunk c: the others send it their terms, it reduces them and
publishes the result, and the others gather that. A round has one chunk for each owner.
"""

from collections.abc import Iterator

import numpy as np

from plait.collective.reduction import Array, Reduction
from plait.collective.routes.pipeline import EMPTY, Pipeline, Read, Stage, longest_chunk
from plait.transport.values import memory_of

_NO_ARRAY: Array = np.empty(0)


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
        self._x, self._x_memory = x, x.view(np.uint8).data
        self._out, self._out_memory = out, out.view(np.uint8).data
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
                term = memory_of(self._reduction.term(self._x[start:stop]))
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
        reduction = self._reduction
        own = reduction.term(self._x[start:stop])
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
