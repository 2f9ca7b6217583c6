"""The coordinator's parts, and the loops that run beside its routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from plait_coordinator.changes import WORKERS, Changes
from plait_coordinator.dispatcher import Dispatcher
from plait_coordinator.lifecycle.events import Ticked, WorkerGone
from plait_coordinator.predictor import Predictor
from plait_coordinator.redis_watch import RedisWatch
from plait_coordinator.retention import remove_old_jobs
from plait_coordinator.roster import Roster
from plait_coordinator.settings import Settings, admin_token
from plait_coordinator.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


class Coordinator:
    """Everything that a route may need."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.admin_token = admin_token(settings.state, settings.admin_token)
        self.store = Store(settings.state, settings.database_url)
        self.changes = Changes()
        self.predictor = Predictor()
        self.redis = RedisWatch(settings, lambda: self.dispatcher.running.values())
        self.roster = Roster(self.store.workers, settings.lease)
        self.dispatcher: Dispatcher = Dispatcher(self.store, self.roster, self.redis, self.changes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        turns: list[Callable[[], Awaitable[None]]] = [self._tick, self._watch]
        if self.settings.keep_days is not None:
            turns.append(partial(remove_old_jobs, self.store, self.settings.keep_days))
        loops = [asyncio.create_task(self._repeat(turn)) for turn in turns]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.wait(loops)
            await self.predictor.close()
            self.store.close()

    def workers_changed(self) -> None:
        self.changes.announce(WORKERS)
        self.dispatcher.schedule()

    async def _repeat(self, turn: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await turn()
            except Exception:
                # Most likely the database is away. Nothing has changed, so the next turn redoes it.
                log.exception("the coordinator's upkeep failed, and will be tried again")
                self.store.folder.release_reserve()
                await asyncio.sleep(1)

    async def _tick(self) -> None:
        before = time.time()
        await asyncio.sleep(_TICK_SECONDS)
        if abs(time.time() - before - _TICK_SECONDS) > self.settings.lease / 2:
            # This process was frozen or starved, or the clock was set.
            self.roster.renew_all()
            self.dispatcher.wake()
        for worker in self.roster.expired():
            self.dispatcher.tell_running(WorkerGone(worker, left=False))
            self.roster.members[worker].state = "lost"
            log.warning("worker %s is lost: its lease ran out", worker)
        self.dispatcher.tell_running(Ticked())
        self.dispatcher.schedule()
        self.roster.forget_the_long_lost()

    async def _watch(self) -> None:
        await self.redis.visit()
        self.store.folder.restore_reserves()
        self.dispatcher.schedule()
        await self.redis.rest()
