"""A rank's side of a tail as a producer: it appends, merges, and removes what all have read.

Merging must not remove entries that a consumer is reading, and neither side may wait for the other:

1. A consumer posts a *claim*, refreshes the statuses, and reads up to the end that it finds there.
2. When the producer first sees a claim, it *grants* it by recording its current end in its status.
   It leaves the claimed entries alone but may merge later ones, so a consumer that freezes in the
   middle of a drain pins only what was there.
3. The producer refreshes just before it merges, so a claim that it missed covers the whole merge.
4. It publishes the sum and refreshes again. The replaced entries stay for as long as a claim covers
   them, because that consumer may be following the older status.
"""

import itertools
import threading
from collections import deque
from collections.abc import Collection

from plait.collective.channels import Channels
from plait.errors import PlaitError, TransportError
from plait.tail import collapse
from plait.tail.chunks import ChunkRange, TailStreams, chunks_of
from plait.tail.collapse import Claim, Entry
from plait.tail.status import Grant, MergedRange, StatusBoard, View, check_alive, is_purged
from plait.tail.update import Update

_PERIOD_SECONDS = 0.1
_SWEEPS_PER_LIVENESS_CHECK = 5


class Producer:
    """Hold `lock` to call any method."""

    def __init__(
        self, name: str, rank: int, board: StatusBoard, streams: TailStreams, collapses: bool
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
        self._grants: dict[int, Grant] = {}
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
        return [Claim(self._cursors[rank], grant.end) for rank, grant in self._grants.items()]

    def _note_consumers(self, view: View) -> None:
        consumers = {r: n for r, n in enumerate(view) if n.cursors and r not in self.gone}
        self._cursors = {rank: status.cursors[self._rank] for rank, status in consumers.items()}
        earlier = {(grant.consumer, grant.claim): grant for grant in self._grants.values()}
        self._grants = {
            rank: earlier.get((rank, status.claim), Grant(rank, status.claim, self._end, self.puts))
            for rank, status in consumers.items()
            if status.claim
        }

    def _publish(self) -> None:
        kept = self._entries if self._collapses else ()
        self._board.post(
            puts=self.puts,
            end=self._end,
            trimmed_puts=self._trimmed_puts,
            sums=[MergedRange(e.start, e.stop, c[0], c[-1]) for e in kept if (c := e.sum_chunks)],
            grants=list(self._grants.values()),
        )

    def put(self, update: Update) -> None:
        check_alive(self._board.view, self._name)
        number, stop = self.puts + 1, self._end + chunks_of(update)
        chunks = self._streams.append("puts", update, (number, number), stop)
        view = self._board.refresh()
        self._streams.writers["puts"].wait_for_acks()
        if any(status.is_dead for status in view):
            self._streams.delete([ChunkRange(self._rank, "puts", chunks)])
            check_alive(view, self._name)
        self._note_consumers(view)
        start, self._end, self.puts = self._end, stop, number
        kept = update if self._collapses else None
        entry = Entry(number, number, start, stop, update.nbytes, update.size * update.width, kept)
        self._entries.append(entry)
        self._publish()
        if self._collapses and self._runs_to_merge():
            self._collapse()
        self._remove()

    def _runs_to_merge(self) -> list[list[Entry]]:
        return collapse.plan(list(self._entries), set(self._cursors.values()), self._claims)

    def _collapse(self) -> None:
        self._note_consumers(self._board.refresh())
        if not (runs := self._runs_to_merge()):
            return
        for run in runs:
            self._merge(run)
        self._streams.writers["sums"].wait_for_acks()
        self._publish()
        self._note_consumers(self._board.refresh())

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

    def _span(self, entry: Entry) -> ChunkRange:
        if entry.sum_chunks:
            return ChunkRange(self._rank, "sums", entry.sum_chunks)
        return ChunkRange(self._rank, "puts", range(entry.start + 1, entry.stop + 1))

    def _remove(self) -> None:
        """Remove what every consumer has passed, and what was replaced and is not being read."""
        claims, slowest = self._claims, min(self._cursors.values(), default=self._end)
        unwanted = [e for e in self._replaced if not any(claim.covers(e) for claim in claims)]
        self._replaced = [entry for entry in self._replaced if entry not in unwanted]
        while self._entries and self._entries[0].stop <= slowest:
            entry = self._entries.popleft()
            self._trimmed_puts = max(self._trimmed_puts, entry.last_put)
            self._streams.release(entry.stop)
            if entry.sum_chunks:
                unwanted.append(entry)
        self._streams.delete(map(self._span, unwanted))

    def trim(self) -> None:
        """Remove what the last known statuses allow, and grant the claims of joining ranks."""
        view = self._board.view
        self._note_consumers([] if is_purged(view) else view)
        self._remove()
        self._streams.trim()
        published = self._board.own.grants
        if any(view[r].is_joining and a not in published for r, a in self._grants.items()):
            self._publish()

    def resume(self, puts: int) -> None:
        """Continue counting from a checkpoint. Every consumer must be past all earlier puts."""
        self._note_consumers([])
        self._remove()
        self.puts = self._trimmed_puts = puts
        self._publish()


class Sweeper:
    """A thread that trims a producer's streams, since its rank may make no call for a long time."""

    def __init__(self, channels: Channels, board: StatusBoard, producer: Producer) -> None:
        self._channels, self._board, self._producer = channels, board, producer
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="plait-tail", daemon=True)
        self._thread.start()
        channels.on_close(self._close)

    def _run(self) -> None:
        for sweep in itertools.count(1):
            if self._is_closed.wait(_PERIOD_SECONDS):
                return
            try:
                self._channels.check()
            except Exception:
                return
            try:
                self._sweep(check_liveness=sweep % _SWEEPS_PER_LIVENESS_CHECK == 0)
            except PlaitError as error:
                self._channels.fail(error)

    def _sweep(self, *, check_liveness: bool) -> None:
        try:
            self._board.refresh(retry_seconds=0)
        except TransportError:
            return  # it may be temporary, and if not, the rank's next call reports it
        member, producer = self._channels.membership, self._producer
        if check_liveness:
            producer.gone = member.gone(range(member.size)).keys()
        # A put that is under way does the same work.
        if producer.lock.acquire(blocking=False):
            try:
                producer.trim()
            finally:
                producer.lock.release()

    def _close(self) -> None:
        self._is_closed.set()
        self._thread.join()
