"""Sends one rank's requests to the hosts of a matrix, and waits for the replies.

Every rank is also a host. Its own messages go straight to its server, and other ranks' arrive on
the messenger's thread. To avoid deadlock, the server's lock is always taken before any other.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from plait.collective import Group
from plait.parameters.messenger import Message, Messenger
from plait.parameters.server import MatrixServer, PartitionStore

T = TypeVar("T")
Awaited = Callable[[], Collection[int]]
"""Returns the ranks that a call is still waiting for."""

_CHECK_SECONDS = 0.1


class Pending(Generic[T]):
    """A pull or a push that has been started. `result()` waits for it."""

    def __init__(self, client: "MatrixClient", awaited: Awaited, finish: Callable[[], T]) -> None:
        self._client, self._awaited, self._finish = client, awaited, finish

    def done(self) -> bool:
        """Whether `result` would return without waiting. It raises if the group has failed."""
        return self._client.poll(self._awaited)

    def result(self) -> T:
        self._client.wait(self._awaited)
        return self._finish()


class MatrixClient:
    def __init__(
        self, group: Group, name: str, store: PartitionStore, staleness: int | None
    ) -> None:
        self._group, self._channels, self._name = group, group.channels, name
        self._others = group.channels.membership.others
        self._server_lock = threading.Lock()
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._open_reads: dict[int, tuple[Counter[int], Callable[[Message], None]]] = {}
        self._watch = self._channels.watch()
        self._checked_at = self._heard_at = 0.0
        self._heard: dict[int, int] | None = None
        self._messenger = Messenger(self._channels, f"matrix.{name}", self._deliver, self._wake)
        self._server = MatrixServer(store, group.size, staleness, self._messenger.send)
        self._messenger.start()

    def _deliver(self, rank: int, message: Message) -> None:
        if message["kind"] != "answer":
            with self._server_lock:
                self._server.receive(rank, message)
            return
        due, take = self._open_reads[message["call"]]
        take(message)
        with self._changed:
            due[rank] -= 1
            if not due.total():
                del self._open_reads[message["call"]]

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def write(self, messages: Iterable[tuple[int, Message]], receipt: bool = True) -> Pending[None]:
        """Send writes. They are done once their hosts have them."""
        # Our own come last, so that the other hosts work while this one does.
        ordered = sorted(messages, key=lambda sent: sent[0] == self._group.rank)
        last = {rank: index for index, (rank, _) in enumerate(ordered)}
        with self._channels.fail_on_error():
            numbers = {
                rank: self._messenger.send(rank, message, receipt=receipt and index == last[rank])
                for index, (rank, message) in enumerate(ordered)
            }

        def awaited() -> list[int]:
            return [r for r, n in numbers.items() if not self._messenger.has_delivered(r, n)]

        return Pending(self, awaited, lambda: None)

    def send_to_all(self, kind: str) -> None:
        self.write(((rank, {"kind": kind}) for rank in range(self._group.size)), receipt=False)

    def read(
        self,
        messages: list[tuple[int, Message]],
        take: Callable[[Message], None],
        finish: Callable[[], T],
    ) -> Pending[T]:
        """Send reads. `take` gets each answer, in whichever thread it comes."""
        call, due = next(self._numbers), Counter(rank for rank, _ in messages)
        if messages:
            self._open_reads[call] = (due, take)
        self.write(((rank, message | {"call": call}) for rank, message in messages), receipt=False)

        def awaited() -> list[int]:
            hosts = [rank for rank, count in due.items() if count]
            return hosts and (self._server.behind(self._group.rank) or hosts)

        return Pending(self, awaited, finish)

    def poll(self, awaited: Awaited) -> bool:
        """Whether no rank is awaited any more. Raises if an awaited one has gone or timed out."""
        if not (ranks := awaited()):
            self._heard = None
            return True
        with self._channels.fail_on_error():
            now = time.monotonic()
            heard = {rank: self._messenger.heard_from(rank) for rank in ranks}
            if heard != self._heard:
                self._heard, self._heard_at, self._checked_at = heard, now, now
            elif now - self._checked_at >= _CHECK_SECONDS:
                self._checked_at = now
                self._messenger.wait_for_acks()
                self._watch(ranks, now - self._heard_at)
        return False

    def wait(self, awaited: Awaited) -> None:
        self._heard = None
        while not self.poll(awaited):
            with self._changed:
                if awaited():
                    self._changed.wait(_CHECK_SECONDS)

    def meet(self, purpose: str, value: Any = None) -> list[Any]:
        with self._channels.fail_on_error():
            return self._group.meet(f"{purpose} of matrix {self._name!r}", value)

    def _barrier(self, kind: str) -> None:
        """Return once this host has handled all that any rank sent before this barrier."""
        passed = self._server.barriers_passed
        self.send_to_all(kind)
        self.meet(kind)
        self.wait(lambda: [] if self._server.barriers_passed > passed else self._others)

    def flush(self) -> None:
        self.send_to_all("finish")
        self._barrier("flush")

    def snapshot(self) -> dict[str, Any]:
        self._barrier("snapshot")
        snapshot, self._server.snapshot = self._server.snapshot, {}
        return snapshot

    @contextmanager
    def paused(self) -> Iterator[MatrixServer]:
        """Flush and lend the server to the caller. No rank continues until all have left."""
        self.flush()
        with self._channels.fail_on_error(), self._server_lock:
            yield self._server
        self.meet("a change")

    def close(self) -> None:
        self.flush()
        self.wait(lambda: self._others if self._open_reads else [])
        self.meet("close")
        with self._channels.fail_on_error():
            self._messenger.close()
