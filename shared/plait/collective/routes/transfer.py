"""Sends the chunks of all-reduces over a group's strands, in turn, and takes their results.

A rank sends only a *window* of chunks ahead of the results: what its link holds in a round trip,
and a few more. Filling the link's queue would hold up the acks for what the rank is receiving.

Masks cancel in the sum, so a reducer would learn the total of a masked sum. Rank 0 therefore adds a
*pad* to each chunk, from a key that only the ranks have, and every rank subtracts it again.
"""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from plait.collective.channels import Channels
from plait.collective.reduction import Array, Reduction
from plait.collective.routes.strand import Strand
from plait.transport.keys import REDUCER_CHANNEL
from plait.transport.values import memory_of

# Little else happens while the first chunk goes up and the last comes down, so there are many.
_CHUNKS, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES, _HEAD_ROOM_BYTES = 128, 32 << 10, 256 << 10, 512
_SPARE_CHUNKS, _MAX_WINDOW_BYTES = 4, 16 << 20
_FIRST_BYTES_PER_SECOND = 8e6
# Above 1, so that a window which is what limits the rate grows.
_WINDOW_GAIN = 2


def _chunks(length: int, itemsize: int) -> deque[slice]:
    size = 1 << (length * itemsize // _CHUNKS).bit_length() >> 1
    longest = (min(max(size, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES) - _HEAD_ROOM_BYTES) // itemsize
    return deque(slice(start, min(start + longest, length)) for start in range(0, length, longest))


class Transfers:
    """One rank's calls through the reducers in `seats`: for each, `start` and then `finish`.

    It is of no more use after a call that is not finished, or not wholly. No `name` is used twice.
    """

    def __init__(self, channels: Channels, name: str, seats: Sequence[int]) -> None:
        self.name, self._member = name, channels.membership
        lanes = len(self._member.shards)
        self._strands = [
            Strand(channels, f"{REDUCER_CHANNEL}{name}.{at}", at % lanes, seats[at % len(seats)])
            for at in range(max(lanes, len(seats)))
        ]
        self._sent = self._taken = 0
        self._rate = _FIRST_BYTES_PER_SECOND
        # A result never goes straight to `out`, where a failed read would spoil a term.
        self._result = np.empty(_MAX_CHUNK_BYTES, np.uint8)
        self._unsent: deque[slice] = deque()
        self._awaited: deque[slice] = deque()

    def start(self, call: int, reduction: Reduction, x: Array, length: int) -> None:
        """Send the first window."""
        self._unsent = _chunks(length, reduction.sent_dtype.itemsize)
        self._chunk_bytes = self._unsent[0].stop * reduction.sent_dtype.itemsize
        self._fill_window(call, reduction, x)

    def finish(self, call: int, reduction: Reduction, x: Array, out: Array) -> int:
        """How many of `out`'s entries are done: all, unless a strand was closed."""
        began, first = 0.0, self._taken
        while self._awaited:
            chunk = self._awaited.popleft()
            if not self._strands[self._taken % len(self._strands)].take():
                return int(chunk.start)
            if self._taken == first:
                began = time.perf_counter()
            elif self._taken - first >= _SPARE_CHUNKS:
                taken_bytes = (self._taken - first) * self._chunk_bytes
                self._rate = taken_bytes / (time.perf_counter() - began)
            out[chunk] = self._result.view(reduction.sent_dtype)[: chunk.stop - chunk.start]
            if reduction.is_masked:
                self._pad(out[chunk], np.subtract, self._taken)
            self._taken += 1
            self._fill_window(call, reduction, x)
        for strand in self._strands:
            strand.wait_for_acks()
        return len(out)

    def _fill_window(self, call: int, reduction: Reduction, x: Array) -> None:
        on_the_link = _WINDOW_GAIN * self._rate * self._member.shards[0].round_trip
        window = _SPARE_CHUNKS + min(on_the_link, _MAX_WINDOW_BYTES) // self._chunk_bytes
        head = {"call": call, "op": reduction.op, "dtype": reduction.dtype.str}
        while self._unsent and len(self._awaited) < max(window, len(self._strands)):
            self._awaited.append(chunk := self._unsent.popleft())
            term, length = reduction.term(x[chunk]), chunk.stop - chunk.start
            if reduction.is_masked and self._member.rank == 0:
                self._pad(term := term.copy(), np.add, self._sent)
            self._strands[self._sent % len(self._strands)].send(
                head | {"wire": reduction.wire, "length": length},
                memory_of(term),
                self._result.data[: length * reduction.sent_dtype.itemsize],
            )
            self._sent += 1

    def _pad(self, words: Array, operation: np.ufunc, number: int) -> None:
        assert self._member.session is not None
        self._member.session.pad(words, operation, self.name, number)

    def close(self) -> None:
        for strand in self._strands:
            strand.close()
