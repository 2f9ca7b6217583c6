"""The streams of a group, by channel.

The collectives, each parameter matrix and each tail have their own channels and connections, so
they can run side by side. The first failure in any of them fails the whole group.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from plait.collective.membership import Membership
from plait.collective.waiting import WaitMonitor
from plait.errors import UsageError
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import REDUCER_CHANNEL, Stream
from plait.transport.reader import StreamReader
from plait.transport.writer import StreamWriter


class Channels:
    """One rank's writers and readers. Each of those is for one thread at a time."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.record: Callable[[str, str, Mapping[str, Any]], None] = lambda *_: None
        """Stores a document, by kind and name, with the job that the group belongs to, if any."""
        self.collective_seconds = 0.0
        self.bytes_shared = 0
        """What this rank has written to shared memory. `bytes_sent` counts only Redis."""
        self.tail_lags: dict[str, int] = {}
        self._writers: dict[str, StreamWriter] = {}
        self._monitors: list[WaitMonitor] = []
        self._resources = ExitStack()
        self._before_leaving: list[Callable[[], object]] = []
        self._failure: BaseException | None = None
        self._is_closed = False

    @property
    def bytes_sent(self) -> int:
        return sum(writer.bytes_sent for writer in list(self._writers.values()))

    @property
    def names(self) -> list[str]:
        """Those of the channels that are not the collectives'."""
        own = ("collective", REDUCER_CHANNEL)
        return [name for name in self._writers if not name.startswith(own)]

    @property
    def waiting_for(self) -> list[int]:
        return sorted({rank for monitor in self._monitors for rank in monitor.waiting_for})

    def writer(self, channel: str) -> StreamWriter:
        """The one writer of this rank's streams on a channel."""
        member = self.membership
        if channel in self._writers:
            raise UsageError(f"group {member.keys.group!r} already has a channel {channel!r}")
        writer = StreamWriter(member.shards, member.keys, channel, member.rank, member.check_redis)
        self._writers[channel], writer.sealer = writer, member.sealer
        self.on_close(writer.close)
        return writer

    def reader(self, channel: str, writer: StreamWriter | None = None) -> StreamReader:
        """While it waits, it completes the writes of `writer`, which other ranks may need first."""
        watch = self.watch()

        def idle(awaited: Collection[int], silent: float) -> None:
            if writer is not None:
                writer.wait_for_acks()
            watch(awaited, silent)

        reader = StreamReader(self.membership.shards, self.membership.keys, channel, idle)
        reader.sealer = self.membership.sealer
        self.on_close(reader.close)
        return reader

    def decode(self, channel: str, stream: Stream, number: int, entry: bytes) -> Frame:
        """The frame in an entry that was fetched without a `reader`. Its data is read-only."""
        if (sealer := self.membership.sealer) is None:
            return frames.decode(entry)
        lane = stream.lane % len(self.membership.shards)
        return sealer.open(channel, stream._replace(lane=lane), number, entry)

    def watch(self) -> Callable[[Collection[int], float], None]:
        """A function for one thread to call now and then while it waits for other ranks.

        It takes those ranks and the seconds waited, and raises if they have gone or timed out.
        """
        monitor = WaitMonitor(self.membership)
        self._monitors.append(monitor)

        def check_wait(awaited: Collection[int], silent: float) -> None:
            self.check()
            monitor(awaited, silent)

        return check_wait

    def before_leaving(self, callback: Callable[[], object]) -> None:
        """Run these, newest first, when the rank leaves without error. The group still works."""
        self._before_leaving.append(callback)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Run these, newest first, when the rank leaves for any reason."""
        self._resources.callback(callback)

    def check(self) -> None:
        """Raise if the group has failed or is closed."""
        if self._failure is not None:
            raise self._failure
        if self._is_closed:
            raise UsageError(f"group {self.membership.keys.group!r} is closed")

    def fail(self, error: BaseException) -> None:
        """Mark the group as failed, and tell the other ranks at once."""
        if self._failure is None:
            interrupted = UsageError("the group was interrupted in the middle of a call")
            self._failure = error if isinstance(error, Exception) else interrupted
        self.membership.announce(error)

    @contextmanager
    def fail_on_error(self, *harmless: type[Exception]) -> Iterator[None]:
        """Wrap a call that cannot be left half done: any other error fails the whole group."""
        self.check()
        try:
            yield
        except BaseException as error:
            if not isinstance(error, harmless):
                self.fail(error)
            raise

    def close(self, error: BaseException | None) -> None:
        if self._is_closed:
            return
        try:
            while self._before_leaving and not (error or self._failure):
                self._before_leaving.pop()()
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
