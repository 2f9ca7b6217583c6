"""Moves values between ranks unchanged: broadcast, all-gather and scatter.

A value becomes a parcel: a description and some bytes, which for an array are its own memory. A
rank with nothing to send still writes an empty chunk each round, which tells the senders its pace.
"""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.collective.calls import Calls
from plait.collective.schedule import EMPTY, Read, Stage, chunk_bytes
from plait.transport import values
from plait.transport.keys import Stream

_INLINE_BYTES = 64 << 10


class Parcel(NamedTuple):
    label: dict[str, Any]
    data: memoryview

    @classmethod
    def of(cls, value: Any) -> "Parcel":
        if values.is_plain_array(value):
            data = values.memory_of(np.asarray(value, order="C"))
            return cls({"size": len(data), "dtype": value.dtype.str, "shape": value.shape}, data)
        sink = io.BytesIO()
        values.dump(value, sink)
        return cls({"size": sink.tell()}, sink.getbuffer())

    @classmethod
    def blank(cls, label: dict[str, Any]) -> "Parcel":
        return cls(label, np.empty(label["size"], np.uint8).data)

    def copy(self) -> "Parcel":
        return Parcel(self.label, np.array(self.data).data)

    def value(self) -> Any:
        if "dtype" in self.label:
            return np.frombuffer(self.data, self.label["dtype"]).reshape(self.label["shape"])
        return values.load(io.BytesIO(self.data))


NOTHING = Parcel({"size": 0}, memoryview(b""))


def _move(
    calls: Calls,
    outgoing: dict[int | None, memoryview],
    incoming: dict[Stream, memoryview],
    longest: int,
    size: int,
) -> None:
    def chunk(data: memoryview, turn: int) -> memoryview:
        return data[turn * size : (turn + 1) * size]

    def give(turn: int) -> None:
        for reader, data in outgoing.items():
            calls.pipeline.send(reader, turn, chunk(data, turn))

    def given(turn: int) -> Iterator[Read]:
        for stream, data in incoming.items():
            yield stream.writer, stream.reader, chunk(data, turn)

    def take(_: int) -> None:
        for _stream in incoming:
            calls.pipeline.take()

    if longest and calls.others:
        calls.run(-(-longest // size), [Stage(give), Stage(take, given)])


def gather(calls: Calls, what: str, own: Parcel) -> list[Parcel]:
    """Every rank's parcel. This rank's is a copy, so that all ranks end up alike."""
    is_inline = len(own.data) <= _INLINE_BYTES
    openings = calls.open(what, {"parcel": own.label}, own.data if is_inline else b"")
    parcels, incoming = [], {}
    for rank, (head, data) in enumerate(openings):
        label = head["parcel"]
        if rank == calls.rank:
            parcels.append(own.copy())
        elif label["size"] <= _INLINE_BYTES:
            parcels.append(Parcel(label, data))
            incoming[Stream(rank)] = data[:0]
        else:
            parcels.append(Parcel.blank(label))
            incoming[Stream(rank)] = parcels[-1].data
    large = [len(parcel.data) for parcel in parcels if len(parcel.data) > _INLINE_BYTES]
    if large:
        outgoing = own.data[:0] if is_inline else own.data
        _move(calls, {None: outgoing}, incoming, max(large), chunk_bytes(len(large)))
    return parcels


def scatter(calls: Calls, root: int, pieces: Sequence[Parcel]) -> Parcel:
    """This rank's piece. Each goes on the stream for its reader alone, never in the opening."""
    me = calls.rank
    openings = calls.open(f"scatter(root={root})", {"parcels": [p.label for p in pieces]})
    labels = openings[root].head["parcels"]
    mine = pieces[root].copy() if me == root else Parcel.blank(labels[me])
    incoming = {Stream(other): EMPTY for other in calls.others if other != root}
    outgoing: dict[int | None, memoryview] = {None: EMPTY}
    if me == root:
        outgoing = {other: pieces[other].data for other in calls.others}
    else:
        incoming[Stream(root, me)] = mine.data
    longest = max((label["size"] for rank, label in enumerate(labels) if rank != root), default=0)
    _move(calls, outgoing, incoming, longest, chunk_bytes(max(len(calls.others), 1)))
    return mine
