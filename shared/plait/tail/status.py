"""What the ranks of a tail share: its settings, and a status per rank, replaced at each change.

A *position* is the number of a chunk in a producer's stream of puts. A producer's status says what
may be read, and a consumer's how far it has read. All statuses are on one shard, so one round trip
reads them all.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.collective import Group
from plait.collective.channels import Channels
from plait.collective.communicator import mismatch
from plait.errors import TransportError, UsageError
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import Stream


class DeadTailError(UsageError):
    """A rank has marked the tail dead, or purged it."""


class TailSettings(NamedTuple):
    name: str
    shape: tuple[int, ...]
    staleness: int | None
    collapses: bool
    producers: tuple[int, ...]
    consumers: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def agree(self, group: Group) -> None:
        """Compare settings with the other ranks, and raise on all of them if any differ."""
        everyone = group.meet(f"Tail({self.name!r})", tuple(self))
        for field, given in zip(self._fields, zip(*everyone, strict=True), strict=True):
            if len(set(given)) > 1:
                raise mismatch({r: f"made a tail with {field} {v}" for r, v in enumerate(given)})


class MergedRange(NamedTuple):
    """Chunks `first` to `last` of the stream of sums replace the positions in (start, stop]."""

    start: int
    stop: int
    first: int
    last: int


class Grant(NamedTuple):
    """A producer's answer to a claim: it covers up to position `end`, or `puts` puts."""

    consumer: int
    claim: int
    end: int
    puts: int


class RankStatus(NamedTuple):
    # As a producer.
    puts: int = 0
    end: int = 0
    trimmed_puts: int = 0
    sums: Sequence[MergedRange] = ()
    grants: Sequence[Grant] = ()
    is_finished: bool = False
    # As a consumer. No cursors means that it is not one, and claim 0 means no claim.
    cursors: Sequence[int] = ()
    claim: int = 0
    is_joining: bool = False
    # Of the whole tail.
    is_dead: bool = False
    is_purged: bool = False

    def grant(self, consumer: int, claim: int) -> Grant | None:
        return next((a for a in self.grants if (a.consumer, a.claim) == (consumer, claim)), None)

    @classmethod
    def read(cls, frame: Frame) -> "RankStatus":
        try:
            status = cls(*frame.head["notice"])
            return status._replace(
                sums=[MergedRange(*fields) for fields in status.sums],
                grants=[Grant(*fields) for fields in status.grants],
            )
        except (KeyError, TypeError):
            raise TransportError("a tail's status is damaged") from None


View = Sequence[RankStatus]


class StatusBoard:
    """The newest known status of every rank. It is safe from any thread."""

    def __init__(self, channels: Channels, channel: str) -> None:
        member = channels.membership
        self._rank, self._shard = member.rank, member.shards[0]
        self._channels, self._channel = channels, channel
        self.writer = channels.writer(channel)
        self._keys = [
            member.keys.key(Stream(rank), channel, self._shard.tag) for rank in range(member.size)
        ]
        self._known = [(0, RankStatus())] * member.size
        self._post_lock, self._known_lock = threading.Lock(), threading.Lock()

    @property
    def view(self) -> View:
        with self._known_lock:
            return [status for _, status in self._known]

    @property
    def own(self) -> RankStatus:
        return self._known[self._rank][1]

    def _remember(self, rank: int, number: int, status: RankStatus) -> None:
        with self._known_lock:
            if number > self._known[rank][0]:
                self._known[rank] = (number, status)

    def post(self, *, wait: bool = True, **changes: Any) -> None:
        """Change this rank's status. With `wait`, every later `refresh` on any rank sees it."""
        with self._post_lock:
            number, status = self._known[self._rank]
            status = status._replace(**changes)
            self.writer.release(None, number)
            self._remember(self._rank, self.writer.send(None, {"notice": status}), status)
            if wait:
                self.writer.wait_for_acks()

    def wait_for_acks(self) -> None:
        with self._post_lock:
            self.writer.wait_for_acks()

    def refresh(self, *, block_ms: int | None = None, retry_seconds: float | None = None) -> View:
        """Fetch the current statuses. With `block_ms`, wait up to that long for a change."""
        after = {key: known[0] for key, known in zip(self._keys, self._known, strict=True)}
        del after[self._keys[self._rank]]

        def read(batch: Any) -> None:
            if after:
                batch.xread(after, block=block_ms)
            batch.exists(*self._keys)

        *changed, present = self._shard.batch(read, retry_seconds)
        if present < len(self._keys):
            raise self._shard.streams_lost()
        for key, entries in (changed[0] or ()) if changed else ():
            id, fields = entries[-1]
            rank, number = self._keys.index(key.decode()), int(id.split(b"-")[0])
            entry = fields.get(frames.FIELD, b"")
            frame = self._channels.decode(self._channel, Stream(rank), number, entry)
            self._remember(rank, number, RankStatus.read(frame))
        return self.view


def check_alive(view: View, name: str) -> None:
    for rank, status in enumerate(view):
        if status.is_dead:
            what = "purged" if status.is_purged else "marked dead"
            raise DeadTailError(f"tail {name!r} was {what} by rank {rank}")


def is_purged(view: View) -> bool:
    return any(status.is_purged for status in view)
