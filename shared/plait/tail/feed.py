"""What one consumer has of one producer: a cursor, and the entries that lie beyond it."""

from collections import deque
from typing import NamedTuple

import numpy as np

from plait.errors import TransportError
from plait.tail.chunks import Span, Streams
from plait.tail.notices import Notice
from plait.tail.update import Update
from plait.transport.frames import Frame


class Arrival(NamedTuple):
    """An update that brings a consumer up to a producer's put number `last_put`."""

    last_put: int
    update: Update


class Feed:
    """`applied` counts the puts that were drained, and `taken` those in `held` too.

    `cursor` is the position of the last one taken. Chunks beyond it may be planned or fetched.
    """

    def __init__(self, producer: int, streams: Streams, size: int) -> None:
        self.applied = self.taken = self.cursor = 0
        self.held: deque[Arrival] = deque()
        self._producer, self._streams, self._size = producer, streams, size
        self._planned = 0
        self._spans: deque[Span] = deque()
        self._chunks: deque[Frame] = deque()

    def skip(self, position: int, puts: int) -> None:
        """Go on from a position, as if all before it had been drained."""
        self.cursor = self._planned = position
        self.applied = self.taken = puts
        for queue in (self.held, self._spans, self._chunks):
            queue.clear()

    def can_go_on(self, notice: Notice) -> bool:
        """Whether the producer still has all that lies beyond the cursor, apart from the rest."""
        is_merged_over = any(s.start < self.cursor < s.stop for s in notice.sums)
        return notice.trimmed_puts <= self.taken and not is_merged_over

    def plan(self, notice: Notice, end: int) -> None:
        """Note which chunks hold the positions up to `end`."""
        for start, stop, first, last in notice.sums:
            if self._planned < stop <= end:
                self._plan_puts(start)
                self._spans.append(Span(self._producer, "sums", range(first, last + 1)))
                self._planned = stop
        self._plan_puts(end)

    def _plan_puts(self, end: int) -> None:
        if end > self._planned:
            self._spans.append(Span(self._producer, "puts", range(self._planned + 1, end + 1)))
            self._planned = end

    def next_page(self) -> list[Span]:
        """The spans to fetch and `receive` now, if no chunk is at hand."""
        page: list[Span] = []
        room = 0 if self._chunks else self._streams.page
        while self._spans and room:
            span = self._spans.popleft()
            page.append(span._replace(chunks=span.chunks[:room]))
            if rest := span.chunks[room:]:
                self._spans.appendleft(span._replace(chunks=rest))
            room -= len(page[-1].chunks)
        return page

    def receive(self, fetched: dict[Span, list[Frame]]) -> None:
        for span, chunks in fetched.items():
            if span.producer == self._producer:
                self._chunks += chunks

    def _chunk(self) -> Frame:
        if not self._chunks:
            self.receive(self._streams.fetch(self.next_page()))
        return self._chunks.popleft()

    def take(self) -> Arrival | None:
        """The next planned entry, which must start with the next put."""
        if not (self._chunks or self._spans):
            return None
        try:
            head, data = self._chunk()
            first_put, last_put, stop, nbytes, form = head["entry"]
            whole = bytearray(data)
            while len(whole) < nbytes:
                whole += self._chunk().data
        except (LookupError, TypeError, ValueError):
            raise TransportError(f"an update from rank {self._producer} is damaged") from None
        update = Update.from_form(form, np.frombuffer(whole, np.uint8))
        if (first_put, update.size, update.nbytes) != (self.taken + 1, self._size, nbytes):
            raise TransportError(
                f"rank {self._producer}'s put {self.taken + 1} is missing or damaged in Redis"
            )
        self.taken, self.cursor = last_put, stop
        return Arrival(last_put, update)

    def pop(self) -> Arrival | None:
        """The next update to apply."""
        return self.held.popleft() if self.held else self.take()
