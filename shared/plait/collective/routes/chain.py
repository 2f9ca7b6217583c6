"""The route for several hosts that each have several ranks: a large all-reduce goes along a chain.

A *host* here is a run of consecutive ranks that can share memory, and the first is its *leader*.
For each chunk, a leader takes the running total from the leader before it, adds its host's terms
and passes it on, which is still rank order. The last leader publishes the result, and each leader
shares it with its ranks. So a host sends an array once, however many ranks it has.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from plait.collective.channels import Channels
from plait.collective.reduction import Array, Reduction
from plait.collective.routes.route import Head, Route
from plait.collective.routes.segment import Segment, slot_bytes
from plait.errors import TransportError
from plait.transport.frames import Frame, encode_preamble
from plait.transport.values import memory_of

_CHANNEL = "collective/chain"
# Each host adds a round trip, which only an array that takes longer than that makes up for.
_MIN_BYTES, _SLOW_BYTES_PER_SECOND = 1 << 20, 10e6
_CHUNKS_A_HOST, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 8, 32 << 10, (512 << 10) - 512
_FAST_BYTES_PER_SECOND, _MAX_BYTES_IN_FLIGHT = 128 << 20, 16 << 20


class ChainRoute:
    """A `Route`. All but large all-reduces take `other`, and so do those if `share` gives None."""

    def __init__(
        self,
        other: Route,
        channels: Channels,
        hosts: Sequence[range],
        share: Callable[[], Segment | None],
    ) -> None:
        self._other, self._channels, self._hosts, self._share = other, channels, hosts, share
        self.post, self.move, self.prefers_chunks = other.post, other.move, other.prefers_chunks
        delay = len(hosts) * channels.membership.longest_round_trip
        self._min_bytes = _MIN_BYTES + delay * _SLOW_BYTES_PER_SECOND
        self._link: _Link | None = None
        self._can_share = True

    @property
    def name(self) -> str:
        return "chain of hosts" if self._can_share else self._other.name

    def _serves(self, out: Array) -> bool:
        return self._can_share and out.nbytes >= self._min_bytes

    def post_and_reduce(
        self, head: Head, reduction: Reduction, x: Array, out: Array
    ) -> list[Frame]:
        if self._serves(out):
            return self.post(head, b"")
        return self._other.post_and_reduce(head, reduction, x, out)

    def reduce(self, call: int, reduction: Reduction, x: Array, out: Array) -> None:
        if self._serves(out) and self._link is None:
            if (segment := self._share()) is None:
                self._can_share = False
            else:
                self._link = _Link(segment, self._channels, self._hosts)
        route = self._link if self._link and self._serves(out) else self._other
        route.reduce(call, reduction, x, out)


class _Link:
    """One rank's part in the chain."""

    def __init__(self, segment: Segment, channels: Channels, hosts: Sequence[range]) -> None:
        self._segment, self._channels, self._hosts = segment, channels, hosts
        self._rank = channels.membership.rank
        [at] = [at for at, host in enumerate(hosts) if self._rank in host]
        self._host, self._last = hosts[at], hosts[-1].start
        self._before = hosts[at - 1].start if at else None
        self._after = None if self._host.start == self._last else self._host.stop
        self._writer = channels.writer(_CHANNEL)
        self._reader = channels.reader(_CHANNEL, self._writer)

    def reduce(self, call: int, reduction: Reduction, x: Array, out: Array) -> None:
        hosts = len(self._hosts)
        itemsize = reduction.total_dtype.itemsize
        size = max(len(out) * itemsize // (_CHUNKS_A_HOST * hosts), _MIN_CHUNK_BYTES)
        size = min(size, _MAX_CHUNK_BYTES, slot_bytes(max(map(len, self._hosts))))
        length = size // itemsize
        chunks = [slice(start, start + length) for start in range(0, len(out), length)]
        # A result is awaited this many steps after its terms, which keeps all links busy.
        on_links = hosts * self._channels.membership.longest_round_trip * _FAST_BYTES_PER_SECOND
        lag = 2 * hosts + int(min(on_links, _MAX_BYTES_IN_FLIGHT)) // size
        steps = self._lead if self._rank == self._host.start else self._follow
        for _ in steps(call, reduction, x, out, chunks, lag):
            self._segment.swap()

    def _delay(self, lag: int) -> int:
        """How many steps after its terms this host has a result."""
        return 1 if self._after is None else lag

    def _share(self, values: Array, dtype: np.dtype[Any]) -> None:
        np.frombuffer(self._segment.own, dtype, len(values))[:] = values
        self._channels.bytes_shared += len(values) * dtype.itemsize

    def _follow(
        self, call: int, reduction: Reduction, x: Array, out: Array, chunks: list[slice], lag: int
    ) -> Iterator[None]:
        """The steps of a rank that is no leader. It yields for each swap."""
        delay = self._delay(lag)
        for step in range(len(chunks) + delay):
            if step < len(chunks):
                self._share(x[chunks[step]], reduction.term_dtype)
            yield
            if step >= delay:
                into = out[chunks[step - delay]]
                into[:] = np.frombuffer(self._segment.slots[0], reduction.sent_dtype, len(into))

    def _lead(
        self, call: int, reduction: Reduction, x: Array, out: Array, chunks: list[slice], lag: int
    ) -> Iterator[None]:
        writer, reader, delay = self._writer, self._reader, self._delay(lag)
        lengths = [len(out[chunk]) for chunk in chunks]
        has_total = reduction.contributors[0] < self._host.start
        total = np.empty(lengths[0] if has_total else 0, reduction.total_dtype)
        result = np.empty(lengths[0], reduction.sent_dtype)
        own_terms = [rank for rank in reduction.contributors if rank in self._host]
        sent: deque[int] = deque()

        def request(stream: tuple[int, int | None, int], into: Array) -> None:
            data = memory_of(into)
            reader.request(stream, encode_preamble({"call": call}, len(data)), data)

        def request_step(step: int) -> None:
            if self._after is not None and 0 <= (done := step - delay) < len(chunks):
                request((self._last, None, done), result[: lengths[done]])
            if self._before is not None and step < len(chunks):
                request((self._before, self._rank, step), total[: lengths[step]])

        def take() -> None:
            if reader.take():
                raise TransportError(f"a chunk is not the one that was due in call {call}")

        def term(rank: int, step: int) -> Array:
            if rank == self._rank:
                return reduction.term(x[chunks[step]])
            slot = self._segment.slots[rank - self._rank]
            return np.frombuffer(slot, reduction.term_dtype, lengths[step])

        writer.release_to(writer.mark())  # The handshake proved that earlier calls are over.
        for step in range(lag):
            request_step(step)
        for step in range(len(chunks) + delay):
            request_step(step + lag)
            reader.flush()
            if (done := step - delay) >= 0:
                if self._after is not None:
                    take()
                    out[chunks[done]] = result[: lengths[done]]
                self._share(out[chunks[done]], reduction.sent_dtype)
            yield
            if step >= len(chunks):
                continue
            if self._before is not None:
                take()
            terms = [total[: lengths[step]]] * has_total + [term(rank, step) for rank in own_terms]
            if self._after is None:
                data = reduction.fold(terms, out[chunks[step]], len(terms))
            else:
                data = reduction.running_total(terms)
            # What was just taken proves that all leaders have had the result from `lag` steps ago.
            if step >= lag:
                writer.release(self._after, sent.popleft(), step - lag)
                writer.wait_for_acks(writer.sent - lag)
            sent.append(writer.send(self._after, {"call": call}, memory_of(data), lane=step))
        writer.wait_for_acks()
