"""`Tail`: a log of additive updates that every consumer applies exactly once."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from plait.collective import Group
from plait.errors import InputError, TransportError, UsageError
from plait.tail.chunks import TailStreams
from plait.tail.codecs import Floats
from plait.tail.consumer import Consumer, Received
from plait.tail.producer import Producer, Sweeper
from plait.tail.status import StatusBoard, TailSettings, is_purged
from plait.tail.update import Update, as_floats, check_target


def _whole_numbers(name: str, given: Any, below: float = math.inf) -> tuple[int, ...]:
    """One whole number or several, each from 0 up to `below`."""
    try:
        numbers = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise InputError(f"{name} takes whole numbers, not {given!r}") from None
    if not all(0 <= number < below for number in numbers):
        bounds = "of at least 0" if below == math.inf else f"from 0 to {below - 1}"
        raise InputError(f"{name} takes numbers {bounds}, not {given!r}")
    return numbers


def _ranks(group: Group, name: str, given: Iterable[int] | None) -> tuple[int, ...]:
    ranks = range(group.size) if given is None else _whole_numbers(name, given, group.size)
    return tuple(sorted(set(ranks)))


@dataclass(frozen=True)
class TailStats:
    """One rank's figures. `lags` has, for each consumer, how many of its puts are unread."""

    puts: int
    drained: int
    merges: int
    lags: dict[int, int]
    stored_entries: int
    stored_bytes: int
    bytes_sent: int
    bytes_read: int


class Tail:
    """Updates to an array of `shape`. Every rank of the group makes it, with the same arguments.

    With a `staleness` of s, a drain waits while this rank has made more than s puts beyond the
    slowest producer's; None never waits. 0 is lock-step: updates apply in (step, rank) order, so
    all consumers get the same bits. Otherwise a producer merges updates that wait unread, unless
    `collapse` is off. All ranks are `producers` and `consumers` by default.

    One thread may put while another drains. The tail lasts as long as its group.

        tail = plait.Tail(group, "updates", weights.shape, staleness=0)
        tail.put(-0.1 * gradient)
        tail.drain_into(weights)  # adds every rank's update
    """

    def __init__(
        self,
        group: Group,
        name: str,
        shape: int | Iterable[int],
        *,
        staleness: int | None = None,
        collapse: bool = True,
        producers: Iterable[int] | None = None,
        consumers: Iterable[int] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError("a tail needs a name")
        self.name, self.shape = name, _whole_numbers("shape", shape)
        self._settings = settings = TailSettings(
            name,
            self.shape,
            None if staleness is None else _whole_numbers("staleness", [staleness])[0],
            bool(collapse) and staleness != 0,
            _ranks(group, "producers", producers),
            _ranks(group, "consumers", consumers),
        )
        group.check_plain_send("a tail")
        settings.agree(group)
        self._group, channels = group, group.channels
        self._board = board = StatusBoard(channels, f"tail/{name}/notices")
        self._streams = streams = TailStreams(channels, f"tail/{name}", settings.size)
        self._producer = Producer(name, group.rank, board, streams, settings.collapses)
        self._consumer = Consumer(settings, channels, board, streams)
        with self._operation():
            board.post(
                is_finished=group.rank not in settings.producers,
                cursors=self._consumer.cursors if group.rank in settings.consumers else (),
            )
            self._meet("making")
            board.refresh()
        if group.rank in settings.producers:
            Sweeper(channels, board, self._producer)
        channels.before_leaving(self._finish_on_leaving)

    def _finish_on_leaving(self) -> None:
        """A rank that leaves its group with no error has finished."""
        with suppress(TransportError):  # the others then learn that it left
            self._board.post(is_finished=True, cursors=(), claim=0)

    def _meet(self, purpose: str) -> None:
        self._group.meet(f"{purpose} tail {self.name!r}")

    @contextmanager
    def _operation(self, lock: AbstractContextManager[Any] | None = None) -> Iterator[None]:
        with lock or nullcontext(), self._group.channels.fail_on_error(UsageError):
            yield

    def _check_shape(self, what: str, shape: tuple[int, ...]) -> None:
        if shape not in (self.shape, (self._settings.size,)):
            raise InputError(f"tail {self.name!r} has shape {self.shape}, but {what} has {shape}")

    def _check_consuming(self) -> None:
        if not self._board.own.cursors:
            raise UsageError(
                f"rank {self._group.rank} is no consumer of tail {self.name!r}; join() makes it one"
            )

    def put(self, update: Update | ArrayLike) -> None:
        """Append an encoded update, or a copy of an array. Redis has it when this returns."""
        if isinstance(update, Update):
            self._check_shape("the update", (update.size,))
        else:
            array = as_floats(update)
            self._check_shape("the update", array.shape)
            update = Update.dense(array)
        with self._operation(self._producer.lock):
            if self._board.own.is_finished:
                raise UsageError(
                    f"rank {self._group.rank} has finished, or is no producer of tail {self.name!r}"
                )
            self._producer.put(update)
            self._group.channels.tail_lags[self.name] = max(self._producer.lags.values(), default=0)

    def drain_into(self, target: Floats) -> int:
        """Add all that was put before and is not yet drained. Returns how many puts that was.

        In lock-step it adds the steps up to this rank's own. `target` is undefined after an error.
        """
        if isinstance(target, np.ndarray):
            self._check_shape("the target", target.shape)
        check_target(target, self._settings.size)
        with self._operation(self._consumer.lock):
            self._check_consuming()
            packed = np.asarray(target, order="C")
            count = self._consumer.drain_into(packed)
            if not target.flags.c_contiguous:
                target[...] = packed
            return count

    def wait(self) -> bool:
        """Wait until there is something to drain. False if no more updates will come."""
        with self._operation(self._consumer.lock):
            self._check_consuming()
            return self._consumer.wait()

    @property
    def lag(self) -> int:
        """How many puts, of all producers, this rank has not drained."""
        with self._operation():
            view = self._board.refresh()
        return self._consumer.lag(view) if self._board.own.cursors and not is_purged(view) else 0

    @property
    def stats(self) -> TailStats:
        """This rank's figures, after removing the entries that all have read."""
        producer = self._producer
        with self._operation(producer.lock):
            self._board.wait_for_acks()
            self._board.refresh()
            producer.trim()
            writers = [self._board.writer, *self._streams.writers.values()]
            return TailStats(
                puts=producer.puts,
                drained=sum(feed.applied for feed in self._consumer.feeds),
                merges=producer.merges,
                lags=producer.lags,
                stored_entries=len(producer.stored),
                stored_bytes=sum(entry.nbytes for entry in producer.stored),
                bytes_sent=sum(writer.bytes_sent for writer in writers),
                bytes_read=self._streams.bytes_read,
            )

    def finish(self) -> None:
        """Say that this rank puts no more, so that nobody waits for it. It may still drain."""
        with self._operation(self._producer.lock):
            self._board.post(is_finished=True)

    def leave(self) -> None:
        """Stop being a consumer, so that nothing is kept for this rank. It may still put."""
        with self._operation(self._consumer.lock):
            self._board.post(cursors=(), claim=0)

    def join(self, *, from_now: bool = False) -> None:
        """Become a consumer of all that this rank has not drained, or `from_now` only.

        Without `from_now`, raises `MissedUpdatesError` if some of those updates are gone.
        """
        with self._operation(self._consumer.lock):
            if not self._board.own.cursors:
                self._consumer.join(from_now)

    @property
    def is_dead(self) -> bool:
        with self._operation():
            return any(status.is_dead for status in self._board.refresh())

    def mark_dead(self) -> None:
        """End the tail for all ranks: puts and waits stop, and what is there can be drained."""
        with self._operation():
            self._board.post(is_dead=True)

    def purge(self) -> None:
        """Mark the tail dead, and have every producer discard its entries, drained or not."""
        with self._operation(self._producer.lock):
            self._board.post(is_dead=True, is_purged=True)
            self._producer.trim()

    def state_dict(self) -> dict[str, Any]:
        """The clocks, and the updates that this rank has not drained. Every rank calls it."""
        self._meet("saving")
        with self._operation(self._consumer.lock):
            own, feeds = self._board.own, self._consumer.feeds
            if own.cursors:
                self._consumer.hold_all()
            state = {
                "puts": own.puts,
                "flags": (own.is_finished, bool(own.cursors), own.is_dead, own.is_purged),
                "feeds": [
                    (feed.applied, feed.taken, [(n, update.to_bytes()) for n, update in feed.held])
                    for feed in feeds
                ],
            }
        self._meet("having saved")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state, and discard all other updates. Every rank calls it."""
        if len(state["feeds"]) != self._group.size:
            raise InputError(
                f"the state is for {len(state['feeds'])} ranks, not {self._group.size}"
            )
        self._meet("restoring")
        with self._operation(self._consumer.lock), self._producer.lock:
            feeds = zip(self._consumer.feeds, self._board.refresh(), state["feeds"], strict=True)
            for feed, status, (applied, taken, held) in feeds:
                feed.skip(status.end, taken)
                feed.applied = applied
                feed.held.extend(Received(n, Update.from_bytes(message)) for n, message in held)
            is_finished, is_consumer, is_dead, was_purged = state["flags"]
            self._board.post(
                is_finished=is_finished,
                cursors=self._consumer.cursors if is_consumer else (),
                is_dead=is_dead,
                is_purged=was_purged,
            )
            self._producer.resume(state["puts"])
        self._meet("having restored")
