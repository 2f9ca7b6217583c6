"""The route for ranks that are all on one host: they copy through a shared `Segment`.

In an all-reduce a slot is cut into one *part* for each rank. A rank puts its term of a chunk in the
part of the chunk's owner, and the result of a chunk that it owns in its own part. Between two swaps
it sends the terms of one round, reduces the round before, and gathers the one before that.
"""

import struct
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from plait.collective.channels import Channels
from plait.collective.reduction import Array, Reduction
from plait.collective.routes.route import Head
from plait.collective.routes.segment import HEAD_BYTES, Segment
from plait.transport.frames import Frame
from plait.transport.keys import Stream
from plait.transport.resp import Buffer

_LENGTHS = struct.Struct("QQ")
_CACHE_LINE_BYTES = 64


class SharedMemoryRoute:
    """A `Route`."""

    name = "shared memory"

    def __init__(self, segment: Segment, channels: Channels) -> None:
        self._segment, self._channels = segment, channels
        self._rank, self._size = channels.membership.rank, channels.membership.size
        self._others = channels.membership.others
        part = (segment.slot_bytes - HEAD_BYTES) // self._size
        self._part = part - part % _CACHE_LINE_BYTES
        self._packer = msgpack.Packer()

    def post(self, head: Head, data: Buffer) -> list[Frame]:
        segment, packed = self._segment, self._packer.pack(head)
        room = segment.slot_bytes - _LENGTHS.size
        body = memoryview(b"".join([data, packed]))
        _LENGTHS.pack_into(segment.own, 0, len(data), len(body))
        segment.own[_LENGTHS.size : _LENGTHS.size + len(body)] = body[:room]
        self._channels.bytes_shared += min(len(body), room)
        segment.swap()
        received, longest = {}, len(body)
        for other in self._others:
            data_bytes, total = _LENGTHS.unpack_from(slot := segment.slots[other])
            copy = memoryview(bytearray(total))
            copy[:room] = slot[_LENGTHS.size : _LENGTHS.size + total]
            received[other], longest = (copy, data_bytes), max(longest, total)
        if longest > room:
            rests = {Stream(other): copy[room:] for other, (copy, _) in received.items()}
            self.move(head["call"], {None: body[room:]}, rests, longest - room, self._size)
        posts = [Frame(msgpack.unpackb(copy[end:]), copy[:end]) for copy, end in received.values()]
        posts.insert(self._rank, Frame(head, memoryview(data)))
        return posts

    def move(
        self,
        call: int,
        outgoing: dict[int | None, memoryview],
        incoming: dict[Stream, memoryview],
        longest: int,
        pieces: int,
    ) -> None:
        segment, readers = self._segment, {*outgoing, *(stream.reader for stream in incoming)}
        size = segment.slot_bytes if readers == {None} else self._part
        for start in range(0, longest, size):
            for reader, data in outgoing.items():
                chunk, at = data[start : start + size], (reader or 0) * size
                segment.own[at : at + len(chunk)] = chunk
                self._channels.bytes_shared += len(chunk)
            segment.swap()
            for stream, data in incoming.items():
                chunk, at = data[start : start + size], (stream.reader or 0) * size
                chunk[:] = segment.slots[stream.writer][at : at + len(chunk)]

    def prefers_chunks(self, call: int, reduction: Reduction, length: int) -> bool:
        return False

    def post_and_reduce(
        self, head: Head, reduction: Reduction, x: Array, out: Array
    ) -> list[Frame]:
        steps = self._steps(reduction, x, out)
        next(steps)
        posts, as_read = self.post(head, b""), msgpack.unpackb(self._packer.pack(head))
        if any(posts[other].head != as_read for other in self._others):
            return posts
        for _ in steps:
            self._segment.swap()
        return []

    def reduce(self, call: int, reduction: Reduction, x: Array, out: Array) -> None:
        for _ in self._steps(reduction, x, out):
            self._segment.swap()

    def _steps(self, reduction: Reduction, x: Array, out: Array) -> Iterator[None]:
        """It yields for each swap. The first step only writes terms."""
        segment, me, size = self._segment, self._rank, self._size
        rounds = -(-len(out) // (self._part // reduction.sent_dtype.itemsize * size))
        length = -(-len(out) // (rounds * size))

        def span(round_no: int, owner: int) -> slice:
            start = (round_no * size + owner) * length
            return slice(start, start + length)

        def part(slot: memoryview, owner: int, dtype: np.dtype[Any], count: int) -> Array:
            return np.frombuffer(slot, dtype, count, HEAD_BYTES + owner * self._part)

        def write(owner: int, values: Array, dtype: np.dtype[Any]) -> None:
            part(segment.own, owner, dtype, len(values))[:] = values
            self._channels.bytes_shared += len(values) * dtype.itemsize

        def terms(chunk: slice, count: int) -> Iterator[Array]:
            for rank in reduction.contributors:
                if rank == me:
                    yield reduction.term(x[chunk])
                else:
                    yield part(segment.slots[rank], me, reduction.term_dtype, count)

        for step in range(rounds + 2):
            if step:
                yield
            if step >= 2:
                for owner in self._others:
                    into = out[span(step - 2, owner)]
                    into[:] = part(segment.slots[owner], owner, reduction.sent_dtype, len(into))
            if 1 <= step <= rounds:
                into = out[chunk := span(step - 1, me)]
                write(me, reduction.fold(terms(chunk, len(into)), into), reduction.sent_dtype)
            if step < rounds:
                for owner in self._others:
                    write(owner, x[span(step, owner)], reduction.term_dtype)
