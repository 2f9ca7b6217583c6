"""The coordinator's dealings with Redis: is it there, is it set up well, and clearing it.

While Redis is away no attempt starts, so that an outage costs a job one attempt and not many.
"""

import asyncio
import logging
from contextlib import suppress

from plait.errors import PlaitError
from plait.transport.admin import check_server, delete_group

log = logging.getLogger(__name__)

_PROBE_SECONDS, _RETRY_SECONDS = 2.0, 0.2


class RedisWatch:
    """`problem` says why Redis cannot be used, or is `None` when it can."""

    def __init__(self, url: str) -> None:
        self.problem: str | None = "it has not answered yet"
        self.warnings: list[str] = []
        self._url = url
        self._groups: set[tuple[str, int | None]] = set()
        self._doubts = 0
        self._due = asyncio.Event()

    def clear(self, job: str, attempt: int | None) -> None:
        """Delete the keys of an attempt, or of all of a job's, as soon as Redis answers."""
        self._groups.add((job, attempt))
        self._due.set()

    def doubt(self) -> None:
        """A task has lost Redis. Count it as away until it has answered again."""
        self.problem = self.problem or "a task has lost its connection"
        self._doubts += 1
        self._due.set()

    async def visit(self) -> None:
        """Probe Redis and clear what is due. Old keys go first, since they may be what fills it."""
        self._due.clear()
        doubts, groups, self._groups = self._doubts, self._groups, set()
        try:
            warnings = await asyncio.to_thread(self._visit, groups)
        except PlaitError as error:
            if self.problem != str(error):
                log.warning("jobs wait for Redis: %s", error)
            self.problem = str(error)
            self._groups |= groups
            return
        for warning in warnings:
            if warning not in self.warnings:
                log.warning("%s", warning)
        self.warnings = warnings
        if doubts == self._doubts:
            self.problem = None

    async def rest(self) -> None:
        """Wait until the next visit is due."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_SECONDS if self.problem else _PROBE_SECONDS):
                await self._due.wait()

    def _visit(self, groups: set[tuple[str, int | None]]) -> list[str]:
        for job, attempt in groups:
            delete_group(self._url, job, attempt)
        return check_server(self._url)
