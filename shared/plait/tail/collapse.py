"""Which of a producer's entries to merge. Nothing here does I/O.

A *stretch* is the entries between two neighbouring cursors, so every consumer has read all of it or
none. Only entries of one stretch are merged, and never one that a consumer has claimed.

A sum has to be sent again whole. So a large sum is left out of later merges until as much again has
gathered behind it, which keeps a stalled consumer from costing a dense copy every few puts.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.tail.update import Update

MAX_WAITING = 32


@dataclass(frozen=True, eq=False)
class Entry:
    """Puts `first_put` to `last_put`, which took the positions after `start` up to `stop`.

    A sum lies in `sum_chunks` of the producer's second stream. `update` is kept only to be merged.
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

    def holds(self, entry: Entry) -> bool:
        return self.cursor < entry.stop and entry.start < self.end


def _stretches(
    entries: Sequence[Entry], cursors: Collection[int], claims: Collection[Claim]
) -> Iterator[list[Entry]]:
    slowest = min(cursors)
    stretch: list[Entry] = []
    for entry in entries:
        is_free = entry.stop > slowest and not any(claim.holds(entry) for claim in claims)
        if stretch and (entry.start in cursors or not is_free):
            yield stretch
            stretch = []
        if is_free:
            stretch.append(entry)
    yield stretch


def _run_to_merge(stretch: list[Entry]) -> list[Entry]:
    sizes = [entry.nbytes for entry in stretch]
    rest = sum(sizes)
    if rest - max(sizes) >= max(min(entry.dense_bytes for entry in stretch), 1):
        return stretch
    if len(stretch) < MAX_WAITING:
        return []
    first = 0
    while first < MAX_WAITING // 2 and 2 * sizes[first] > rest:
        rest -= sizes[first]
        first += 1
    return stretch[first:]


def plan(
    entries: Sequence[Entry], cursors: Collection[int], claims: Collection[Claim]
) -> list[list[Entry]]:
    """The runs of neighbouring entries that should each become one."""
    if not cursors:
        return []
    stretches = _stretches(entries, cursors, claims)
    return [run for stretch in stretches if len(stretch) > 1 and (run := _run_to_merge(stretch))]
