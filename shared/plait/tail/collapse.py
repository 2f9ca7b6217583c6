"""Chooses which of a producer's entries to merge into their sum. There is no I/O here.

A *segment* is the entries between two neighbouring cursors, so each consumer has read all of it or
none of it. Only entries of one segment are merged, and never one that a consumer has claimed.

A sum must be sent to Redis in full. So a large sum is left out of later merges until as many bytes
have gathered behind it. Otherwise a stalled consumer would cost a dense copy every few puts.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.tail.update import Update

MAX_WAITING = 32


@dataclass(frozen=True, eq=False)
class Entry:
    """Puts `first_put` to `last_put`, which occupy the positions after `start` up to `stop`.

    A sum is stored in `sum_chunks` of the stream of sums. `update` is kept only for merging.
    """

    first_put: int
    last_put: int
    start: int
    stop: int
    nbytes: int
    dense_bytes: int
    update: Update | None = None
    sum_chunks: range | None = None


class Claim(NamedTuple):
    """A consumer may be reading any entry after its `cursor` up to `end`."""

    cursor: int
    end: int

    def covers(self, entry: Entry) -> bool:
        return self.cursor < entry.stop and entry.start < self.end


def _segments(
    entries: Sequence[Entry], cursors: Collection[int], claims: Collection[Claim]
) -> Iterator[list[Entry]]:
    slowest = min(cursors)
    segment: list[Entry] = []
    for entry in entries:
        is_free = entry.stop > slowest and not any(claim.covers(entry) for claim in claims)
        if segment and (entry.start in cursors or not is_free):
            yield segment
            segment = []
        if is_free:
            segment.append(entry)
    yield segment


def _run_to_merge(segment: list[Entry]) -> list[Entry]:
    sizes = [entry.nbytes for entry in segment]
    rest = sum(sizes)
    if rest - max(sizes) >= max(min(entry.dense_bytes for entry in segment), 1):
        return segment
    if len(segment) < MAX_WAITING:
        return []
    first = 0
    while first < MAX_WAITING // 2 and 2 * sizes[first] > rest:
        rest -= sizes[first]
        first += 1
    return segment[first:]


def plan(
    entries: Sequence[Entry], cursors: Collection[int], claims: Collection[Claim]
) -> list[list[Entry]]:
    """The runs of neighbouring entries that should each become one."""
    if not cursors:
        return []
    segments = _segments(entries, cursors, claims)
    return [run for segment in segments if len(segment) > 1 and (run := _run_to_merge(segment))]
