"""An all-reduce that is too large for the opening.

The array is cut into chunks, and rank `c mod P` owns chunk c: the others give it theirs, it reduces
them and publishes the result, and the others gather that. A round has one chunk for each owner.
"""

from collections.abc import Iterator

import numpy as np

from plait.collective.pipeline import Pipeline
from plait.collective.reduction import Array, Reduction
from plait.collective.schedule import EMPTY, Read, Stage, longest_chunk
from plait.transport.values import memory_of

_NO_ARRAY: Array = np.empty(0)


class Chunked:
    """The rounds for arrays of one type and length. It may serve one call after another."""

    def __init__(self, pipeline: Pipeline, reduction: Reduction, length: int) -> None:
        self._pipeline, self._reduction, self._end = pipeline, reduction, length
        self._me, self._size = pipeline.rank, pipeline.size
        itemsize = reduction.carrier_dtype.itemsize
        longest = longest_chunk(length * itemsize, self._size) // itemsize
        # On one machine the fewest chunks are quickest; over a network, an even share for all.
        chunks = -(-length // longest)
        self.count = -(-chunks // self._size)
        self._length = -(-length // (self.count * self._size if pipeline.lag else chunks))
        self._chunks = -(-length // self._length)
        self.first_owners = min(self._chunks, self._size)
        # Each rank starts with its neighbour, so that they do not all turn to one shard at once.
        self._ring = [(self._me + step) % self._size for step in range(1, self._size)]
        # A term lasts until the next but one.
        self._term_bytes = reduction.term_dtype.itemsize
        room = np.empty((2, self._length * self._term_bytes), np.uint8)
        slots = [(half.view(reduction.term_dtype), half.data) for half in room]
        self._landing = {rank: slots[at % 2] for at, rank in enumerate(reduction.givers)}
        self._narrow_result = slots[0]
        self.forget()

    def stages(self, x: Array, out: Array) -> list[Stage]:
        """The stages that reduce `x`, which is empty if this rank has none, into `out`."""
        self._out = out if out.ndim == 1 else out.reshape(-1)
        self._out_memory = self._out.view(np.uint8).data
        if x is out:
            self._x, self._x_memory = self._out, self._out_memory
        else:
            self._x, self._x_memory = x.reshape(-1), memory_of(x)
        reduce, gather = Stage(self._reduce, self._given), Stage(self._gather, self._published)
        return [Stage(self._give), reduce, gather]

    def forget(self) -> None:
        """Let go of the caller's arrays."""
        self._x = self._out = _NO_ARRAY
        self._x_memory = self._out_memory = EMPTY

    def _span(self, turn: int, owner: int) -> tuple[int, int]:
        start = (turn * self._size + owner) * self._length
        return start, min(start + self._length, self._end)

    def _owners(self, turn: int) -> list[int]:
        """The other ranks that own a chunk of this round. In the last, not all may."""
        left = self._chunks - turn * self._size
        return self._ring if left >= self._size else [rank for rank in self._ring if rank < left]

    def _give(self, turn: int) -> None:
        for owner in self._owners(turn):
            start, stop = self._span(turn, owner)
            if self._reduction.is_narrow:
                term = memory_of(self._x[start:stop].astype(self._reduction.term_dtype))
            else:
                term = self._x_memory[start * self._term_bytes : stop * self._term_bytes]
            self._pipeline.send(owner, turn, term)

    def _given(self, turn: int) -> list[Read]:
        start, stop = self._span(turn, self._me)
        if start >= stop:
            return []
        size, landing = (stop - start) * self._term_bytes, self._landing
        return [
            (other, self._me, landing[other][1][:size] if other in landing else EMPTY)
            for other in self._pipeline.others
        ]

    def _terms(self, own: Array, length: int) -> Iterator[Array]:
        for rank in range(self._size):
            if rank != self._me:
                self._pipeline.take()
            if rank in self._landing:
                yield own if rank == self._me else self._landing[rank][0][:length]

    def _reduce(self, turn: int) -> None:
        start, stop = self._span(turn, self._me)
        if start >= stop:
            return
        own, reduction = self._x[start:stop], self._reduction
        if reduction.is_narrow:
            own = own.astype(reduction.term_dtype)
        result = reduction.fold(self._terms(own, stop - start), self._out[start:stop])
        data = memory_of(result) if reduction.is_narrow else self._result_memory(start, stop)
        self._pipeline.send(None, turn, data)

    def _result_memory(self, start: int, stop: int) -> memoryview:
        return self._out_memory[start * self._out.itemsize : stop * self._out.itemsize]

    def _published(self, turn: int) -> Iterator[Read]:
        for owner in self._owners(turn):
            start, stop = self._span(turn, owner)
            if self._reduction.is_narrow:
                yield owner, None, self._narrow_result[1][: (stop - start) * self._term_bytes]
            else:
                yield owner, None, self._result_memory(start, stop)

    def _gather(self, turn: int) -> None:
        for owner in self._owners(turn):
            self._pipeline.take()
            if self._reduction.is_narrow:
                start, stop = self._span(turn, owner)
                self._out[start:stop] = self._narrow_result[0][: stop - start]
