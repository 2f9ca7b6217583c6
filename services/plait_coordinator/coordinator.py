"""The coordinator's components, and the background loops that run beside its routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from plait_coordinator.dispatcher import Dispatcher
from plait_coordinator.lifecycle.events import Ticked, WorkerGone
from plait_coordinator.limits import RequestLimiter
from plait_coordinator.notifier import WORKERS, Notifier
from plait_coordinator.predictor import Predictor
from plait_coordinator.redis_monitor import RedisMonitor
from plait_coordinator.settings import Settings, admin_token
from plait_coordinator.store import CoordinatorStore
from plait_coordinator.worker_registry import WorkerRegistry

log = logging.getLogger(__name__)

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 0.5


class Coordinator:
    """Everything that a route may need."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admin_token = admin_token(settings.state, settings.admin_token)
        self.store = CoordinatorStore(settings.state, settings.database_url)
        self.notifier = Notifier()
        self.predictor = Predictor()
        self.requests = RequestLimiter()
        self._expiries_checked_at = time.time()
        self.redis = RedisMonitor(settings, lambda: self.dispatcher.running.values())
        self.workers = WorkerRegistry(self.store.database, settings.lease)
        self.dispatcher: Dispatcher = Dispatcher(
            self.store, self.workers, self.redis, self.notifier
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        actions: list[Callable[[], Awaitable[None]]] = [self._tick, self._check_redis_and_disk]
        if self.settings.keep_days is not None:
            actions.append(partial(remove_old_jobs, self.store, self.settings.keep_days))
        loops = [asyncio.create_task(self._repeat(action)) for action in actions]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.wait(loops)
            await self.predictor.close()
            self.store.close()

    def workers_changed(self) -> None:
        self.notifier.notify(WORKERS)
        self.dispatcher.schedule()

    def drop_workers(self, site: str) -> None:
        """End a site's attempts and forget its workers. One with a valid token registers again."""
        for worker in self.workers.describe({}):
            if worker.site == site:
                self.dispatcher.apply_to_running(WorkerGone(worker.id, left=True))
                self.workers.remove(worker.id)
        self.workers_changed()

    def _end_work_of_expired_tokens(self) -> None:
        now = time.time()
        for token in self.store.tokens.expired_between(self._expiries_checked_at, now):
            log.warning("the %s token %r has expired", token.role, token.name)
            if token.site is not None:
                self.drop_workers(token.site)
        self._expiries_checked_at = now

    async def _repeat(self, action: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await action()
            except Exception:
                # Most likely the database is down. Nothing was changed, so it is safe to retry.
                log.exception("the coordinator's upkeep failed, and will be tried again")
                self.store.folder.release_reserve()
                await asyncio.sleep(1)

    async def _tick(self) -> None:
        # Only running jobs have deadlines that need a quick tick.
        idle_seconds = min(max(self.settings.lease / 20, _TICK_SECONDS), _IDLE_TICK_SECONDS)
        before, seconds = time.time(), _TICK_SECONDS if self.dispatcher.running else idle_seconds
        await asyncio.sleep(seconds)
        if abs(time.time() - before - seconds) > self.settings.lease / 2:
            # This process was frozen or starved, or the clock was set.
            self.workers.renew_all()
            self.dispatcher.restart_timers()
        self._end_work_of_expired_tokens()
        for worker in self.workers.expired():
            self.dispatcher.apply_to_running(WorkerGone(worker, left=False))
            self.workers.members[worker].state = "lost"
            log.warning("worker %s is lost: its lease ran out", worker)
        self.dispatcher.apply_to_running(Ticked())
        self.dispatcher.schedule()
        self.workers.remove_long_lost()

    async def _check_redis_and_disk(self) -> None:
        await self.redis.check()
        self.store.folder.restore_reserves()
        self.dispatcher.schedule()
        await self.redis.wait_for_next_check()


_PAGE = 100
_MAX_SWEEP_INTERVAL = 600.0


async def remove_old_jobs(store: CoordinatorStore, keep_days: float) -> None:
    """Delete the jobs that ended over `keep_days` ago, then sleep until the next sweep."""
    keep_seconds = keep_days * 86400
    cutoff, after = time.time() - keep_seconds, 0
    while jobs := [
        job for job in store.jobs.oldest(_PAGE, after) if job.submission.created_at < cutoff
    ]:
        for job in jobs:
            if job.state.ended_at is not None and job.state.ended_at < cutoff:
                store.delete_job(job.id)
                log.info("job %s: removed after %g days", job.id, keep_days, extra={"job": job.id})
                await asyncio.sleep(0)
        after = jobs[-1].number
    await asyncio.sleep(min(keep_seconds / 4, _MAX_SWEEP_INTERVAL))
