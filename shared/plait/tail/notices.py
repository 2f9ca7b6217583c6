"""What each rank of a tail tells the others: one notice, which it replaces as things change.

A *position* is the number of a chunk in a producer's stream. A producer's notice says what may be
read, and a consumer's how far it has got. All notices lie on one shard and are read in one go.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.collective.channels import Channels
from plait.errors import TransportError, UsageError
from plait.transport import frames
from plait.transport.keys import Stream


class DeadTailError(UsageError):
    """A rank has marked the tail dead, or purged it."""


class Sum(NamedTuple):
    """Chunks `first` to `last` of the sums stand for the positions after `start` up to `stop`."""

    start: int
    stop: int
    first: int
    last: int


class Answer(NamedTuple):
    """A producer's reply to a claim: it reaches to position `end`, which is after put `puts`."""

    consumer: int
    claim: int
    end: int
    puts: int


class Notice(NamedTuple):
    # As a producer.
    puts: int = 0
    end: int = 0
    trimmed_puts: int = 0
    sums: Sequence[Sum] = ()
    answers: Sequence[Answer] = ()
    is_finished: bool = False
    # As a consumer. With no cursors it is none, and claim 0 is no claim.
    cursors: Sequence[int] = ()
    claim: int = 0
    is_joining: bool = False
    # Of the whole tail.
    is_dead: bool = False
    is_purged: bool = False

    def answer(self, consumer: int, claim: int) -> Answer | None:
        return next((a for a in self.answers if (a.consumer, a.claim) == (consumer, claim)), None)

    @classmethod
    def read(cls, entry: bytes) -> "Notice":
        try:
            notice = cls(*frames.decode(entry).head["notice"])
            return notice._replace(
                sums=[Sum(*fields) for fields in notice.sums],
                answers=[Answer(*fields) for fields in notice.answers],
            )
        except (KeyError, TypeError):
            raise TransportError("a tail's notice is damaged") from None


View = Sequence[Notice]


class Board:
    """Every rank's newest known notice, which never goes back. It is safe from any thread."""

    def __init__(self, channels: Channels, channel: str) -> None:
        member = channels.membership
        self._rank, self._home = member.rank, member.shards[0]
        self.writer = channels.writer(channel)
        self._keys = [
            member.keys.key(Stream(rank), channel, self._home.tag) for rank in range(member.size)
        ]
        self._known = [(0, Notice())] * member.size
        self._posting, self._noting = threading.Lock(), threading.Lock()

    @property
    def view(self) -> View:
        with self._noting:
            return [notice for _, notice in self._known]

    @property
    def own(self) -> Notice:
        return self._known[self._rank][1]

    def _note(self, rank: int, number: int, notice: Notice) -> None:
        with self._noting:
            if number > self._known[rank][0]:
                self._known[rank] = (number, notice)

    def post(self, *, settle: bool = True, **changes: Any) -> None:
        """Change this rank's notice. With `settle`, every look that starts afterwards sees it."""
        with self._posting:
            number, notice = self._known[self._rank]
            notice = notice._replace(**changes)
            self.writer.release(None, number)
            self._note(self._rank, self.writer.send(None, {"notice": notice}), notice)
            if settle:
                self.writer.wait_for_acks()

    def wait_for_acks(self) -> None:
        with self._posting:
            self.writer.wait_for_acks()

    def look(self, *, block_ms: int | None = None, retry_seconds: float | None = None) -> View:
        """The notices as they are now. With `block_ms`, waits that long for one to change."""
        after = {key: known[0] for key, known in zip(self._keys, self._known, strict=True)}
        del after[self._keys[self._rank]]

        def read(client: Any) -> list[Any]:
            batch = client.pipeline(transaction=False)
            if after:
                batch.xread(after, block=block_ms)
            return list(batch.exists(*self._keys).execute())

        *changed, present = self._home.call(read, retry_seconds)
        if present < len(self._keys):
            raise self._home.streams_lost()
        for key, entries in (changed[0] or ()) if changed else ():
            number, fields = entries[-1]
            notice = Notice.read(fields.get(frames.FIELD, b""))
            self._note(self._keys.index(key.decode()), int(number.split(b"-")[0]), notice)
        return self.view


def check_alive(view: View, name: str) -> None:
    for rank, notice in enumerate(view):
        if notice.is_dead:
            what = "purged" if notice.is_purged else "marked dead"
            raise DeadTailError(f"tail {name!r} was {what} by rank {rank}")


def is_purged(view: View) -> bool:
    return any(notice.is_purged for notice in view)
