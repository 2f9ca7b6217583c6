"""Collectives that move values unchanged: broadcast, all-gather and scatter."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.collective.communicator import Communicator
from plait.collective.routes.pipeline import EMPTY
from plait.transport import values
from plait.transport.keys import Stream

_INLINE_BYTES = 64 << 10


class Payload(NamedTuple):
    """A value as metadata and bytes. For an array, the bytes are its own memory."""

    meta: dict[str, Any]
    data: memoryview

    @classmethod
    def of(cls, value: Any) -> "Payload":
        if values.is_plain_array(value):
            data = values.memory_of(np.asarray(value, order="C"))
            return cls({"size": len(data), "dtype": value.dtype.str, "shape": value.shape}, data)
        sink = io.BytesIO()
        values.dump(value, sink)
        return cls({"size": sink.tell()}, sink.getbuffer())

    @classmethod
    def allocate(cls, meta: dict[str, Any]) -> "Payload":
        return cls(meta, np.empty(meta["size"], np.uint8).data)

    def copy(self) -> "Payload":
        return Payload(self.meta, np.array(self.data).data)

    def value(self) -> Any:
        if "dtype" in self.meta:
            return np.frombuffer(self.data, self.meta["dtype"]).reshape(self.meta["shape"])
        return values.load(io.BytesIO(self.data))


NOTHING = Payload({"size": 0}, memoryview(b""))


def gather(calls: Communicator, what: str, own: Payload) -> list[Payload]:
    """Every rank's payload. This rank's is a copy, as it is on the other ranks."""
    is_inline = len(own.data) <= _INLINE_BYTES
    posts = calls.handshake(what, {"parcel": own.meta}, own.data if is_inline else b"")
    payloads, incoming = [], {}
    for rank, (head, data) in enumerate(posts):
        meta = head["parcel"]
        if rank == calls.rank:
            payloads.append(own.copy())
        elif meta["size"] <= _INLINE_BYTES:
            payloads.append(Payload(meta, data))
            incoming[Stream(rank)] = data[:0]
        else:
            payloads.append(Payload.allocate(meta))
            incoming[Stream(rank)] = payloads[-1].data
    large = [len(payload.data) for payload in payloads if len(payload.data) > _INLINE_BYTES]
    if large and calls.others:
        outgoing = own.data[:0] if is_inline else own.data
        calls.route.move(calls.number, {None: outgoing}, incoming, max(large), len(large))
    return payloads


def scatter(calls: Communicator, what: str, root: int, pieces: Sequence[Payload]) -> Payload:
    """This rank's piece. Pieces go on per-reader streams, and never with the handshake."""
    me = calls.rank
    posts = calls.handshake(f"{what}(root={root})", {"parcels": [p.meta for p in pieces]})
    metas = posts[root].head["parcels"]
    mine = pieces[root].copy() if me == root else Payload.allocate(metas[me])
    incoming = {Stream(other): EMPTY for other in calls.others if other != root}
    outgoing: dict[int | None, memoryview] = {None: EMPTY}
    if me == root:
        outgoing = {other: pieces[other].data for other in calls.others}
    else:
        incoming[Stream(root, me)] = mine.data
    longest = max((meta["size"] for rank, meta in enumerate(metas) if rank != root), default=0)
    if longest:
        calls.route.move(calls.number, outgoing, incoming, longest, len(calls.others))
    return mine
