"""Wakes the long polls that wait for something to change."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

WORKERS = "workers"


class Notifier:
    """A topic is a job's id, a worker's id or `WORKERS`."""

    def __init__(self) -> None:
        self._waiting: dict[str, set[asyncio.Event]] = {}
        self._closed = False

    def notify(self, *topics: str) -> None:
        for topic in topics:
            for event in self._waiting.get(topic, ()):
                event.set()

    def close(self) -> None:
        """Release every poll, now and from now on, so that the server can stop."""
        self._closed = True
        self.notify(*self._waiting)

    async def wait(self, topic: str, until: Callable[[], bool], seconds: float) -> None:
        """Return when `until` holds, or after `seconds`. It is tested at each `notify`."""
        event = asyncio.Event()
        self._waiting.setdefault(topic, set()).add(event)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not (self._closed or until()):
                        await event.wait()
                        event.clear()
        finally:
            self._waiting[topic].discard(event)
            if not self._waiting[topic]:
                del self._waiting[topic]
