"""The streams of a group, by channel.

The collectives, each parameter matrix and each tail have channels and connections of their own, and
run side by side. They share the group's fate: the first failure in any of them is the group's.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

from plait.collective.membership import Membership, Watch
from plait.errors import UsageError
from plait.transport.reader import StreamReader
from plait.transport.writer import StreamWriter


class Channels:
    """One rank's writers and readers. Each of those is for one thread at a time."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.record: Callable[[str, str, Mapping[str, Any]], None] = lambda *_: None
        """Keeps a document of some kind and name with the job, if the group is a job's."""
        self.collective_seconds = 0.0
        self.tail_lags: dict[str, int] = {}
        self._writers: dict[str, StreamWriter] = {}
        self._watches: list[Watch] = []
        self._resources = ExitStack()
        self._farewells: list[Callable[[], object]] = []
        self._failure: BaseException | None = None
        self._is_closed = False

    @property
    def bytes_sent(self) -> int:
        return sum(writer.bytes_sent for writer in list(self._writers.values()))

    @property
    def waiting_for(self) -> list[int]:
        return sorted({rank for watch in self._watches for rank in watch.waiting_for})

    def writer(self, channel: str) -> StreamWriter:
        """The one writer of this rank's streams on a channel."""
        member = self.membership
        if channel in self._writers:
            raise UsageError(f"group {member.keys.group!r} already has a channel {channel!r}")
        writer = StreamWriter(member.shards, member.keys, channel, member.rank, member.check_redis)
        self._writers[channel] = writer
        self.on_close(writer.close)
        return writer

    def reader(self, channel: str, writer: StreamWriter | None = None) -> StreamReader:
        """`writer` is one of the same thread, whose frames the awaited ranks may be waiting for."""
        watch = self.watch()

        def idle(awaited: Collection[int], silent: float) -> None:
            if writer is not None:
                writer.settle()
            watch(awaited, silent)

        reader = StreamReader(self.membership.shards, self.membership.keys, channel, idle)
        self.on_close(reader.close)
        return reader

    def watch(self) -> Callable[[Collection[int], float], None]:
        """A function for one thread to call now and then while it waits for other ranks.

        It takes those ranks and the seconds waited, and raises once waiting is of no more use.
        """
        watch = Watch(self.membership)
        self._watches.append(watch)

        def look(awaited: Collection[int], silent: float) -> None:
            self.check()
            watch(awaited, silent)

        return look

    def before_leaving(self, callback: Callable[[], object]) -> None:
        """Callbacks run last first when the rank leaves with no error, while the group works."""
        self._farewells.append(callback)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Callbacks run last first, before the rank leaves."""
        self._resources.callback(callback)

    def check(self) -> None:
        """Raise if the group is of no more use."""
        if self._failure is not None:
            raise self._failure
        if self._is_closed:
            raise UsageError(f"group {self.membership.keys.group!r} is closed")

    def fail(self, error: BaseException) -> None:
        """Give up, and let the other ranks know without waiting for `close`."""
        if self._failure is None:
            interrupted = UsageError("the group was interrupted in the middle of a call")
            self._failure = error if isinstance(error, Exception) else interrupted
        self.membership.announce(error)

    def close(self, error: BaseException | None) -> None:
        if self._is_closed:
            return
        try:
            while self._farewells and not (error or self._failure):
                self._farewells.pop()()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._is_closed = True
            cause = self._failure or error
            try:
                self._resources.close()
            finally:
                self.membership.close(cause)
