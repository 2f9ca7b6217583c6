"""One rank's part in a matrix: the host that it is, and its calls to the hosts that are under way.

Its own messages reach its schedule directly, and the others' through the links' thread. The locks
nest in one order: the schedule's, then the links' or the one that waiting callers sleep on.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from plait.collective import Group
from plait.parameters.links import Links, Message
from plait.parameters.schedule import Schedule
from plait.parameters.store import Store

T = TypeVar("T")

_LOOK_SECONDS = 0.1


class Pending(Generic[T]):
    """A pull or a push that is under way."""

    def __init__(
        self, calls: "Calls", awaited: Callable[[], Collection[int]], finish: Callable[[], T]
    ) -> None:
        self._calls, self._awaited, self._finish = calls, awaited, finish

    def done(self) -> bool:
        """Whether `result` would return without waiting. It raises if the group has failed."""
        return self._calls.poll(self._awaited)

    def result(self) -> T:
        self._calls.wait(self._awaited)
        return self._finish()


class Calls:
    def __init__(self, group: Group, name: str, store: Store, staleness: int | None) -> None:
        self._group, self._channels, self._name = group, group.channels, name
        self._schedule = Schedule(store, group.size, staleness, self._reply)
        self._hosting = threading.Lock()
        self._news = threading.Condition()
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Counter[int], Callable[[Message], None]]] = {}
        self._watch = self._channels.watch()
        self._looked_at = self._heard_at = 0.0
        self._heard: dict[int, int] | None = None
        self._links = Links(self._channels, f"matrix.{name}", self._deliver, self._wake)
        self._links.start()

    def _reply(self, rank: int, answer: Message) -> None:
        self._links.send(rank, answer)

    def _deliver(self, rank: int, message: Message) -> None:
        if message["kind"] != "answer":
            with self._hosting:
                self._schedule.receive(rank, message)
            return
        due, take = self._open[message["call"]]
        take(message)
        with self._news:
            due[rank] -= 1
            if not due.total():
                del self._open[message["call"]]

    def _wake(self) -> None:
        with self._news:
            self._news.notify_all()

    @contextmanager
    def _or_fail(self) -> Iterator[None]:
        """A call that breaks off has reached only some hosts, so the group cannot go on."""
        self._channels.check()
        try:
            yield
        except BaseException as error:
            self._channels.fail(error)
            raise

    def _own_last(self, messages: Iterable[tuple[int, Message]]) -> list[tuple[int, Message]]:
        """The other hosts then work while this one does."""
        return sorted(messages, key=lambda sent: sent[0] == self._group.rank)

    def tell(self, messages: Iterable[tuple[int, Message]], receipt: bool = True) -> Pending[None]:
        """Send writes. They are done once their hosts have them."""
        ordered = self._own_last(messages)
        last = {rank: index for index, (rank, _) in enumerate(ordered)}
        with self._or_fail():
            numbers = {
                rank: self._links.send(rank, message, receipt=receipt and index == last[rank])
                for index, (rank, message) in enumerate(ordered)
            }

        def awaited() -> list[int]:
            return [rank for rank, n in numbers.items() if not self._links.has_delivered(rank, n)]

        return Pending(self, awaited, lambda: None)

    def announce(self, kind: str) -> None:
        self.tell(((rank, {"kind": kind}) for rank in range(self._group.size)), receipt=False)

    def ask(
        self,
        messages: list[tuple[int, Message]],
        take: Callable[[Message], None],
        finish: Callable[[], T],
    ) -> Pending[T]:
        """Send reads. `take` gets each answer, in whichever thread it comes."""
        call, due = next(self._numbers), Counter(rank for rank, _ in messages)
        if messages:
            self._open[call] = (due, take)
        self.tell(((rank, message | {"call": call}) for rank, message in messages), receipt=False)

        def awaited() -> list[int]:
            hosts = [rank for rank, count in due.items() if count]
            return hosts and (self._schedule.behind(self._group.rank) or hosts)

        return Pending(self, awaited, finish)

    def poll(self, awaited: Callable[[], Collection[int]]) -> bool:
        """Whether nobody is awaited. Now and then it looks whether waiting is still of use."""
        if not (ranks := awaited()):
            self._heard = None
            return True
        with self._or_fail():
            now, heard = time.monotonic(), {rank: self._links.heard_from(rank) for rank in ranks}
            if heard != self._heard:
                self._heard, self._heard_at, self._looked_at = heard, now, now
            elif now - self._looked_at >= _LOOK_SECONDS:
                self._looked_at = now
                self._links.wait_for_acks()
                self._watch(ranks, now - self._heard_at)
        return False

    def wait(self, awaited: Callable[[], Collection[int]]) -> None:
        self._heard = None
        while not self.poll(awaited):
            with self._news:
                if awaited():
                    self._news.wait(_LOOK_SECONDS)

    def meet(self, purpose: str, value: Any = None) -> list[Any]:
        with self._or_fail():
            return self._group.meet(f"{purpose} of matrix {self._name!r}", value)

    def _gather_at(self, kind: str) -> None:
        """Return once this host has every rank's messages up to the same call."""
        held = self._schedule.meetings
        self.announce(kind)
        self.meet(kind)

        self.wait(lambda: [] if self._schedule.meetings > held else self._others())

    def _others(self) -> list[int]:
        return [rank for rank in range(self._group.size) if rank != self._group.rank]

    def flush(self) -> None:
        self.announce("finish")
        self._gather_at("flush")

    def snapshot(self) -> dict[str, Any]:
        self._gather_at("snapshot")
        snapshot, self._schedule.snapshot = self._schedule.snapshot, {}
        return snapshot

    @contextmanager
    def at_rest(self) -> Iterator[Schedule]:
        """Flush, and let no rank go on until all have done what they came to do."""
        self.flush()
        with self._or_fail(), self._hosting:
            yield self._schedule
        self.meet("a change")

    def close(self) -> None:
        self.flush()
        self.wait(lambda: self._others() if self._open else [])
        self.meet("close")
        with self._or_fail():
            self._links.close()
