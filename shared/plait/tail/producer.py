"""A rank's side of a tail as a producer: it appends, merges, and removes what all have read.

A consumer posts a claim, then looks at the notices and reads up to the end that it finds there. The
producer answers a claim when it first sees one, by fixing that end in its notice. From then on it
leaves the claimed entries as they are, and may merge later ones, so a consumer that freezes in the
middle of a drain holds up no more than what was there.

A merge comes after a look at the claims, so a claim that the look missed reaches past all of it.
The sum is then announced, and the claims are looked at again: the entries that it replaces stay for
as long as a consumer may be reading by the older notice. Neither side ever waits for the other.
"""

import threading
from collections import deque
from collections.abc import Collection

from plait.tail import collapse
from plait.tail.chunks import Span, Streams, chunks_of
from plait.tail.collapse import Claim, Entry
from plait.tail.notices import Answer, Board, Sum, View, check_alive, is_purged
from plait.tail.update import Update


class Producer:
    """Hold `lock` to call any method."""

    def __init__(
        self, name: str, rank: int, board: Board, streams: Streams, collapses: bool
    ) -> None:
        self.lock = threading.Lock()
        self.puts = self.merges = 0
        self.gone: Collection[int] = ()
        """The ranks that are no longer in the group, for which nothing is kept."""
        self._name, self._rank, self._board, self._streams = name, rank, board, streams
        self._collapses = collapses
        self._end = self._trimmed_puts = 0
        self._entries: deque[Entry] = deque()
        self._replaced: list[Entry] = []
        self._answers: dict[int, Answer] = {}
        self._cursors: dict[int, int] = {}

    @property
    def stored(self) -> list[Entry]:
        return [*self._entries, *self._replaced]

    @property
    def lags(self) -> dict[int, int]:
        """How many of this rank's puts each consumer has yet to read."""
        return {
            rank: sum(e.last_put - e.first_put + 1 for e in self._entries if e.stop > cursor)
            for rank, cursor in self._cursors.items()
        }

    @property
    def _claims(self) -> list[Claim]:
        return [Claim(self._cursors[rank], answer.end) for rank, answer in self._answers.items()]

    def _take_in(self, view: View) -> None:
        consumers = {r: n for r, n in enumerate(view) if n.cursors and r not in self.gone}
        self._cursors = {rank: notice.cursors[self._rank] for rank, notice in consumers.items()}
        earlier = {(answer.consumer, answer.claim): answer for answer in self._answers.values()}
        self._answers = {
            rank: earlier.get(
                (rank, notice.claim), Answer(rank, notice.claim, self._end, self.puts)
            )
            for rank, notice in consumers.items()
            if notice.claim
        }

    def _announce(self) -> None:
        kept = self._entries if self._collapses else ()
        self._board.post(
            puts=self.puts,
            end=self._end,
            trimmed_puts=self._trimmed_puts,
            sums=[Sum(e.start, e.stop, c[0], c[-1]) for e in kept if (c := e.sum_chunks)],
            answers=list(self._answers.values()),
        )

    def put(self, update: Update) -> None:
        check_alive(self._board.view, self._name)
        number, stop = self.puts + 1, self._end + chunks_of(update)
        chunks = self._streams.append("puts", update, (number, number), stop)
        view = self._board.look()
        self._streams.writers["puts"].wait_for_acks()
        if any(notice.is_dead for notice in view):
            self._streams.delete([Span(self._rank, "puts", chunks)])
            check_alive(view, self._name)
        self._take_in(view)
        start, self._end, self.puts = self._end, stop, number
        kept = update if self._collapses else None
        entry = Entry(number, number, start, stop, update.nbytes, update.size * update.width, kept)
        self._entries.append(entry)
        self._announce()
        if self._collapses and self._runs():
            self._collapse()
        self._remove()

    def _runs(self) -> list[list[Entry]]:
        return collapse.plan(list(self._entries), set(self._cursors.values()), self._claims)

    def _collapse(self) -> None:
        self._take_in(self._board.look())
        if not (runs := self._runs()):
            return
        for run in runs:
            self._merge(run)
        self._streams.writers["sums"].wait_for_acks()
        self._announce()
        self._take_in(self._board.look())

    def _merge(self, run: list[Entry]) -> None:
        updates = [entry.update for entry in run if entry.update is not None]
        total = Update.sum(updates, updates[0].size)
        puts, start, stop = (run[0].first_put, run[-1].last_put), run[0].start, run[-1].stop
        chunks = self._streams.append("sums", total, puts, stop)
        merged = Entry(*puts, start, stop, total.nbytes, total.size * total.width, total, chunks)
        others = [entry for entry in self._entries if entry not in run]
        self._entries = deque(sorted([*others, merged], key=lambda entry: entry.start))
        self._replaced += run
        self.merges += 1

    def _span(self, entry: Entry) -> Span:
        if entry.sum_chunks:
            return Span(self._rank, "sums", entry.sum_chunks)
        return Span(self._rank, "puts", range(entry.start + 1, entry.stop + 1))

    def _remove(self) -> None:
        """Remove what every consumer has passed, and what was replaced and is not being read."""
        claims, slowest = self._claims, min(self._cursors.values(), default=self._end)
        unwanted = [e for e in self._replaced if not any(claim.holds(e) for claim in claims)]
        self._replaced = [entry for entry in self._replaced if entry not in unwanted]
        while self._entries and self._entries[0].stop <= slowest:
            entry = self._entries.popleft()
            self._trimmed_puts = max(self._trimmed_puts, entry.last_put)
            self._streams.release(entry.stop)
            if entry.sum_chunks:
                unwanted.append(entry)
        self._streams.delete(map(self._span, unwanted))

    def tidy(self) -> None:
        """Act on the notices as last seen, with no put to ride on."""
        view = self._board.view
        self._take_in([] if is_purged(view) else view)
        self._remove()
        self._streams.trim()
        answered = self._board.own.answers
        if any(view[r].is_joining and a not in answered for r, a in self._answers.items()):
            self._announce()

    def resume(self, puts: int) -> None:
        """Count on from a checkpoint. Every consumer must be past all that was put so far."""
        self._take_in([])
        self._remove()
        self.puts = self._trimmed_puts = puts
        self._announce()
