"""Checks Redis's health, keeps its ACL users up to date, and deletes the keys of ended attempts.

While Redis is down or refuses writes no attempt starts, so an outage costs a job only one attempt.
Each check leaves Redis with one user for each running task, even if either side has restarted.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from plait.api.work import TaskId
from plait.errors import PlaitError, TransportError
from plait.transport import urls
from plait.transport.admin import AclUsers, check_server, delete_group
from plait.transport.shards import open_shards
from plait_coordinator.settings import Settings, redis_secret
from plait_coordinator.store.jobs import StoredJob

log = logging.getLogger(__name__)

_PROBE_SECONDS, _RETRY_SECONDS = 2.0, 0.2


class RedisMonitor:
    """`problem` says why Redis cannot be used, or is `None` when it can."""

    def __init__(self, settings: Settings, live: Callable[[], Iterable[StoredJob]]) -> None:
        self.problem: str | None = "it has not answered yet"
        self.warnings: list[str] = []
        self.shards: list[str] = []
        # Tasks get the shared URL only after Redis has refused to create ACL users.
        self.has_task_users = settings.task_users != "off"
        self._may_fall_back = settings.task_users == "auto"
        self._url = urls.trusting(settings.redis_url, settings.ca)
        self._public_url = settings.public_redis_url or settings.redis_url
        self._users = AclUsers(redis_secret(settings.state), settings.reducer_password)
        self._live = live
        self._tried: Collection[TaskId] = ()
        self._groups: set[tuple[str, int | None]] = set()
        self._suspicions = 0
        self._due, self._checked = asyncio.Event(), asyncio.Condition()

    @property
    def address(self) -> str:
        """The URL for sites, without any credential."""
        return urls.anonymous(self._public_url)

    def url_for(self, task: TaskId) -> str:
        return self._users.url(self._public_url, task) if self.has_task_users else self._public_url

    async def wait_for_users(self, tasks: Callable[[], Iterable[TaskId]]) -> None:
        """Return once each task has its user, or Redis has failed to make it."""
        async with self._checked:
            while self.has_task_users and any(task not in self._tried for task in tasks()):
                self._due.set()
                await self._checked.wait()

    def clear(self, job: str, attempt: int | None) -> None:
        """Delete the keys of an attempt, or of all of a job's, as soon as Redis answers."""
        self._groups.add((job, attempt))
        self._due.set()

    def suspect_outage(self) -> None:
        """A task has lost its connection, so treat Redis as down until the next check succeeds."""
        self.problem = self.problem or "a task has lost its connection"
        self._suspicions += 1
        self._due.set()

    async def check(self) -> None:
        """Probe Redis. Old keys are deleted first, since they may be what fills its memory."""
        self._due.clear()
        suspicions, groups, self._groups = self._suspicions, self._groups, set()
        tasks = {
            TaskId(job.id, job.state.attempt, rank)
            for job in self._live()
            if job.state.state == "running"
            for rank in range(len(job.state.tasks))
        }
        try:
            warnings = await asyncio.to_thread(self._check, groups, tasks)
        except PlaitError as error:
            if self.problem != str(error):
                log.warning("jobs wait for Redis: %s", error)
            self.problem = str(error)
            self._groups |= groups
        else:
            for warning in warnings:
                if warning not in self.warnings:
                    log.warning("%s", warning)
            self.warnings = warnings
            if suspicions == self._suspicions:
                self.problem = None
        async with self._checked:
            self._tried = tasks
            self._checked.notify_all()

    async def wait_for_next_check(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_SECONDS if self.problem else _PROBE_SECONDS):
                await self._due.wait()

    def _check(self, groups: set[tuple[str, int | None]], tasks: set[TaskId]) -> list[str]:
        with open_shards(self._url, _PROBE_SECONDS) as shards:
            self.shards = [shard.address for shard in shards]
            refusal = self._users.keep(shards, tasks) if self.has_task_users else None
        for job, attempt in groups:
            delete_group(self._url, job, attempt)
        has_users = self.has_task_users and refusal is None
        is_same_login = urlsplit(self._url).username == urlsplit(self._public_url).username
        warnings = check_server(self._url, tasks_share_login=is_same_login and not has_users)
        if refusal is None:
            # ACL users have worked, so a later refusal is an outage, not a lack of support.
            self._may_fall_back = False
        elif self._may_fall_back:
            log.warning("%s; every task gets the configured URL, see `plait doctor`", refusal)
            self.has_task_users = False
        else:
            raise TransportError(refusal)
        return warnings
